"""Learners whose model is a few rules. No maintained library has the paper's least coverage."""

from ehrscale.models.rules.c45 import C45
from ehrscale.models.rules.ripper import Ripper

__all__ = ["C45", "Ripper"]
