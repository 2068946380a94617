"""Learners whose model is a few rules. No maintained library has the paper's least coverage."""

from ehrscale.models.learners.rules.c45 import C45
from ehrscale.models.learners.rules.ripper import Ripper

__all__ = ["C45", "Ripper"]
