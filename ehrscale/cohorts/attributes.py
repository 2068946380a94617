"""Attributes: what is known of a row and is never a feature, such as its hospital or a score."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np
import polars as pl

from ehrscale.cohorts.matching import first_place, refuse_near_misses
from ehrscale.cohorts.selectors import Selector
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.arrays import integers
from ehrscale.core.errors import DataError
from ehrscale.core.schema import ROW_KEYS
from ehrscale.core.spec import Location, Shorthand, Spec
from ehrscale.core.subjects import ids_like
from ehrscale.sources.base import SourceTable
from ehrscale.sources.mapping.labels import ATTRIBUTE, LabelReader
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.rules import RowOptions
from ehrscale.sources.mapping.templates import Templates
from ehrscale.sources.parsing.values import Markers


class AttributeTable(RowOptions):
    """An attribute from a table of its own: one value for each subject, or with `time` the latest
    value by each prediction."""

    path: Location
    """The table that holds the attribute: a file, a folder or a glob."""
    subject: Templates = ("subject_id",)
    """The column that holds the subject's id."""
    time: Templates | None = None
    """The column that says from when a value holds. A date means the end of that day. Without it,
    each subject must have a single value."""
    value: Templates
    """The column that holds the attribute."""

    def source_table(
        self, name: str, timezone: str | None, missing_markers: tuple[str, ...]
    ) -> SourceTable:
        """List the table's files, and check the header of the first.

        Args:
            name: The attribute's name in the cohort.
            timezone: The zone of times that have no offset.
            missing_markers: What stands for an empty cell, beside the table's own `missing`.

        Returns:
            A table whose rows have the attribute in the column `ATTRIBUTE + name`.
        """
        place = f"cohort.attributes.{name}"
        layout = Layout(
            self.roles(["subject"], ["time"]) | {ATTRIBUTE + name: self.value},
            self.as_base(RowOptions).model_copy(
                update={"missing": (*self.missing, *missing_markers)}
            ),
        )
        pieces = layout.pieces(self.path, f"{place}.path")
        layout.header(pieces[0].url)
        return SourceTable(place, pieces, LabelReader(layout, timezone, leaning="latest"))


class ColumnAttribute(Spec):
    """An attribute from the label table. The column's name may stand alone."""

    column: Templates
    """The column of the label table that holds the attribute, or a template such as `{folder}`."""


def _as_attribute(given: Any) -> Any:
    """Tell the three kinds of attribute apart by their keys."""
    if isinstance(given, Spec):
        return given
    keys = {str(key).lower() for key in given} if isinstance(given, dict) else set()
    if "path" in keys:
        return AttributeTable.model_validate(given)
    if "codes" in keys:
        return Selector.model_validate(given)
    return ColumnAttribute.model_validate(given if "column" in keys else {"column": given})


Attribute = Annotated[
    ColumnAttribute | AttributeTable | Selector, Shorthand(_as_attribute, Templates)
]


def attribute_values(
    attributes: Mapping[str, Attribute],
    rows: pl.DataFrame,
    table_rows: pl.DataFrame,
    timeline: Timeline | None,
    missing_markers: tuple[str, ...],
) -> dict[str, pl.Series]:
    """Look up the attributes of one partition's rows.

    Args:
        attributes: Where each comes from, by name.
        rows: The cohort's rows, still with the attribute columns of their label table.
        table_rows: The partition's rows of all `AttributeTable`s.
        timeline: The partition's events. It may be None if no attribute comes from events.
        missing_markers: The values of events that stand for no value.

    Returns:
        By name, a text or a null for each row.

    Raises:
        DataError: If a table gives one subject several values at once.
    """
    values = {}
    for name, attribute in attributes.items():
        if isinstance(attribute, AttributeTable):
            values[name] = _from_table(name, attribute, rows, table_rows)
        elif isinstance(attribute, Selector):
            assert timeline
            cells = attribute_from_events(attribute, rows, timeline)
            values[name] = Markers(usual=(), declared=missing_markers).without_markers(cells)
        else:
            values[name] = rows[ATTRIBUTE + name]
    return values


def _from_table(
    name: str, spec: AttributeTable, rows: pl.DataFrame, table: pl.DataFrame
) -> pl.Series:
    column = ATTRIBUTE + name
    ids = rows["subject_id"]
    keys = ROW_KEYS if spec.time else ["subject_id"]
    table = table.drop_nulls(column)
    refuse_near_misses(table, ids)
    table = table.with_columns(ids_like(table["subject_id"], ids.dtype)).drop_nulls("subject_id")
    conflicting = table.filter(pl.col(column).n_unique().over(keys) > 1)
    if len(conflicting):
        raise DataError(
            f"{first_place(conflicting)}: this subject has several values for the attribute "
            f"'{name}'. Filter the table with `where`, or take the attribute from an event."
        )
    values = table.select(*keys, column).unique()
    if not spec.time:
        return ids.to_frame().join(values, "subject_id", "left", maintain_order="left")[column]
    in_time_order = rows.select(ROW_KEYS).with_row_index().sort("prediction_time")
    latest = in_time_order.join_asof(
        values.sort("prediction_time"),
        on="prediction_time",
        by="subject_id",
        check_sortedness=False,
    )
    return latest.sort("index")[column]


def attribute_from_events(selector: Selector, rows: pl.DataFrame, timeline: Timeline) -> pl.Series:
    """Read an attribute from the latest event that is known at each prediction.

    Args:
        selector: The events that hold it. Static facts count.
        rows: `subject_id` and `prediction_time`.
        timeline: The events of their partition.

    Returns:
        For each row, as text: the event's number, else its text, else the rest of its code after
        the selector's first glob. Null where no such event is known.
    """
    return timeline.as_it_stood(timeline.subjects_and_times(rows), partial(_latest_value, selector))


def _latest_value(selector: Selector, timeline: Timeline, rows: pl.DataFrame) -> pl.Series:
    events = timeline.select(selector, static=True)
    number = pl.Series(timeline.value[events.position], nan_to_null=True)
    code = timeline.codes.gather(timeline.code[events.position])
    by_event = pl.select(
        pl.coalesce(
            number.cast(pl.String).str.strip_suffix(".0"),
            timeline.texts(events.position),
            code.str.strip_prefix(selector.codes[0].removesuffix("*")).replace("", None),
            code,
        )
    ).to_series()

    subject = integers(rows, "subject")
    latest = events.latest_known(subject, integers(rows, "time"))
    has_event = latest >= events.edges[subject]
    with_null_last = by_event.append(pl.Series([None], dtype=pl.String))
    return with_null_last.gather(np.where(has_event, latest, len(events.position)))
