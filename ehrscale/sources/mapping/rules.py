"""What a pipeline can say of any table's rows, whether they are events, labels or attributes."""

import math
import re
from collections.abc import Sequence
from datetime import date
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import AfterValidator, Field

from ehrscale.core.errors import DataError
from ehrscale.core.globs import matching
from ehrscale.core.spec import Location, OneOrMore, Shorthand, Signed, Spec, Text, short_for
from ehrscale.sources.base import RowBatch
from ehrscale.sources.mapping.templates import Template, Templates, fixed, optional
from ehrscale.sources.parsing.dates import formatted, parse_times
from ehrscale.sources.parsing.numbers import read_each, split_bound
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import locator, texts_of, whole_numbers
from ehrscale.sources.parsing.votes import unclear_order


class Condition(Spec):
    """What a cell must be. Texts are globs, in any letter case."""

    one_of: OneOrMore[Text] = ()
    """It matches one of these."""
    none_of: OneOrMore[Text] = ()
    """It matches none of these."""
    min: float | None = None
    """The least number."""
    max: float | None = None
    """The greatest number."""
    since: date | None = None
    """The first date."""
    before: date | None = None
    """The day after the last date."""
    empty: bool | None = None
    """Whether it is empty."""

    def holds(self, cells: pl.Series, rules: "Rules", batch: RowBatch) -> pl.Series:
        """Whether each of a batch's cells meets it. A marker that its globs name is still there."""
        meets = pl.repeat(True, len(cells), eager=True)
        if self.one_of or self.none_of:
            meets &= self._fits_globs(texts_of(cells))
        filled = rules.markers.without_markers(cells)
        if self.min is not None or self.max is not None:
            meets &= self._fits_limits(filled, rules, batch)
        if self.since or self.before:
            meets &= self._fits_dates(filled, rules, batch)
        if self.empty is not None:
            meets &= filled.is_null() == self.empty
        return meets.fill_null(False)

    def _fits_limits(self, cells: pl.Series, rules: "Rules", batch: RowBatch) -> pl.Series:
        numbers, votes = read_each(cells, rules, locator(batch.rows))
        batch.add_votes(f"where {cells.name}", votes)
        if numbers.null_count() > cells.null_count():  # `> 89` is at least 18.
            bounds = split_bound(texts_of(cells))["number"]
            numbers = numbers.fill_null(read_each(bounds, rules, locator(batch.rows))[0])
        low = -math.inf if self.min is None else self.min
        return numbers.is_between(low, math.inf if self.max is None else self.max)

    def _fits_dates(self, cells: pl.Series, rules: "Rules", batch: RowBatch) -> pl.Series:
        locate, fits = locator(batch.rows), []
        for day_first in (None, False) if rules.day_first is None else (rules.day_first,):
            times = parse_times(cells, day_first, rules.time_format or ())["wall"]
            if day_first == rules.day_first and times.null_count() > cells.null_count():
                raise DataError(
                    f"{locate(times.is_null() & cells.is_not_null())}: its '{cells.name}' is no "
                    "date. Correct it, or set `time_format`."
                )
            span = self.since or date.min, self.before or date.max
            fits.append(times.dt.date().is_between(*span, closed="left"))
        if (differ := fits[0] != fits[-1]).any():  # Only then does the order matter.
            raise unclear_order(locate(differ))
        return fits[0]

    def _fits_globs(self, texts: pl.Series) -> pl.Series:
        # Statuses and types have few values, and matching globs is slow.
        distinct = texts.unique()
        word = pl.lit(whole_numbers(distinct).str.to_lowercase())
        fits = pl.lit(True)
        if self.none_of:
            fits &= ~matching(word, [glob.lower() for glob in self.none_of]).fill_null(False)
        if self.one_of:
            fits &= matching(word, [glob.lower() for glob in self.one_of]).fill_null(False)
        return texts.is_in(distinct.to_frame().filter(fits).to_series().implode(), nulls_equal=True)


