"""Repeated predictions in a stay, counted as a ward would feel them."""

import polars as pl

from ehrscale.cohorts.stays import spell_numbers
from ehrscale.core.schema import TIME
from ehrscale.kernels.jit import Array
from ehrscale.store.manifest import Alerts

_HOUR = 3_600_000_000
_TIME = pl.col("prediction_time")


def is_monitoring(rows: pl.DataFrame) -> bool:
    """Whether stays have several predictions each, a day or less apart."""
    steps = rows.select(_TIME.diff().over(_stay(rows)).dt.total_microseconds()).to_series()
    return steps.count() * 2 >= len(rows) > 0 and bool(
        (steps <= 24 * _HOUR).sum() * 2 > steps.count()
    )


def elapsed_hours(rows: pl.DataFrame) -> Array:
    start = pl.col("stay_start") if "stay_start" in rows else _TIME.min().over(_stay(rows))
    return rows.select((_TIME - start).dt.total_microseconds() / _HOUR).to_series().to_numpy()


def count_alerts(rows: pl.DataFrame, alert: Array) -> Alerts:
    """An event is caught by an alert on a positive row, before its onset if that is known.

    An alert on a negative row is false.
    """
    label, rings, has_onsets = pl.col("label"), pl.col("alert"), "outcome_time" in rows
    onset = pl.col("outcome_time") if has_onsets else pl.lit(None, TIME)
    catches = label & rings & (onset > _TIME).fill_null(not has_onsets)
    step = rows.select(_TIME.diff().over(_stay(rows)).dt.total_microseconds().median()).item() or 0
    stays = (
        rows.with_columns(alert=pl.Series(alert), outcome_time=onset)
        .group_by(_stay(rows))
        .agg(
            event=label.any(),
            caught=catches.any(),
            lead=(pl.col("outcome_time") - _TIME).filter(catches).max(),
            false=(rings & ~label).sum(),
            span=(_TIME.max() - _TIME.min()).dt.total_microseconds() + step,
        )
    )
    lead = (stays["lead"].dt.total_microseconds() / _HOUR).to_frame().select(pl.first().median())
    days = float(stays["span"].sort().sum()) / (24 * _HOUR)
    return Alerts(
        events=int(stays["event"].sum()),
        caught=int(stays["caught"].sum()),
        has_onsets=has_onsets,
        median_lead_hours=lead.item(),
        false_per_patient_day=float(stays["false"].sum()) / days if days else None,
    )


def _stay(rows: pl.DataFrame) -> list[pl.Expr]:
    given = [pl.col(name) for name in ("subject_id", "stay_start") if name in rows]
    return [*given, pl.lit(spell_numbers(rows)).alias("spell")]
