"""Windowed aggregations in a report."""

from collections.abc import Iterator

import polars as pl

from ehrscale.features.families.windowed import Windowed
from ehrscale.features.panels import Panel, ReportedBlock

_CODES_SHOWN = 8


def windowed_panels(family: Windowed, block: ReportedBlock) -> Iterator[Panel]:
    """List the codes that the most training rows see.

    Args:
        family: The block's settings, which change nothing here.
        block: What the report may show of the block.

    Yields:
        One table.
    """
    codes = block.columns.group_by("code").agg(pl.col("prevalence").max())
    commonest = codes.sort("prevalence", "code", descending=[True, False]).head(_CODES_SHOWN)
    rows = [(block.in_words(code), f"{share:.0%}") for code, share in commonest.rows()]
    table = pl.DataFrame(rows, ["Code", "Training rows that see it"], orient="row")
    yield Panel("What is recorded most", f"Of {len(codes):,} common codes.", table)
