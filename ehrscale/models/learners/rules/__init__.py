"""Learners whose model is a few rules.

They are written here because no maintained Python library can require a least coverage of each
rule, as the published pattern-mining method does.
"""

from ehrscale.models.learners.rules.c45 import C45
from ehrscale.models.learners.rules.ripper import Ripper

__all__ = ["C45", "Ripper"]
