"""Saying which zone a version's times are in, as they are handed to a caller."""

import polars as pl

from ehrscale.core.schema import TIME
from ehrscale.store.manifest import PipelineContents


def mark_utc(table: pl.DataFrame, manifest: PipelineContents) -> pl.DataFrame:
    """Mark times as UTC if the version's source has a `timezone`.

    Such a version stores UTC, and reads a caller's time that has no zone as local. So an unmarked
    time that was passed back, as to `FeatureSet.at`, would move by hours.

    Args:
        table: Any table with stored times.
        manifest: The version.

    Returns:
        The table, with the same instants.
    """
    if not manifest.spec["events"].get("timezone"):
        return table
    return table.with_columns(pl.col(TIME).dt.replace_time_zone("UTC"))
