"""Weighted counts in a report."""

from collections.abc import Iterator

import numpy as np

from ehrscale.features.families.weighted import Weighted
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.report.heat_map import weights_panel


def weighted_panels(family: Weighted, block: ReportedBlock) -> Iterator[Panel]:
    """Draw the weights by code and time, whether they were learned or set.

    Args:
        family: The block's settings.
        block: What the report may show of the block.

    Yields:
        One heat map.
    """
    groups, weights = family.weight_table(block.state)
    common_groups = family.code_groups(block.columns["code"])
    shown = np.flatnonzero(groups.is_in(common_groups.implode()) | (groups == ""))
    labels = [block.in_words(group) or "all codes" for group in groups.gather(shown)]
    text = "As a forest learned them, for the weightiest." if family.learns else "As they were set."
    yield weights_panel(labels, list(family.lengths), weights[shown], text)
