"""Rows into events: the reading that MEDS, users' tables, MIMIC and OMOP share.

`EventReader.to_events` lists the steps. Times are read in `event_times.py` and values in
`event_values.py`, and `wide.py` takes apart the rows that hold several events.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import polars as pl

from ehrscale.core.globs import matches_expression
from ehrscale.core.schema import EVENT_COLUMNS, REVISION_COLUMNS, conform
from ehrscale.core.threads import read_ahead
from ehrscale.sources.base import Piece, Reader
from ehrscale.sources.batches import WIDE, RowBatch
from ehrscale.sources.endings import is_text
from ehrscale.sources.mapping.event_times import TIME_ROLES, add_event_times
from ehrscale.sources.mapping.event_values import event_values
from ehrscale.sources.mapping.format_inference import CellSample, infer_format
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.revisions import (
    A_DELETION,
    IS_DELETED,
    KEY,
    Revisions,
    deletions,
    mark_deletions,
    revision_columns,
)
from ehrscale.sources.mapping.templates import optional
from ehrscale.sources.mapping.time_columns import (
    PERIOD_START,
    FindDates,
    TimeReader,
    sample_of_times,
)
from ehrscale.sources.mapping.wide import split_cells, unpivot
from ehrscale.sources.parsing.clock import Clock, Precision
from ehrscale.sources.parsing.numbers import Notation
from ehrscale.sources.parsing.values import Locator, as_text, exact_ids, subject_ids
from ehrscale.store.records import Reading

MEDS_ROLES: dict[str, tuple[str, ...]] = {
    "subject": ("subject_id",),
    "time": ("time",),
    "code": ("code",),
    "value": (optional("numeric_value"),),
    "text": (optional("text_value"),),
    "known_time": (optional("known_time"),),
    "unit": (optional("unit"),),
}
# Events from a piece of several files have this column: the position of their file in the piece.
FILE_NUMBER: dict[str, pl.DataType] = {"file_number": pl.UInt16()}
# This starts the role of each column that the option `one_per` names.
ONE_PER = "one_per "
# These roles can differ between the events of one row.
_PER_EVENT_ROLES = ("code", "value", "value_otherwise", "text", "unit", "bound")


@dataclass(frozen=True)
class EventReader(Reader):
    """Reads a table of events.

    Attributes:
        layout: How its columns fill the roles.
        timezone: The zone of times that have no offset. With None, they are stored as written.
        precision: Whether its times are dates. With None, that is detected file by file.
        untimed_are_static: Whether a row with no time is a static fact, and not a fault.
        unit_in_code: Whether the unit is appended to the code, as in `TEMP//°C`.
        skip_empty: Whether a row with no time or no code is left out, and not a fault.
        bounded: Whether a text such as `> 89` also gives its number.
        known_after: The least delay from an event until it is known.
        split: By column, the separator between the several codes of one cell.
        ranges: By glob of codes, the least and the greatest value to keep.
        revisions: How its rows revise each other, if they have a key.
    """

    layout: Layout
    timezone: str | None = None
    precision: Precision | None = None
    untimed_are_static: bool = False
    unit_in_code: bool = False
    skip_empty: bool = False
    bounded: bool = False
    known_after: str | None = None
    split: Mapping[str, str] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float | None, float | None]] = field(default_factory=dict)
    revisions: Revisions | None = None

    def infer_reading(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        return infer_format(pieces, self._samples, self.layout.rules, known)

    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]:
        # Splitting text into cells, parsing those, and spilling them are done side by side.
        side_by_side = read_ahead if is_text(piece.url) else iter
        batches: Iterable[RowBatch] = side_by_side(self.layout.read(piece))
        if self._one_per_roles:  # The rows of one event may lie anywhere in the piece.
            whole = list(batches)
            batches = [RowBatch.concat(whole)] if whole else []
        find_dates = cache(partial(self._find_dates, reading))
        events = (self.to_events(batch, reading, find_dates, piece.files) for batch in batches)
        yield from side_by_side(events)

    def to_events(
        self,
        batch: RowBatch,
        reading: Reading,
        find_dates: FindDates | None = None,
        files: Sequence[str] = (),
    ) -> RowBatch:
        """Turn what the layout has read into events.

        Args:
            batch: From `Layout.read` or `Layout.read_frame`. It is changed in place.
            reading: How the table writes dates and numbers.
            find_dates: As for `TimeReader`. Rows from memory have none.
            files: The files of the batch's piece. With several, events get a `file_number`.

        Returns:
            The same batch, whose rows are now `subject_id` and the columns of stored events.
        """
        notation = Notation.of(self.layout.rules, reading)
        clock = Clock(self.timezone, "latest")
        time_reader = TimeReader(self.layout, clock, reading, self.precision, find_dates)

        self._add_roles(batch)
        if self.revisions:
            mark_deletions(batch, self.layout)
        self._leave_out_empty(batch)
        faults = self._empty_role_faults(batch)
        faults |= add_event_times(batch, time_reader, self.known_after)
        if self.revisions:
            batch.rows = batch.rows.with_columns(key=self.revisions.keys(batch.rows, self.layout))
            # A row with no event still says whose event is gone, and since when.
            has_event = ~pl.any_horizontal(
                rule for _, rule in self._eventless_rules(batch)
            ).fill_null(False)
            for reason in faults:
                if not reason.startswith(("its subject", "its known_time")):
                    faults[reason] &= has_event
            faults["it is a deletion, and its key is empty"] = (
                pl.col(IS_DELETED) & pl.col("key").is_null()
            )
        batch.put_aside(faults, self._codes_of_rows)
        for cells in batch.rows:
            if cells.name.startswith(WIDE):
                batch.add_votes(cells.name, notation.votes(cells, Locator(batch.rows)))
        if self._one_per_roles:
            self._keep_one_row_per_event(batch)
        if len(files) > 1:
            number = pl.col("file").cast(pl.String).cast(pl.Enum(files)).to_physical()
            batch.rows = batch.rows.with_columns(file_number=number)

        revising_rows = batch.rows
        if self.revisions:
            self._leave_out_eventless(batch)
        frames = [batch.rows]
        if self._has_several_per_row:
            frames = self._one_row_per_event(batch.rows.with_row_index("row"))
            rows_used = pl.concat([frame["row"] for frame in frames]).n_unique()
            batch.left_out["no event in it"] += len(batch.rows) - rows_used
            batch.extra += sum(map(len, frames)) - rows_used
        events = [self._events(batch, frame, notation) for frame in frames]
        batch.rows = events[0] if len(events) == 1 else pl.concat(events, how="vertical_relaxed")
        if self.revisions:
            _add_deletions(batch, revising_rows)
        return batch

    @property
    def _one_per_roles(self) -> list[str]:
        """The roles that tell events apart, where one event may have several rows."""
        return [role for role in self.layout.roles if role.startswith(ONE_PER)]

    @property
    def _has_several_per_row(self) -> bool:
        return bool(self.layout.wide or self.split)

    def _samples(self, piece: Piece) -> Iterator[CellSample]:
        for batch in self.layout.read(piece):
            rows = self.layout.with_roles(batch.rows, [*TIME_ROLES, "value"])
            sample = sample_of_times(self.layout, rows, TIME_ROLES)
            for cells in rows:
                if cells.name == "value" or cells.name.startswith(WIDE):
                    sample.numbers.append(self.layout.rules.markers.without_markers(cells))
            yield sample

    def _find_dates(self, reading: Reading, url: str, role: str) -> set[str]:
        """Read a whole file again, to see which of a role's templates hold dates."""
        time_reader = TimeReader(self.layout, Clock(self.timezone, "latest"), reading)
        batches = self.layout.read(Piece.file(url))
        return time_reader.templates_with_dates(
            (RowBatch(self.layout.with_roles(batch.rows, [role])) for batch in batches), role
        )

    def _add_roles(self, batch: RowBatch) -> None:
        """Fill the roles that hold for a whole row."""
        roles = ["subject", *TIME_ROLES, *self._one_per_roles]
        roles += [role for role in self.layout.roles if role.startswith(KEY)]
        if not self._has_several_per_row:
            roles += _PER_EVENT_ROLES
        batch.rows = self.layout.with_roles(batch.rows, roles)
        if "subject" not in batch.rows:  # These are one patient's events, given in memory.
            batch.rows = batch.rows.with_columns(subject=pl.lit(0, pl.Int64))
        if "code" in batch.rows and batch.rows["code"].dtype == pl.String:
            # Few codes repeat many times, so whatever is asked of them is asked once of each.
            batch.rows = batch.rows.with_columns(pl.col("code").cast(pl.Categorical))

    def _leave_out_empty(self, batch: RowBatch) -> None:
        """Leave out the rows that are empty in a way that the pipeline provides for.

        Where rows are revisions, those that only lack their event stay for now.
        """
        if self.layout.rules.missing and "known_time" in batch.rows:
            # If a marker only emptied the recording time, the row would be seen too early.
            is_marked = self.layout.has_declared_marker(batch.rows, "known_time")
            if self.revisions:  # A deletion stays, with no recording time, or its event would.
                is_marked &= ~pl.col(IS_DELETED)
            batch.leave_out("missing marker", is_marked)
        if not self.revisions:
            self._leave_out_eventless(batch)
        # A joined time may not have come yet, as for a diagnosis that counts from the discharge.
        for role in ("known_time",) if self.untimed_are_static else TIME_ROLES:
            matched = self._join_matches(batch, role)
            if matched and role in batch.rows:
                is_pending = pl.all_horizontal(matched) & pl.col(role).is_null()
                batch.leave_out(f"the joined table has no {role} for it yet", is_pending)

    def _leave_out_eventless(self, batch: RowBatch) -> None:
        for rule, applies in self._eventless_rules(batch):
            batch.leave_out(rule, applies)

    def _eventless_rules(self, batch: RowBatch) -> list[tuple[str, pl.Expr]]:
        """The rules by which a row gives no event, and is no fault."""
        rules = [(A_DELETION, pl.col(IS_DELETED))] if self.revisions else []
        if self.layout.rules.missing:
            # If a marker only made the row static, it would be seen too early.
            roles = ["value", "code", "time"] if self.untimed_are_static else ["value", "code"]
            for role in roles:
                if role in batch.rows:
                    rules.append(
                        ("missing marker", self.layout.has_declared_marker(batch.rows, role))
                    )
        if self.skip_empty:
            for role in ("time", "code"):
                if role in batch.rows:
                    rules.append((f"no {role}", pl.col(role).is_null()))
        return rules

    def _join_matches(self, batch: RowBatch, role: str) -> list[pl.Expr]:
        """For each joined column that a role reads, whether a row has a match in its table."""
        keys = [column.key for column in self.layout.placeholders(role)]
        return [pl.col(batch.joined[key]) for key in keys if key in batch.joined]

    def _empty_role_faults(self, batch: RowBatch) -> dict[str, pl.Expr]:
        """The faults of rows that lack a subject, a code or a time."""
        faults = self.layout.subject_faults(batch.rows)
        for role in ("code",) if self.untimed_are_static else ("code", "time"):
            if role in batch.rows:
                faults[f"its {role} is empty"] = pl.col(role).is_null()
        if not batch.joined:
            return faults
        # A failed join is the likely cause of an empty role, so that reason comes first.
        lacks_match = ~pl.all_horizontal(set(batch.joined.values()))
        lacks_match &= pl.any_horizontal(faults.values())
        if "known_time" in batch.rows:
            for is_matched in self._join_matches(batch, "known_time"):
                lacks_match |= ~is_matched & pl.col("known_time").is_null()
        return {"it has no match in the joined table": lacks_match} | faults

    def _keep_one_row_per_event(self, batch: RowBatch) -> None:
        """Keep the row that is known first. Ties go by the cells, so row order plays no part."""
        id_roles = [role for role in self._one_per_roles if role in batch.rows]
        for role in id_roles:
            exact_ids(batch.rows[role], role.removeprefix(ONE_PER), Locator(batch.rows))
        event = [name for name in ("subject", "read_time", "code", *id_roles) if name in batch.rows]
        order = [name for name in ("read_known_time", *_PER_EVENT_ROLES) if name in batch.rows]
        batch.rows = batch.rows.sort(order, nulls_last=True)
        batch.leave_out("another row gives its event", ~pl.struct(event).is_first_distinct())

    def _one_row_per_event(self, rows: pl.DataFrame) -> list[pl.DataFrame]:
        """Take apart numbered rows that hold several events, into a frame for each type of cell."""
        frames = unpivot(rows, self.layout.rules.markers)
        for name, separator in self.split.items():
            frames = [split_cells(frame, name, separator) for frame in frames]
        return [
            self.layout.with_roles(frame, _PER_EVENT_ROLES).drop_nulls("code") for frame in frames
        ]

    def _codes_of_rows(self, rows: pl.DataFrame) -> pl.Series:
        """The codes that each row would have given, one to a line."""
        if "code" in rows:
            return rows.select(self._code(rows).cast(pl.String)).to_series()
        numbered = rows.with_row_index("row")
        codes = pl.concat(
            frame.select("row", self._code(frame).cast(pl.String))
            for frame in self._one_row_per_event(numbered)
        )
        by_row = codes.group_by("row").agg(pl.col("code").sort().str.join("\n"))
        return numbered.select("row").join(by_row, "row", "left", maintain_order="left")["code"]

    def _code(self, rows: pl.DataFrame) -> pl.Expr:
        dtype = rows["code"].dtype
        code = pl.col("code") if dtype == pl.Categorical else as_text("code", dtype).alias("code")
        if not (self.unit_in_code and "unit" in rows):
            return code
        return pl.concat_str(code.cast(pl.String), _unit(rows), separator="//", ignore_nulls=True)

    def _events(self, batch: RowBatch, rows: pl.DataFrame, notation: Notation) -> pl.DataFrame:
        """Give rows of one event each the stored columns, and note in the batch what they show."""
        if not self.layout.verbatim:
            rows = rows.with_columns(exact_ids(rows["code"], "code", Locator(rows)))
        number, text = event_values(
            rows,
            notation,
            partial(batch.add_votes, "value"),
            # The cells of a wide table have voted column by column.
            is_counted=self.layout.roles.get("value") == ("{cell}",),
            bounded=self.bounded,
        )
        file_number = FILE_NUMBER if "file_number" in rows else {}
        events = rows.select(
            subject_id=subject_ids(rows),
            time="read_time",
            code=self._code(rows),
            numeric_value=number,
            text_value=text,
            known_time="read_known_time",
            **{name: name for name in file_number},
            **(revision_columns() if self.revisions else {}),
        )
        if "unit" in rows:
            is_static = events["time"].is_null().alias("is_static")
            units = rows.select(events["code"], _unit(rows), is_static)
            units = units.filter(number.is_not_null()).drop_nulls().unique()
            batch.units |= set(units.drop("is_static").rows())
            batch.static_codes |= set(units.filter("is_static")["code"])
        if PERIOD_START in rows:
            is_partial = rows[PERIOD_START].is_not_null()
            batch.partial_codes |= set(events["code"].filter(is_partial).unique())
        columns = EVENT_COLUMNS | file_number | (REVISION_COLUMNS if self.revisions else {})
        return conform(self._without_unwanted_values(batch, events), columns)

    def _without_unwanted_values(self, batch: RowBatch, events: pl.DataFrame) -> pl.DataFrame:
        """Drop the events whose number is a marker or implausible, and count them in the batch."""
        kept = RowBatch(events, left_out=batch.left_out)
        # Once parsed, a marker shows in any spelling, such as (1) for -1.
        if numbers := self.layout.rules.markers.numbers:
            markers = pl.Series(numbers, dtype=pl.Float32).implode()
            kept.leave_out("missing marker", pl.col("numeric_value").is_in(markers))
        if self.ranges:
            kept.leave_out("outside its plausible range", is_implausible(self.ranges))
        return kept.rows


