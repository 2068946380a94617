"""Sequential patterns, selected by their diagnostic odds ratio (Casanova et al. 2022)."""

from ehrscale.features.patterns.family import Patterns

__all__ = ["Patterns"]
