"""Events that a caller holds in memory, read by the rules of a version's own source."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.schema import EVENT_COLUMNS
from ehrscale.query.requests import RequestReader
from ehrscale.query.tables import as_frame
from ehrscale.sources import Source
from ehrscale.sources.mapping.events import MEDS_ROLES, EventReader, is_implausible
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.mapping.templates import optional, placeholders
from ehrscale.sources.parsing.dates import ORDER_NAMES
from ehrscale.sources.parsing.votes import refuse_unsettled
from ehrscale.sources.readers.headers import plain_name
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.records import Reading, Votes
from ehrscale.store.units import FittedUnits

# With their ids unread, several patients would be scored as one.
_LOOKALIKES = LOOKALIKES | {"subject": re.compile(r"(subject|patient|person|record|p)?_?id|mrn")}


class _GivenTable(NamedTuple):
    frame: pl.DataFrame
    reader: EventReader
    reading: Reading
    place: str  # What messages call it.


class GivenEvents:
    """Reads events in the layout of the version's source, or in that of MEDS.

    Args:
        manifest: The version.
        source: Its source.
        codes: The codes whose units must be those of the fit.
    """

    def __init__(self, manifest: PipelineManifest, source: Source, codes: Iterable[str]) -> None:
        self._units = FittedUnits(manifest, codes)
        self._requests = RequestReader(manifest)
        self._ranges = source.plausible_ranges()
        self._had_known_times = any(
            file.filled.get("known_time") for file in manifest.events.sources
        )
        self._source_tables = [
            (_for_memory(reader, manifest), manifest.events.readings.get(table, Reading()))
            for table, reader in source.event_readers().items()
        ]
        self._meds_reader = EventReader(
            Layout(MEDS_ROLES, verbatim=True), self._requests.timezone, untimed_are_static=True
        )

    def read(self, events: Any) -> pl.DataFrame:
        """Turn a caller's tables into events.

        Args:
            events: One table, or a list with one for each table of the source.

        Returns:
            `subject_id` and the columns of stored events. With no ids given, the subject is 0.
        """
        is_list_of_tables = (
            isinstance(events, list | tuple) and events and not isinstance(events[0], Mapping)
        )
        frames = [as_frame(table) for table in (events if is_list_of_tables else [events])]
        readers = self._source_tables
        if is_list_of_tables:
            if len(frames) != len(readers):
                raise SpecError(
                    f"Give one table of events, or one for each of the source's {len(readers)}."
                )
        elif len(readers) != 1 or not _fits(readers[0][0], frames[0]):
            readers = [(self._meds_reader, Reading())]
        tables = []
        for position, frame in enumerate(frames):
            reader, reading = readers[position]
            if len(frame):
                place = f"table {position + 1} of the events"
                tables.append(_GivenTable(frame, reader, reading, place))
        if len({_has_ids(table.reader, table.frame) for table in tables}) > 1:
            raise SpecError("Give every table of events its subject column, or none of them.")
        if not tables:
            return pl.DataFrame(schema={"subject_id": pl.Int64, **EVENT_COLUMNS})
        return pl.concat(map(self._read_table, tables), how="diagonal_relaxed")

    def _read_table(self, table: _GivenTable) -> pl.DataFrame:
        frame, reader, reading, place = table
        layout = reader.layout
        is_meds = reader is self._meds_reader
        if not _has_ids(reader, frame):  # One patient's events need no id.
            ids = placeholders(layout.roles["subject"])
            subject = (optional(ids[0].name if ids else "subject_id"),)
            layout = replace(layout, roles={**layout.roles, "subject": subject})
        patterns = dict(_LOOKALIKES)
        if not (is_meds or self._had_known_times):
            del patterns["known_time"]  # The fit read this very table without one.
        if lookalike := next(layout.lookalikes(place, frame.columns, patterns), None):
            _, name, similar = lookalike
            raise DataError(f"{place}: rename '{similar}' to '{name}', or remove it.")
        batch = replace(reader, layout=layout).to_events(layout.read_frame(frame, place), reading)
        refuse_unsettled([_unproven(batch.votes, reading)])
        self._units.check(batch.units)
        self._units.check_units_in_codes(batch.units)
        rows = self._requests.accepted(batch)
        return (
            self._within_ranges(rows)
            if is_meds
            else pl.concat([rows, *batch.deletions], how="diagonal_relaxed")
        )

    def _within_ranges(self, events: pl.DataFrame) -> pl.DataFrame:
        """Apply the `ranges` of all the source's tables to events that came from no one table."""
        for ranges in self._ranges:
            for glob, limits in ranges.items():
                kept = events.filter(~is_implausible({glob: limits}))
                is_shared = all(other.get(glob) == limits for other in self._ranges)
                if len(kept) < len(events) and glob.startswith(("*", "?")) and not is_shared:
                    raise DataError(
                        f"An event lies outside the range for '{glob}', which holds in only some "
                        "of the source's tables. Give a list with one table for each of those."
                    )
                events = kept
        return events


def _has_ids(reader: EventReader, frame: pl.DataFrame) -> bool:
    names = set(map(plain_name, frame.columns))
    return any(
        plain_name(column.name) in names for column in placeholders(reader.layout.roles["subject"])
    )


def _for_memory(reader: EventReader, manifest: PipelineManifest) -> EventReader:
    """Any row may be static. Where `(1)` was text for the fit, it still is."""
    rules = reader.layout.rules
    if manifest.events.read_by_first_release:
        rules = rules.model_copy(update={"accounting": False})
    return replace(reader, layout=replace(reader.layout, rules=rules), untimed_are_static=True)


def _unproven(votes: dict[str, Votes], reading: Reading) -> dict[str, Votes]:
    """The votes on what the stored table did not show. All else is read as that was."""
    stored_ways = {reading.decimal}
    if reading.day_first is not None:
        stored_ways.add(ORDER_NAMES[reading.day_first])
    stored = (reading.marks or Votes()) + (reading.orders or Votes())

    def is_shown(way: str | None) -> bool:
        return (
            way is not None
            and way in stored_ways
            and (not stored.cells or stored.only.get(way, 0) > 1)
        )

    return {key: count for key, count in votes.items() if not is_shown(count.way)}


def _fits(reader: EventReader, frame: pl.DataFrame) -> bool:
    """Whether the frame has the columns of the reader's own table."""
    names = set(map(plain_name, frame.columns))
    columns = reader.layout.columns
    needed = [column.name for column in columns if column.required and column.option != "subject"]
    return bool(reader.layout.rules.join) or all(plain_name(name) in names for name in needed)
