"""Rows into events: the reading that MEDS, users' tables, MIMIC and OMOP share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from ehrscale import durations
from ehrscale.globs import matching
from ehrscale.schema import BIRTH_CODE, EVENT_COLUMNS, TIME, conform
from ehrscale.sources.base import Batch, Piece, Reader
from ehrscale.sources.layout import CELL, COLUMN, WIDE, Layout
from ehrscale.sources.numbers import Notation, split_bound
from ehrscale.sources.survey import survey_table
from ehrscale.sources.tabular import is_blank
from ehrscale.sources.templates import as_text, key_of, optional, placeholders
from ehrscale.sources.times import Clock, Precision
from ehrscale.sources.timing import Timing, for_survey
from ehrscale.store.manifest import Reading
from ehrscale.subjects import typed_ids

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
_CELL_ROLES = ("code", "value", "text", "unit", "bound")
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
        if self.precision or self.layout.rules.elapsed:  # Then there is nothing to find out.
            are_dates = self.precision == "date" or (
                self._midnights_are_dates and not self.precision
            )
            settled = {"time": are_dates, "known_time": False}
            known = known.model_copy(update={"holds_dates": settled})
        return survey_table(pieces, self._samples, self.layout.rules, known)

    def read(self, piece: Piece, reading: Reading) -> Iterator[Batch]:
        batches: Iterable[Batch] = self.layout.read(piece)
        if self.one_per and (batches := list(batches)):
            batches = [Batch.concat(batches)]
        for batch in batches:
            yield self.tidy(batch, piece.url, reading, piece.files)

    @property
    def one_per(self) -> list[str]:
        """The roles that tell events apart, where one event may have several rows."""
        return [role for role in self.layout.roles if role.startswith(ONE_PER)]

    def tidy(self, batch: Batch, url: str, reading: Reading, files: Sequence[str] = ()) -> Batch:
        """Turn what the layout has read, perhaps from several `files`, into events."""
        notation = Notation(self.layout.rules.decimal, reading.decimal)
        is_several = bool(self.layout.wide or self.split)
        roles = ["subject", *_TIME_ROLES, *self.one_per, *([] if is_several else _CELL_ROLES)]
        batch.rows = self.layout.with_roles(batch.rows, roles)
        if "subject" not in batch.rows:  # One patient's events, given in memory.
            batch.rows = batch.rows.with_columns(subject=pl.lit(0, pl.Int64))
        self._leave_out_empty(batch)
        batch.put_aside(self._read_times(batch, url, reading, notation), self._codes)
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
        events = [self._events(batch, frame, url, notation) for frame in frames]
        batch.rows = events[0] if len(events) == 1 else pl.concat(events, how="vertical_relaxed")
        return batch

    @property
    def _midnights_are_dates(self) -> bool:
        in_days = self.layout.rules.elapsed == "d" and self.precision != "time"
        return in_days or self.precision in ("date", "mixed")

    def _samples(self, piece: Piece) -> Iterator[dict[str, pl.Series]]:
        for batch in self.layout.read(piece):
            rows = self.layout.with_roles(batch.rows, [*_TIME_ROLES, "value"])
            values = [c for c in rows if c.name == "value" or c.name.startswith(WIDE)]
            if self.layout.rules.missing:
                rows = rows.with_columns(self._unless_missing(rows, _TIME_ROLES))
            numbers = {f"number {column.name}": column for column in values}
            yield for_survey(self.layout, rows, _TIME_ROLES) | numbers

    def _unless_missing(self, rows: pl.DataFrame, roles: Sequence[str]) -> list[pl.Expr]:
        return [
            pl.when(~self.layout.is_missing(role, rows[role].dtype)).then(role).alias(role)
            for role in roles
            if role in rows
        ]

    def _leave_out_empty(self, batch: Batch) -> None:
        types = batch.cell_types
        if self.layout.rules.missing:
            for role in filter(types.get, ("value", "code")):
                batch.leave_out("missing marker", self.layout.is_missing(role, types[role]))
            others = self._unless_missing(batch.rows, [*_TIME_ROLES, "text", "unit"])
            batch.rows = batch.rows.with_columns(others)
        for role in filter(types.get, ("time", "code") if self.skip_empty else ()):
            batch.leave_out(f"no {role}", is_blank(role, types[role]))
        # As with a diagnosis that counts from a discharge which has not happened.
        for role in (role for role in _TIME_ROLES if self._matches(batch, role)):
            if role in types and not (role == "time" and self.untimed_are_static):
                is_pending = pl.all_horizontal(self._matches(batch, role))
                is_pending &= is_blank(role, types[role])
                batch.leave_out(f"the joined table has no {role} for it yet", is_pending)

    def _matches(self, batch: Batch, role: str) -> list[pl.Expr]:
        """For each joined table from which a role is read, whether a row has a match there."""
        named = placeholders(self.layout.roles.get(role, ()))
        return [pl.col(batch.joined[each.key]) for each in named if each.key in batch.joined]

    def _keep_one_row_per_event(self, batch: Batch) -> None:
        """The row that is known first, and of several the least, so that order plays no part."""
        event = [c for c in ("subject", "read_time", "code", *self.one_per) if c in batch.rows]
        order = [c for c in ("read_known_time", *_CELL_ROLES) if c in batch.rows]
        batch.rows = batch.rows.sort(order, nulls_last=True)
        batch.leave_out("another row gives its event", ~pl.struct(event).is_first_distinct())

    def _read_times(
        self, batch: Batch, url: str, reading: Reading, notation: Notation
    ) -> dict[str, pl.Expr]:
        """Add `read_time` and `read_known_time`, and return the faults that a row can have."""
        cells = batch.cell_types
        required = ["subject", "code", *([] if self.untimed_are_static else ["time"])]
        faults = {f"its {r} is empty": is_blank(r, cells[r]) for r in required if r in cells}
        if batch.joined:
            is_lost = ~pl.all_horizontal(set(batch.joined.values()))
            is_lost &= pl.any_horizontal(faults.values())
            for is_matched in self._matches(batch, "known_time") if "known_time" in cells else ():
                is_lost |= ~is_matched & is_blank("known_time", cells["known_time"])
            faults = {"it has no match in the joined table": is_lost} | faults
        for role in _TIME_ROLES:
            times = pl.Series(dtype=TIME).clear(len(batch.rows))
            if role in cells:
                dates = reading.holds_dates.get(role, False) or self._midnights_are_dates
                clock = Clock(reading.day_first, self.timezone, "latest", self.precision, dates)
                timing = Timing(self.layout, clock, notation)
                times = timing.read(batch, role, url)
                if role == "time" and self.precision != "time":
                    times = _with_early_births(times, timing, batch, url)
                if times.has_nulls():
                    unread = ~is_blank(role, cells[role]) & pl.col(f"read_{role}").is_null()
                    faults[f"its {role} {timing.complaint}"] = unread
            batch.rows = batch.rows.hstack([times.alias(f"read_{role}")])
        if self.known_after:
            delay = pl.duration(microseconds=durations.microseconds(self.known_after))
            known = pl.max_horizontal("read_known_time", pl.col("read_time") + delay)
            batch.rows = batch.rows.with_columns(read_known_time=known)
        return faults

    def _spread(self, rows: pl.DataFrame) -> list[pl.DataFrame]:
        """A row per event, in one frame for each type of cell."""
        frames = [rows]
        if wide := [column for column in rows if column.name.startswith(WIDE)]:
            rest, frames = [name for name in rows.columns if not name.startswith(WIDE)], []
            for dtype in dict.fromkeys(column.dtype for column in wide):
                alike = [column.name for column in wide if column.dtype == dtype]
                cells = rows.unpivot(alike, index="row", variable_name=COLUMN, value_name=CELL)
                cells = cells.filter(~is_blank(CELL, dtype) & ~self.layout.is_missing(CELL, dtype))
                named = cells.drop("row").with_columns(pl.col(COLUMN).str.strip_prefix(WIDE))
                kept = [name for name in rest if name not in (COLUMN, CELL)]
                frames.append(rows.select(kept)[cells["row"]].hstack(named))
        for name, separator in self.split.items():
            key = key_of(name)
            frames = [
                frame.with_columns(as_text(key, frame[key].dtype).str.split(separator))
                .explode(key)
                .with_columns(pl.col(key).str.strip_chars())
                .filter(pl.col(key) != "", ~self.layout.is_missing(key, pl.String()))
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
        code = pl.col("code") if dtype == pl.Categorical else as_text("code", dtype)
        if not (self.unit_in_code and "unit" in rows):
            return code
        return pl.concat_str(code.cast(pl.String), _unit(rows), separator="//", ignore_nulls=True)

    def _events(
        self, batch: Batch, rows: pl.DataFrame, url: str, notation: Notation
    ) -> pl.DataFrame:
        number, text = self._values(rows, url, notation)
        events = rows.select(
            subject_id=typed_ids(rows["subject"]),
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
        if self.ranges:
            is_wild = events.select(self._is_implausible()).to_series().fill_null(False)
            batch.left_out["outside its plausible range"] += int(is_wild.sum())
            events = events.filter(~is_wild)
        return conform(events, EVENT_COLUMNS | (FILE_NUMBER if "file_number" in rows else {}))

    def _values(
        self, rows: pl.DataFrame, url: str, notation: Notation
    ) -> tuple[pl.Series, pl.Expr]:
        value = rows.get_column("value", default=pl.Series(dtype=pl.Float32).clear(len(rows)))
        if value.dtype == pl.Boolean or value.dtype.is_temporal():
            value = value.cast(pl.String)
        number = notation.read(value, pl.Float32, url)
        text = pl.col("text").cast(pl.String) if "text" in rows else pl.lit(None, pl.String)
        if number.null_count() > value.null_count():
            written = pl.lit(value).cast(pl.String)
            lower = written.str.to_lowercase()
            word = pl.when(lower.is_in(["true", "false"])).then(lower).otherwise(written)
            unread = pl.lit(number).is_null() & ~is_blank("value", rows["value"].dtype)
            text = pl.coalesce(text, pl.when(unread).then(word))
        if "bound" in rows and rows["bound"].count():
            text = pl.coalesce(text, _bound_in_words(rows["bound"], number, notation, url))
        if self.bounded:
            bounds = split_bound(rows.with_columns(text=text)["text"])["number"]
            if bounds.count():
                number = number.fill_null(notation.read(bounds, pl.Float32, url))
        return number, text

    def _is_implausible(self) -> pl.Expr:
        """A range for a code holds under each of its units, unless it names one."""
        code, value, tests = pl.col("code").cast(pl.String), pl.col("numeric_value"), []
        for glob, (low, high) in self.ranges.items():
            below = pl.lit(False) if low is None else value < pl.lit(low, pl.Float32)
            above = pl.lit(False) if high is None else value > pl.lit(high, pl.Float32)
            tests.append(matching(code, [glob, f"{glob}//*"]) & (below | above))
        return pl.any_horizontal(tests)


def _with_early_births(times: pl.Series, timing: Timing, batch: Batch, url: str) -> pl.Series:
    """A birth counts from the start of its day, or whatever is done that day would precede it."""
    if "code" not in batch.rows:
        return times
    code = batch.rows["code"]
    if code.dtype not in (pl.String, pl.Categorical):
        return times
    is_birth = code == BIRTH_CODE
    is_birth |= (code.cat if code.dtype == pl.Categorical else code.str).starts_with(
        f"{BIRTH_CODE}//"
    )
    if not is_birth.any():
        return times
    early = replace(timing, clock=replace(timing.clock, leaning="earliest"))
    births = early.read(Batch(batch.rows.filter(is_birth)), "time", url)
    return times.clone().scatter(is_birth.arg_true(), births)


def _bound_in_words(cells: pl.Series, number: pl.Series, notation: Notation, url: str) -> pl.Expr:
    """`<0.5`, from `<` beside that number, or from a remark that starts so and fits the number."""
    parts = split_bound(cells.cast(pl.String))
    stated = pl.lit(notation.read(parts["number"], pl.Float32, url))
    operator, value = pl.lit(parts["operator"]), pl.lit(number)
    fits = (stated == value).fill_null(True)
    written = pl.coalesce(value, stated).cast(pl.String).str.strip_suffix(".0")
    return pl.when(fits).then(operator + written)


def _unit(rows: pl.DataFrame) -> pl.Expr:
    return pl.when(~is_blank("unit", rows["unit"].dtype)).then(pl.col("unit").cast(pl.String))
