"""Repeated predictions in a stay, counted as alerts on a ward.

The rows here have `subject_id`, `prediction_time` and `label`, and perhaps `stay_start` and
`outcome_time`. Each subject's rows are together, in order of time.
"""

import polars as pl

from ehrscale.cohorts.stays import spell_numbers
from ehrscale.core.schema import TIME
from ehrscale.kernels.jit import Array
from ehrscale.store.results import Alerts

_HOUR = 3_600_000_000  # In microseconds.
_DAY = 24 * _HOUR
_PREDICTION_TIME = pl.col("prediction_time")


def is_monitoring(rows: pl.DataFrame) -> bool:
    """Tell whether rows are repeated predictions in stays, for which alerts can be counted.

    Args:
        rows: In their stored order.

    Returns:
        True if at least half follow another of their stay, most of those within a day.
    """
    if rows["subject_id"].n_unique() * 2 > len(rows):  # This is far quicker to find out.
        return False
    steps = _steps(rows).drop_nulls()
    most_rows_follow_another = len(steps) * 2 >= len(rows) > 0
    return most_rows_follow_another and bool((steps <= _DAY).sum() * 2 > len(steps))


def elapsed_hours(rows: pl.DataFrame) -> Array:
    """Measure how far into its stay each row is.

    Args:
        rows: In their stored order.

    Returns:
        Hours since `stay_start`, or without that column since the stay's first prediction.
    """
    if "stay_start" in rows:
        start = pl.col("stay_start")
    else:
        start = _PREDICTION_TIME.min().over(_stay_keys(rows))
    hours = (_PREDICTION_TIME - start).dt.total_microseconds() / _HOUR
    return rows.select(hours).to_series().to_numpy()


def count_alerts(rows: pl.DataFrame, is_alert: Array) -> Alerts:
    """Count the events that alerts catch, and the false alerts.

    An event is caught by an alert on a positive row, before its onset if that is known. An alert
    on a negative row is false.

    Args:
        rows: With boolean labels.
        is_alert: For each row, whether its score reaches the threshold.

    Returns:
        The counts by stay. A stay with several positive rows is one event.
    """
    has_onsets = "outcome_time" in rows
    onset = pl.col("outcome_time") if has_onsets else pl.lit(None, TIME)
    label = pl.col("label")
    alert = pl.col("alert")
    catches = label & alert & (onset > _PREDICTION_TIME).fill_null(not has_onsets)
    # A stay's last prediction covers one more step.
    usual_step = _steps(rows).median() or 0
    first_to_last = _PREDICTION_TIME.max() - _PREDICTION_TIME.min()
    stays = (
        rows.with_columns(alert=pl.Series(is_alert), outcome_time=onset)
        .group_by(_stay_keys(rows))
        .agg(
            event=label.any(),
            caught=catches.any(),
            lead=(pl.col("outcome_time") - _PREDICTION_TIME).filter(catches).max(),
            false=(alert & ~label).sum(),
            span=first_to_last.dt.total_microseconds() + usual_step,
        )
    )
    lead_hours = stays["lead"].dt.total_microseconds() / _HOUR
    # Groups come in any order, and sorting makes the rounding of the sum the same each time.
    days = float(stays["span"].sort().sum()) / _DAY
    return Alerts(
        events=int(stays["event"].sum()),
        caught=int(stays["caught"].sum()),
        has_onsets=has_onsets,
        median_lead_hours=lead_hours.median(),
        false_per_patient_day=float(stays["false"].sum()) / days if days else None,
    )


def _steps(rows: pl.DataFrame) -> pl.Series:
    """The microseconds since the stay's previous prediction. Null for its first."""
    step = _PREDICTION_TIME.diff().over(_stay_keys(rows))
    return rows.select(step.dt.total_microseconds()).to_series()


def _stay_keys(rows: pl.DataFrame) -> list[pl.Expr]:
    """What the rows of one stay have in common."""
    columns = [pl.col(name) for name in ("subject_id", "stay_start") if name in rows]
    return [*columns, pl.lit(spell_numbers(rows)).alias("spell")]
