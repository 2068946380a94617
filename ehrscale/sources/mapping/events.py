"""Rows into events: the reading that MEDS, users' tables, MIMIC and OMOP share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import polars as pl

from ehrscale.core import durations
from ehrscale.core.globs import matching
from ehrscale.core.schema import BIRTH_CODE, EVENT_COLUMNS, TIME, conform
from ehrscale.core.threads import read_ahead
from ehrscale.sources.base import Piece, Reader, RowBatch
from ehrscale.sources.endings import is_text
from ehrscale.sources.mapping.format_inference import CellSample, infer_format
from ehrscale.sources.mapping.layout import CELL, COLUMN, WIDE, Layout
from ehrscale.sources.mapping.templates import key_of, optional, placeholders
from ehrscale.sources.mapping.time_columns import PERIOD_START, Timing, sample_of_times
from ehrscale.sources.parsing.clock import Clock, Precision
from ehrscale.sources.parsing.numbers import Notation, bound_in_words, split_bound
from ehrscale.sources.parsing.values import as_text, exact_ids, locator, subject_ids, texts_of
from ehrscale.store.manifest import Reading

MEDS_ROLES: dict[str, tuple[str, ...]] = {
    "subject": ("subject_id",),
    "time": ("time",),
    "code": ("code",),
    "value": (optional("numeric_value"),),
    "text": (optional("text_value"),),
    "known_time": (optional("known_time"),),
    "unit": (optional("unit"),),
}
_TIME_ROLES = ("time", "known_time")
_CELL_ROLES = ("code", "value", "value_otherwise", "text", "unit", "bound")
# Of rows that are read from several files at once, the position of their file among those.
FILE_NUMBER: dict[str, pl.DataType] = {"file_number": pl.UInt16()}
ONE_PER = "one_per "  # Starts the role of each column that tells events apart.


@dataclass(frozen=True)
class EventReader(Reader):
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

    def survey(self, pieces: Sequence[Piece], known: Reading) -> Reading:
        return infer_format(pieces, self._samples, self.layout.rules, known)

    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]:
        batches: Iterable[RowBatch] = self.layout.read(piece)
        if self.one_per and (batches := list(batches)):
            batches = [RowBatch.concat(batches)]
        find_dates = cache(partial(self._find_dates, reading))
        events = (self.tidy(batch, reading, find_dates, piece.files) for batch in batches)
        # Parsing text takes as long as spilling it, so the two are done side by side.
        yield from read_ahead(events) if is_text(piece.url) else events

    @property
    def one_per(self) -> list[str]:
        """The roles that tell events apart, where one event may have several rows."""
        return [role for role in self.layout.roles if role.startswith(ONE_PER)]

    def tidy(
        self,
        batch: RowBatch,
        reading: Reading,
        find_dates: Callable[[str, str], set[str]] | None = None,
        files: Sequence[str] = (),
    ) -> RowBatch:
        """Turn what the layout has read, perhaps from several `files`, into events.

        `find_dates` is as for `Timing`.
        """
        notation = Notation.of(self.layout.rules, reading)
        clock = Clock(self.timezone, "latest")
        timing = Timing(self.layout, clock, reading, self.precision, find_dates)
        is_several = bool(self.layout.wide or self.split)
        roles = ["subject", *_TIME_ROLES, *self.one_per, *([] if is_several else _CELL_ROLES)]
        batch.rows = self.layout.with_roles(batch.rows, roles)
        if "subject" not in batch.rows:  # One patient's events, given in memory.
            batch.rows = batch.rows.with_columns(subject=pl.lit(0, pl.Int64))
        if "code" in batch.rows and batch.rows["code"].dtype == pl.String:
            # Few codes repeat many times, so whatever is asked of them is asked once of each.
            batch.rows = batch.rows.with_columns(pl.col("code").cast(pl.Categorical))
        self._leave_out_empty(batch)
        batch.put_aside(self._read_times(batch, timing), self._codes)
        for cells in (cells for cells in batch.rows if cells.name.startswith(WIDE)):
            batch.add_votes(cells.name, notation.votes(cells, locator(batch.rows)))
        if self.one_per:
            self._keep_one_row_per_event(batch)
        if len(files) > 1:
            number = pl.col("file").cast(pl.String).cast(pl.Enum(files)).to_physical()
            batch.rows = batch.rows.with_columns(file_number=number)
        frames = [batch.rows]
        if is_several:
            frames = self._spread(batch.rows.with_row_index("row"))
            used = pl.concat([frame["row"] for frame in frames]).n_unique()
            batch.left_out["no event in it"] += len(batch.rows) - used
            batch.extra += sum(map(len, frames)) - used
        events = [self._events(batch, frame, notation) for frame in frames]
        batch.rows = events[0] if len(events) == 1 else pl.concat(events, how="vertical_relaxed")
        return batch

    def _samples(self, piece: Piece) -> Iterator[CellSample]:
        for batch in self.layout.read(piece):
            rows = self.layout.with_roles(batch.rows, [*_TIME_ROLES, "value"])
            sample = sample_of_times(self.layout, rows, _TIME_ROLES)
            values = [c for c in rows if c.name == "value" or c.name.startswith(WIDE)]
            sample.numbers += map(self.layout.rules.markers.without_markers, values)
            yield sample

    def _find_dates(self, reading: Reading, url: str, role: str) -> set[str]:
        timing = Timing(self.layout, Clock(self.timezone, "latest"), reading)
        batches = self.layout.read(Piece.file(url))
        return timing.columns_of_dates(
            (RowBatch(self.layout.with_roles(batch.rows, [role])) for batch in batches), role
        )

    def _leave_out_empty(self, batch: RowBatch) -> None:
        # With an empty recording time or an empty static time, a row would be seen too early.
        roles = ["value", "code", "known_time"]
        if self.untimed_are_static:
            roles.append("time")
        for role in roles if self.layout.rules.missing else ():
            if role in batch.rows:
                is_marked = self.layout.has_declared_marker(batch.rows, role)
                batch.leave_out("missing marker", is_marked)
        for role in ("time", "code") if self.skip_empty else ():
            if role in batch.rows:
                batch.leave_out(f"no {role}", pl.col(role).is_null())
        # As with a diagnosis that counts from a discharge which has not happened.
        for role in (role for role in _TIME_ROLES if self._matches(batch, role)):
            if role in batch.rows and not (role == "time" and self.untimed_are_static):
                is_pending = pl.all_horizontal(self._matches(batch, role)) & pl.col(role).is_null()
                batch.leave_out(f"the joined table has no {role} for it yet", is_pending)

    def _matches(self, batch: RowBatch, role: str) -> list[pl.Expr]:
        """For each joined table from which a role is read, whether a row has a match there."""
        named = placeholders(self.layout.roles.get(role, ()))
        return [pl.col(batch.joined[each.key]) for each in named if each.key in batch.joined]

    def _keep_one_row_per_event(self, batch: RowBatch) -> None:
        """The row that is known first, and of several the least, so that order plays no part."""
        for role in (role for role in self.one_per if role in batch.rows):
            exact_ids(batch.rows[role], role.removeprefix(ONE_PER), locator(batch.rows))
        event = [c for c in ("subject", "read_time", "code", *self.one_per) if c in batch.rows]
        order = [c for c in ("read_known_time", *_CELL_ROLES) if c in batch.rows]
        batch.rows = batch.rows.sort(order, nulls_last=True)
        batch.leave_out("another row gives its event", ~pl.struct(event).is_first_distinct())

    def _read_times(self, batch: RowBatch, timing: Timing) -> dict[str, pl.Expr]:
        """Add `read_time` and `read_known_time`, and return the faults that a row can have."""
        faults = self.layout.subject_faults(batch.rows)
        for role in ["code"] if self.untimed_are_static else ["code", "time"]:
            if role in batch.rows:
                faults[f"its {role} is empty"] = pl.col(role).is_null()
        if batch.joined:
            is_lost = ~pl.all_horizontal(set(batch.joined.values()))
            is_lost &= pl.any_horizontal(faults.values())
            if "known_time" in batch.rows:
                for is_matched in self._matches(batch, "known_time"):
                    is_lost |= ~is_matched & pl.col("known_time").is_null()
            faults = {"it has no match in the joined table": is_lost} | faults
        for role in _TIME_ROLES:
            if role not in batch.rows:
                batch.rows = batch.rows.with_columns(pl.lit(None, TIME).alias(f"read_{role}"))
                continue
            times = timing.read(batch, role)
            if role == "time" and (self.precision != "time" or PERIOD_START in batch.rows):
                times = _with_early_births(times, timing, batch)
            if times.has_nulls():
                is_unread = pl.col(role).is_not_null() & pl.col(f"read_{role}").is_null()
                faults[f"its {role} {timing.complaint}"] = is_unread
            batch.rows = batch.rows.hstack([times.alias(f"read_{role}")])
        if self.known_after:
            delay = pl.duration(microseconds=durations.microseconds(self.known_after))
            known = pl.max_horizontal("read_known_time", pl.col("read_time") + delay)
            batch.rows = batch.rows.with_columns(read_known_time=known)
        if PERIOD_START in batch.rows:
            # A recording time that is no later than the event hides nothing. So it can tell
            # cohorts how early a time that is only a month or a year may have been.
            known, start = pl.col("read_known_time"), pl.col(PERIOD_START)
            is_free = start.is_not_null() & (known <= pl.col("read_time")).fill_null(True)
            batch.rows = batch.rows.with_columns(
                read_known_time=pl.when(is_free).then(start).otherwise(known)
            )
        return faults

    def _spread(self, rows: pl.DataFrame) -> list[pl.DataFrame]:
        """A row per event, in one frame for each type of cell."""
        frames, markers = [rows], self.layout.rules.markers
        if wide := [column for column in rows if column.name.startswith(WIDE)]:
            rest, frames = [name for name in rows.columns if not name.startswith(WIDE)], []
            for dtype in dict.fromkeys(column.dtype for column in wide):
                alike = [column.name for column in wide if column.dtype == dtype]
                cells = rows.unpivot(alike, index="row", variable_name=COLUMN, value_name=CELL)
                cells = cells.filter(markers.emptied(pl.col(CELL), dtype).is_not_null())
                named = cells.drop("row").with_columns(pl.col(COLUMN).str.strip_prefix(WIDE))
                kept = [name for name in rest if name not in (COLUMN, CELL)]
                frames.append(rows.select(kept)[cells["row"]].hstack(named))
        for name, separator in self.split.items():
            key = key_of(name)
            frames = [
                frame.with_columns(as_text(key, frame[key].dtype).str.split(separator).alias(key))
                .explode(key)
                .with_columns(pl.col(key).str.strip_chars())
                .filter(pl.col(key) != "")
                for frame in frames
            ]
        return [self.layout.with_roles(f, _CELL_ROLES).drop_nulls("code") for f in frames]

    def _codes(self, rows: pl.DataFrame) -> pl.Series:
        """The codes, a line each, that rows would have given."""
        if "code" in rows:
            return rows.select(self._code(rows).cast(pl.String)).to_series()
        numbered = rows.with_row_index("row")
        found = [f.select("row", self._code(f).cast(pl.String)) for f in self._spread(numbered)]
        joined = pl.concat(found).group_by("row").agg(pl.col("code").sort().str.join("\n"))
        return numbered.select("row").join(joined, "row", "left", maintain_order="left")["code"]

    def _code(self, rows: pl.DataFrame) -> pl.Expr:
        dtype = rows["code"].dtype
        code = pl.col("code") if dtype == pl.Categorical else as_text("code", dtype).alias("code")
        if not (self.unit_in_code and "unit" in rows):
            return code
        return pl.concat_str(code.cast(pl.String), _unit(rows), separator="//", ignore_nulls=True)

    def _events(self, batch: RowBatch, rows: pl.DataFrame, notation: Notation) -> pl.DataFrame:
        if not self.layout.verbatim:
            rows = rows.with_columns(exact_ids(rows["code"], "code", locator(rows)))
        number, text = self._values(batch, rows, notation)
        events = rows.select(
            subject_id=subject_ids(rows),
            time="read_time",
            code=self._code(rows),
            numeric_value=number,
            text_value=text,
            known_time="read_known_time",
            **{name: name for name in FILE_NUMBER if name in rows},
        )
        if "unit" in rows:
            measured = rows.select(events["code"], _unit(rows), events["time"].is_null())
            measured = measured.filter(number.is_not_null()).drop_nulls().unique()
            batch.units |= set(measured.drop("time").rows())
            batch.static_codes |= set(measured.filter("time")["code"])
        if PERIOD_START in rows:
            batch.partial_codes |= set(
                events["code"].filter(rows[PERIOD_START].is_not_null()).unique()
            )
        kept = RowBatch(events, left_out=batch.left_out)
        if markers := self.layout.rules.markers.numbers:  # In any spelling, such as (1) for -1.
            is_marker = pl.col("numeric_value").is_in(
                pl.Series(markers, dtype=pl.Float32).implode()
            )
            kept.leave_out("missing marker", is_marker)
        if self.ranges:
            kept.leave_out("outside its plausible range", is_implausible(self.ranges))
        return conform(kept.rows, EVENT_COLUMNS | (FILE_NUMBER if "file_number" in rows else {}))

    def _values(
        self, batch: RowBatch, rows: pl.DataFrame, notation: Notation
    ) -> tuple[pl.Series, pl.Expr]:
        """Each row's number and text."""
        value = rows.get_column("value", default=pl.Series(dtype=pl.Float32).clear(len(rows)))
        if value.dtype == pl.Boolean or value.dtype.is_temporal():
            value = texts_of(value)
        count = partial(batch.add_votes, "value")
        # The columns of a wide table have each been counted already.
        is_counted = self.layout.roles.get("value") == ("{cell}",)
        number = notation.read(value, pl.Float32, locator(rows), None if is_counted else count)
        text = as_text("text", rows["text"].dtype) if "text" in rows else pl.lit(None, pl.String)
        if number.null_count() > value.null_count():
            text = pl.coalesce(text, _unless_number(value, number))
        if "value_otherwise" in rows and value.has_nulls():
            free_text = pl.select(pl.when(value.is_null()).then(rows["value_otherwise"]))[:, 0]
            number = number.fill_null(notation.read_plain(free_text, pl.Float32))
            text = pl.coalesce(text, _unless_number(free_text, number))
        if "bound" in rows and rows["bound"].count():
            text = pl.coalesce(text, bound_in_words(rows["bound"], number, notation.mark))
        if self.bounded:
            bounds = split_bound(rows.with_columns(text=text)["text"])["number"]
            if bounds.count():
                number = number.fill_null(notation.read(bounds, pl.Float32, locator(rows), count))
        return number, text


