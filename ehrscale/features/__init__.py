"""Feature families, one module each."""

from ehrscale.features.base import Family
from ehrscale.features.demographics import Demographics
from ehrscale.features.symbolic import Symbolic
from ehrscale.features.weighted import Weighted
from ehrscale.features.windowed import Windowed

__all__ = ["Demographics", "Family", "Symbolic", "Weighted", "Windowed"]
