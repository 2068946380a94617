"""A version's fitted features for events that are not in the store, with nothing refitted."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.events import EventSorter
from ehrscale.core.schema import EVENT_COLUMNS
from ehrscale.features.compatibility import fitted_family
from ehrscale.features.history import History
from ehrscale.features.matrix import FeatureBatch, side_by_side, stacked
from ehrscale.features.projection import ColumnPicker
from ehrscale.query.requests import Moment, Requests
from ehrscale.query.tables import as_frame
from ehrscale.sources import Source, source_of
from ehrscale.sources.mapping.events import MEDS_ROLES, EventReader
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.mapping.templates import optional, placeholders
from ehrscale.sources.mapping.units import FittedUnits
from ehrscale.sources.parsing.votes import refuse_unsettled
from ehrscale.sources.readers.headers import plain
from ehrscale.store.layout import read_state
from ehrscale.store.manifest import Manifest, Reading, Votes
from ehrscale.store.parts import Parts

# With their ids unread, several patients would be scored as one.
_LOOKALIKES = LOOKALIKES | {"subject": re.compile(r"(subject|patient|person|record|p)?_?id|mrn")}


class OnlineFeatures:
    """The readers, sort, kernels and column choice of a batch job, in this process."""

    def __init__(self, parts: Parts, manifest: Manifest, columns: pl.DataFrame) -> None:
        self._units = FittedUnits(manifest, columns["code"].unique())
        self._codes = {*parts.read_frame(manifest.events.codes, ["code"])["code"], *columns["code"]}
        self._requests = Requests(manifest)
        self._has_known_times = any(s.filled.get("known_time") for s in manifest.events.sources)
        source: Source = source_of(manifest.spec["events"])
        self._own_tables = [
            (
                _for_memory(reader, manifest),
                manifest.events.readings.get(table, Reading()),
            )
            for table, reader in source.event_readers().items()
        ]
        meds = EventReader(
            Layout(MEDS_ROLES, verbatim=True), self._requests.timezone, untimed_are_static=True
        )
        self._any_table = meds, Reading()
        self._blocks = []
        for own in columns.partition_by("block", maintain_order=True):
            family = fitted_family(manifest, own["block"][0])
            measures = [measure.name for measure in family.measures]
            state = read_state(parts, manifest.features[own["block"][0]].state)
            self._blocks.append((family, state, ColumnPicker(own, measures)))

    def compute(
        self, events: Any, at: Moment | Iterable[Moment], stay_start: Moment | None
    ) -> FeatureBatch:
        """One row for each subject of the events and each time."""
        history = EventSorter(self._read(events)).sorted()
        subjects = history.subjects["subject_id"]
        codes = history.table["code"].combine_chunks().dictionary.to_pylist()
        if codes and self._codes.isdisjoint(codes):
            raise DataError(
                "None of these events has a code that the version knows. Give codes as they are "
                f"stored, such as '{min(self._codes)}'."
            )
        times = self._requests.times(at, "at", "earliest").sort()
        subjects = subjects if len(subjects) else pl.Series([0])
        rows = pl.DataFrame(
            {
                "subject_id": subjects.gather(np.repeat(np.arange(len(subjects)), len(times))),
                "prediction_time": pl.concat([times] * len(subjects)),
            }
        )
        if stay_start is not None:
            start = self._requests.times(stay_start, "stay_start", "earliest")
            rows = rows.with_columns(stay_start=pl.lit(start).first())
        elif any(family.needs_stays for family, *_ in self._blocks):
            raise SpecError("These features have the window `stay`. Give `stay_start`.")
        seen, every_row = History.of(history, rows), np.arange(len(rows))
        blocks = [
            stacked(list(picker.pick(family.cells(seen, state), every_row)))
            for family, state, picker in self._blocks
        ]
        return FeatureBatch(rows, side_by_side(blocks, len(rows)))

    def _read(self, events: Any) -> pl.DataFrame:
        is_tables = (
            isinstance(events, list | tuple) and events and not isinstance(events[0], Mapping)
        )
        frames = [as_frame(table) for table in (events if is_tables else [events])]
        readers = self._own_tables
        if is_tables and len(frames) != len(readers):
            raise SpecError(
                f"Give one table of events, or one for each of the source's {len(readers)}."
            )
        if not is_tables and not (len(readers) == 1 and _fits(readers[0][0], frames[0])):
            readers = [self._any_table]
        read = [
            self._tidied(frame, *reader, f"table {number} of the events")
            for number, (frame, reader) in enumerate(zip(frames, readers, strict=True), 1)
            if len(frame)
        ]
        if len({has_ids for _, has_ids in read}) > 1:
            raise SpecError("Give every table of events its subject column, or none of them.")
        empty = pl.DataFrame(schema={"subject_id": pl.Int64, **EVENT_COLUMNS})
        return pl.concat([rows for rows, _ in read] or [empty], how="vertical_relaxed")

    def _tidied(
        self, frame: pl.DataFrame, reader: EventReader, reading: Reading, place: str
    ) -> tuple[pl.DataFrame, bool]:
        layout, names = reader.layout, set(map(plain, frame.columns))
        ids = placeholders(layout.roles["subject"])
        has_ids = any(plain(each.name) in names for each in ids)
        if not has_ids:  # One patient's events need no id.
            subject = (optional(ids[0].name if ids else "subject_id"),)
            layout = replace(layout, roles={**layout.roles, "subject": subject})
        patterns = dict(_LOOKALIKES)
        if reader is not self._any_table[0] and not self._has_known_times:
            del patterns["known_time"]  # The fit read this very table without one.
        for _, name, similar in layout.lookalikes(place, frame.columns, patterns):
            raise DataError(f"{place}: rename '{similar}' to '{name}', or remove it.")
        batch = replace(reader, layout=layout).tidy(layout.take(frame, place), reading)
        refuse_unsettled([_unproven(batch.votes, reading)])
        self._units.check(batch.units)
        return self._requests.accepted(batch), has_ids


def _for_memory(reader: EventReader, manifest: Manifest) -> EventReader:
    """Any row may be static. Where `(1)` was text for the fit, it still is."""
    rules = reader.layout.rules
    if not manifest.events.reading_revision:
        rules = rules.model_copy(update={"accounting": False})
    return replace(reader, layout=replace(reader.layout, rules=rules), untimed_are_static=True)


def _unproven(votes: dict[str, Votes], reading: Reading) -> dict[str, Votes]:
    """The votes on what the stored table did not show. All else is read as that was."""
    stored_ways = {reading.decimal, {True: "day", False: "month", None: None}[reading.day_first]}
    stored = (reading.marks or Votes()) + (reading.orders or Votes())

    def is_shown(way: str | None) -> bool:
        return (
            way is not None
            and way in stored_ways
            and (not stored.cells or stored.only.get(way, 0) > 1)
        )

    return {key: own for key, own in votes.items() if not is_shown(own.way)}


def _fits(reader: EventReader, frame: pl.DataFrame) -> bool:
    """Whether the frame has the columns of the reader's own table."""
    names, columns = set(map(plain, frame.columns)), reader.layout.columns
    needed = [c.name for c in columns if c.required and c.option != "subject"]
    return bool(reader.layout.rules.join) or all(plain(name) in names for name in needed)
