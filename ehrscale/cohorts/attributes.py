"""What is known of a row and is never a feature: its hospital, its person, an existing score."""

import numpy as np
import polars as pl

from ehrscale.cohorts.base import AttributeTable, Cohort
from ehrscale.cohorts.matching import first_place, refuse_near_misses
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.arrays import filled
from ehrscale.core.errors import DataError
from ehrscale.core.schema import ROW_KEYS
from ehrscale.core.subjects import ids_like
from ehrscale.sources.mapping.labels import ATTRIBUTE
from ehrscale.sources.parsing.values import Markers


def with_attributes(
    spec: Cohort, rows: pl.DataFrame, by_subject: pl.DataFrame, timeline: Timeline | None
) -> pl.DataFrame:
    found = {}
    for name, attribute in spec.attributes.items():
        if isinstance(attribute, AttributeTable):
            found[name] = _from_table(name, attribute, rows, by_subject)
        elif isinstance(attribute, Selector):
            assert timeline
            cells = from_events(attribute, rows, timeline)
            found[name] = Markers(usual=(), declared=spec.missing_markers).without_markers(cells)
        else:
            found[name] = rows[ATTRIBUTE + name]
    kept = ["subject_id", "prediction_time", "label", "label_end", "stay_start", "outcome_time"]
    return rows.select(name for name in kept if name in rows).with_columns(**found)


def _from_table(
    name: str, spec: AttributeTable, rows: pl.DataFrame, table: pl.DataFrame
) -> pl.Series:
    value, ids, keys = ATTRIBUTE + name, rows["subject_id"], ROW_KEYS[: 1 + bool(spec.time)]
    table = table.drop_nulls(value)
    refuse_near_misses(table, ids)
    table = table.with_columns(ids_like(table["subject_id"], ids.dtype)).drop_nulls("subject_id")
    if len(torn := table.filter(pl.col(value).n_unique().over(keys) > 1)):
        raise DataError(
            f"{first_place(torn)}: this subject has several values for the attribute '{name}'. "
            "Filter the table with `where`, or take the attribute from an event."
        )
    pairs = table.select(*keys, value).unique()
    if spec.time:
        asked = rows.select(ROW_KEYS).with_row_index().sort("prediction_time")
        found = asked.join_asof(
            pairs.sort("prediction_time"),
            on="prediction_time",
            by="subject_id",
            check_sortedness=False,
        )
        return found.sort("index")[value]
    return ids.to_frame().join(pairs, "subject_id", "left", maintain_order="left")[value]


def from_events(selector: Selector, rows: pl.DataFrame, timeline: Timeline) -> pl.Series:
    """The latest known event's number, else its text, else the rest of its code."""
    events, subject = (
        timeline.select(selector, static=True),
        timeline.subjects_of(rows["subject_id"]),
    )
    place = events.latest_known(subject, filled(rows["prediction_time"], 0).copy())
    number = pl.Series(timeline.value[events.position], nan_to_null=True)
    code = timeline.codes.gather(timeline.code[events.position])
    cells = pl.select(
        pl.coalesce(
            number.cast(pl.String).str.strip_suffix(".0"),
            timeline.texts(events.position),
            code.str.strip_prefix(selector.codes[0].removesuffix("*")).replace("", None),
            code,
        )
    ).to_series()
    return cells.append(pl.Series([None], dtype=pl.String)).gather(
        np.where(place >= events.edges[subject], place, len(events.position))
    )
