"""Sequential patterns, selected by their diagnostic odds ratio (Casanova et al. 2022)."""

from ehrscale.features.families.patterns.family import Patterns

__all__ = ["Patterns"]
