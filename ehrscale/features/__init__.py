"""Feature families, one module each, and what a family of your own is made of."""

from ehrscale.core.cells import Cells
from ehrscale.features.base import Family, Measure, State
from ehrscale.features.families.demographics import Demographics
from ehrscale.features.families.intervals import Intervals
from ehrscale.features.families.patterns import Patterns
from ehrscale.features.families.series import OfSeries
from ehrscale.features.families.symbolic import Symbolic
from ehrscale.features.families.trend import Trend
from ehrscale.features.families.weighted import Weighted
from ehrscale.features.families.windowed import Window, Windowed
from ehrscale.features.history import History
from ehrscale.features.training import Sample, Training

__all__ = [
    "Cells",
    "Demographics",
    "Family",
    "History",
    "Intervals",
    "Measure",
    "OfSeries",
    "Patterns",
    "Sample",
    "State",
    "Symbolic",
    "Training",
    "Trend",
    "Weighted",
    "Window",
    "Windowed",
]