def _as_pairs(given: Any) -> Any:
    names = [given] if isinstance(given, str) else given
    return {name: name for name in names} if isinstance(names, list | tuple) else given


def _with_named_groups(pattern: str) -> str:
    try:
        if re.compile(pattern).groupindex:
            return pattern
    except re.error as error:
        raise ValueError(f"this is no regular expression: {error}.") from None
    raise ValueError(r"name at least one group, as in p(?P<patient>\d+).")


def _readable(pattern: str) -> str:
    try:
        formatted(pl.Series(["x"]), pattern)
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"{str(error).splitlines()[0].rstrip('.')}. Try %d/%m/%Y %H:%M.") from None
    return pattern


TimeFormats = OneOrMore[Annotated[str, AfterValidator(_readable)]]
Where = dict[Template, Annotated[Condition, short_for("one_of", OneOrMore[Text])]]


class Join(Spelling):
    """A table that lends its columns to the rows that match it. It is held in memory."""

    path: Location
    """A file, folder or glob."""
    on: Annotated[
        dict[Annotated[str, Field(pattern=r"^[^{}]+$")], str],
        Shorthand(_as_pairs, OneOrMore[str]),
        Field(min_length=1),
    ]
    """A column, a list of them, or `{here: there}`."""
    name: str | None = None
    """With `name: stay`, `stay.time` is its column `time`."""
    several: Literal["refuse", "smallest"] = "refuse"
    """What to do with a key whose rows differ: `refuse`, or take the `smallest`."""
    only_matched: bool = False
    """Leave out the rows that have no match."""
    for_rows: OneOrMore[Where] = ()
    """Join only the rows that meet one of these, each written as `where` is."""


class Rules(Spelling):
    """What can be said of any table's rows. The steps apply in the order `from_path`, `integers`,
    `recode`, `join`, `where`, and then the times."""

    join: OneOrMore[Join] = ()
    """Other tables, whose columns are added."""
    from_path: Annotated[str, AfterValidator(_with_named_groups)] | None = None
    r"""A regular expression whose named groups become columns: `'p(?P<id>\d+)'`."""
    integers: OneOrMore[str] = ()
    """Globs of columns in which `17.0` is 17, as pandas writes ids with gaps."""
    recode: dict[str, dict[Text, Text | None]] = Field(default={})
    """As in `{age: {"> 89": 90, unknown: ""}}`. Other cells stay."""
    where: Where = Field(default={})
    """`{column: condition}`, which a row must meet. A glob or a list is short for `one_of`."""
    time_format: TimeFormats | None = None
    """One or more `strptime` patterns, for spellings such as `%d/%m/%y`, whose years lie in 1970
    to 2069. ISO 8601 is still read."""
    elapsed: Literal["ms", "s", "min", "h", "d", "y", "hh:mm"] | None = None
    """Times are numbers of `ms`, `s`, `min`, `h`, `d` or `y` (365.25 days), or `hh:mm`, since
    `origin`. Whole days count as dates."""
    origin: Templates | None = None
    """A column or a date. By default, 1970-01-01."""
    shift: Signed | None = None
    """A duration to add to every time, such as the lag of claims."""

    def fixed_time(self, given: Sequence[str] | None) -> tuple[str] | None:
        """The template of a `time` that is a number: so long after the origin, for every row."""
        time = " ".join(given or ())
        if not re.fullmatch(r"-?\d+(\.\d+)?", time):
            return None
        if self.elapsed == "hh:mm":
            return (fixed(f"{time}:00"),)
        if self.elapsed:
            return (fixed(time),)
        return (fixed("1970-01-01 00:00"),) if time == "0" else None

    def roles(self, required: Sequence[str], others: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """The templates of the fields so named. A file may lack a column that nobody named."""
        given: dict[str, tuple[str, ...] | None] = dict(vars(self))
        if "time" in required or "time" in others:
            given["time"] = self.fixed_time(given["time"]) or given["time"]
        return {
            role: templates
            if role in required or role in self.model_fields_set
            else tuple(map(optional, templates))
            for role in (*required, *others)
            if (templates := given[role])
        }
