"""SAX words and s-shapelets for sparse series (Bagattini et al. 2019)."""

from ehrscale.features.families.symbolic.family import Symbolic

__all__ = ["Symbolic"]
