"""A cohort's counts, rule by rule, as summaries and error messages show them."""

from collections.abc import Mapping, Sequence
from typing import Any


def attrition_lines(steps: Sequence[Mapping[str, Any]]) -> list[str]:
    """Lay out a cohort's counts as a table.

    Args:
        steps: Dumps of its `AttritionStep`s, in order.

    Returns:
        For each step that changes the number of rows: what it leaves, the change and the rule.
    """
    width = len(f"{max(step['rows'] for step in steps):,}")
    lines = []
    before = None
    for step in steps:
        if step["rows"] != before:
            change = "" if before is None else f"{step['rows'] - before:+,}"
            lines.append(f"{step['rows']:>{width},}  {change:>{width + 1}}  {step['rule']}")
        before = step["rows"]
    return lines