def _add_deletions(batch: RowBatch, rows: pl.DataFrame) -> None:
    """Of the rows that a batch's events were made from, those that gave none delete their key's."""
    file_number = FILE_NUMBER if "file_number" in rows else {}
    if batch.extra or len(batch.rows) != len(rows):
        place = [*file_number, "line"]
        eventless = rows.join(
            batch.rows.select(place).cast(rows.select(place).schema), place, "anti"
        )
        batch.deletions.append(deletions(eventless, file_number))


def is_implausible(ranges: Mapping[str, tuple[float | None, float | None]]) -> pl.Expr:
    """Find the events whose value lies outside a range.

    Args:
        ranges: By glob of codes, the least and the greatest value. None is no limit. The range
            of `TEMP` also holds for `TEMP//°C`.

    Returns:
        A mask over `code` and `numeric_value`, which is false for an event with no value.
    """
    code = pl.col("code").cast(pl.String)
    value = pl.col("numeric_value")
    tests = []
    for glob, (low, high) in ranges.items():
        below = pl.lit(False) if low is None else value < pl.lit(low, pl.Float32)
        above = pl.lit(False) if high is None else value > pl.lit(high, pl.Float32)
        tests.append(matches_expression(code, [glob, f"{glob}//*"]) & (below | above))
    return pl.any_horizontal(tests).fill_null(False)


def _unit(rows: pl.DataFrame) -> pl.Expr:
    return as_text("unit", rows["unit"].dtype).alias("unit")
