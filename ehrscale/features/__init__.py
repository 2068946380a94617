"""Feature families, one module each."""

from ehrscale.features.base import Family
from ehrscale.features.demographics import Demographics
from ehrscale.features.intervals import Intervals
from ehrscale.features.patterns import Patterns
from ehrscale.features.symbolic import Symbolic
from ehrscale.features.trend import Trend
from ehrscale.features.weighted import Weighted
from ehrscale.features.windowed import Windowed

__all__ = [
    "Demographics",
    "Family",
    "Intervals",
    "Patterns",
    "Symbolic",
    "Trend",
    "Weighted",
    "Windowed",
]
