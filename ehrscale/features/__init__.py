"""Feature families, one module each."""

from ehrscale.features.base import Family
from ehrscale.features.demographics import Demographics
from ehrscale.features.windowed import Windowed

__all__ = ["Demographics", "Family", "Windowed"]