def is_implausible(ranges: Mapping[str, tuple[float | None, float | None]]) -> pl.Expr:
    """Which events lie outside a range. That of a code holds under each of its units."""
    code, value, tests = pl.col("code").cast(pl.String), pl.col("numeric_value"), []
    for glob, (low, high) in ranges.items():
        below = pl.lit(False) if low is None else value < pl.lit(low, pl.Float32)
        above = pl.lit(False) if high is None else value > pl.lit(high, pl.Float32)
        tests.append(matching(code, [glob, f"{glob}//*"]) & (below | above))
    return pl.any_horizontal(tests).fill_null(False)


def _with_early_births(times: pl.Series, timing: Timing, batch: RowBatch) -> pl.Series:
    """A birth counts from the start of its day, or whatever is done that day would precede it."""
    if "code" not in batch.rows:
        return times
    code = batch.rows["code"]
    if code.dtype != pl.Categorical:
        return times
    is_birth = (code == BIRTH_CODE) | code.cat.starts_with(f"{BIRTH_CODE}//")
    if not is_birth.any():
        return times
    early = replace(timing, clock=replace(timing.clock, leaning="earliest"))
    births = early.read(RowBatch(batch.rows.filter(is_birth)), "time")
    return times.clone().scatter(is_birth.arg_true(), births)


def _unless_number(cells: pl.Series, number: pl.Series) -> pl.Expr:
    """The text of each cell that gave no number."""
    written = pl.lit(texts_of(cells))
    lower = written.str.to_lowercase()
    word = pl.when(lower.is_in(["true", "false"])).then(lower).otherwise(written)
    return pl.when(number.is_null()).then(word)


def _unit(rows: pl.DataFrame) -> pl.Expr:
    return as_text("unit", rows["unit"].dtype).alias("unit")
