"""The panels of the built-in families, one module each, and the table that finds them."""

from collections.abc import Callable, Iterable
from typing import Any

from ehrscale.features.base import Family
from ehrscale.features.families.patterns import Patterns
from ehrscale.features.families.symbolic import Symbolic
from ehrscale.features.families.trend import Trend
from ehrscale.features.families.weighted import Weighted
from ehrscale.features.families.windowed import Windowed
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.report.families.patterns import pattern_panels
from ehrscale.report.families.symbolic import shapelet_panels
from ehrscale.report.families.trend import trend_panels
from ehrscale.report.families.weighted import weighted_panels
from ehrscale.report.families.windowed import windowed_panels

_PANELS: dict[type[Family], Callable[[Any, ReportedBlock], Iterable[Panel]]] = {
    Patterns: pattern_panels,
    Symbolic: shapelet_panels,
    Trend: trend_panels,
    Weighted: weighted_panels,
    Windowed: windowed_panels,
}


def family_panels(family: Family, block: ReportedBlock) -> Iterable[Panel]:
    """Make a block's panels. A plugin may do so itself, with a method `panels(block)`.

    Args:
        family: The block's family. One that extends a built-in family has that family's panels.
        block: What the report may show of the block.

    Returns:
        The panels, in order. Many families have none.
    """
    plugin_method = getattr(family, "panels", None)
    if plugin_method is not None:
        panels: Iterable[Panel] = plugin_method(block)
        return panels
    for base in type(family).__mro__:
        if base in _PANELS:
            return _PANELS[base](family, block)
    return ()
