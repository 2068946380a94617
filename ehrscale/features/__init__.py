"""Feature families, one module each, and what a family of your own is made of."""

from ehrscale.cells import Cells
from ehrscale.features.base import Family, Measure, State
from ehrscale.features.demographics import Demographics
from ehrscale.features.history import History
from ehrscale.features.intervals import Intervals
from ehrscale.features.patterns import Patterns
from ehrscale.features.series import OfSeries
from ehrscale.features.symbolic import Symbolic
from ehrscale.features.training import Sample, Training
from ehrscale.features.trend import Trend
from ehrscale.features.weighted import Weighted
from ehrscale.features.windowed import Window, Windowed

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
