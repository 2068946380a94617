"""What a pipeline can say of any table's rows, whether they are events, labels or attributes."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import AfterValidator, Field

from ehrscale.core.spec import Location, OneOrMore, Shorthand, SignedDuration, Text, short_for
from ehrscale.sources.mapping.conditions import Condition
from ehrscale.sources.mapping.templates import Template, Templates, fixed, optional
from ehrscale.sources.parsing.dates import parse_by_pattern
from ehrscale.sources.parsing.spelling import Spelling


def _as_pairs(given: Any) -> Any:
    """Expand a column, or a list of them, to the mapping that pairs each with itself."""
    names = [given] if isinstance(given, str) else given
    return {name: name for name in names} if isinstance(names, list | tuple) else given


def _with_named_groups(pattern: str) -> str:
    try:
        if re.compile(pattern).groupindex:
            return pattern
    except re.error as error:
        raise ValueError(f"this is no regular expression: {error}.") from None
    raise ValueError(r"name at least one group, as in p(?P<patient>\d+).")


def _valid_time_format(pattern: str) -> str:
    try:
        parse_by_pattern(pl.Series(["x"]), pattern)
    except pl.exceptions.PolarsError as error:
        raise ValueError(f"{str(error).splitlines()[0].rstrip('.')}. Try %d/%m/%Y %H:%M.") from None
    return pattern


TimeFormats = OneOrMore[Annotated[str, AfterValidator(_valid_time_format)]]
Where = dict[Template, Annotated[Condition, short_for("one_of", OneOrMore[Text])]]


class Join(Spelling):
    """A table whose columns are added to the rows that match it. It is held in memory."""

    path: Location
    """The file, folder or glob of the table to join."""
    on: Annotated[
        dict[Annotated[str, Field(pattern=r"^[^{}]+$")], str],
        Shorthand(_as_pairs, OneOrMore[str]),
        Field(min_length=1),
    ]
    """The key to match rows on: a column or a list of columns that both tables have, or
    `{column of the main table: column of the joined table}`."""
    name: str | None = None
    """A prefix for the joined table's columns, for names that both tables have. With `name: stay`,
    `stay.time` is the joined table's column `time`."""
    several: Literal["refuse", "smallest"] = "refuse"
    """What to do when rows of the joined table share a key and differ. `refuse` stops the run: keep
    it where keys should be unique. `smallest` takes the row with the earliest date or the least
    value, as for a subject's first admission."""
    only_matched: bool = False
    """Leave out the rows that have no match in the joined table. Otherwise they get empty cells."""
    for_rows: OneOrMore[Where] = ()
    """Join only the rows that meet one of these filters, each written as `where` is. The other
    rows get empty cells."""


class RowOptions(Spelling):
    """What can be said of any table's rows. The steps apply in the order `from_path`, `integers`,
    `recode`, `join`, `where`, and then the times."""

    join: OneOrMore[Join] = ()
    """Other tables whose columns are added to each row by a key, such as the times of its stay."""
    from_path: Annotated[str, AfterValidator(_with_named_groups)] | None = None
    r"""A regular expression to find in each file's path. Its named groups become columns, so
    `'p(?P<id>\d+)'` gives the column `id`."""
    integers: OneOrMore[str] = ()
    """Names or globs of columns in which `17.0` is read as `17`. Use it for ids and codes that
    pandas wrote as floats."""
    recode: dict[str, dict[Text, Text | None]] = Field(default={})
    """Cells to replace, by column, as in `{age: {"> 89": 90, unknown: ""}}`. Other cells stay as
    they are."""
    where: Where = Field(default={})
    """Keep only the rows that meet every `{column: condition}`. A glob or a list as the condition
    is short for `one_of`."""
    time_format: TimeFormats | None = None
    """One or more `strptime` patterns, for spellings such as `%d/%m/%y`, whose years lie in 1970
    to 2069. ISO 8601 is still read."""
    elapsed: Literal["ms", "s", "min", "h", "d", "y", "hh:mm"] | None = None
    """Read times as amounts of time since `origin`, in this unit: `ms`, `s`, `min`, `h`, `d`, `y`
    (365.25 days), or `hh:mm` for cells such as 36:15. With `d`, whole days count as dates."""
    origin: Templates | None = None
    """The column or the date from which `elapsed` times count. By default, 1970-01-01."""
    shift: SignedDuration | None = None
    """A duration to add to every time, such as the lag of claims."""

    def fixed_time(self, given: Sequence[str] | None) -> tuple[str] | None:
        """Recognise a `time` option that is a number, and so one elapsed time for every row.

        Args:
            given: The option's templates.

        Returns:
            A template for that time, or None if the option names a column.
        """
        time = " ".join(given or ())
        if not re.fullmatch(r"-?\d+(\.\d+)?", time):
            return None
        if self.elapsed == "hh:mm":
            return (fixed(f"{time}:00"),)
        if self.elapsed:
            return (fixed(time),)
        # Without `elapsed`, only 0 is a time: the default origin.
        return (fixed("1970-01-01 00:00"),) if time == "0" else None

    def roles(self, required: Sequence[str], others: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """Collect the options of a subclass that name columns, for a `Layout`.

        Args:
            required: The options whose columns every file must have.
            others: The options whose columns a file may lack, unless the user set them.

        Returns:
            The templates of each of these options that is not null.
        """
        roles = {}
        for role in (*required, *others):
            templates = getattr(self, role)
            if role == "time":
                templates = self.fixed_time(templates) or templates
            if not templates:
                continue
            is_required = role in required or role in self.model_fields_set
            roles[role] = templates if is_required else tuple(map(optional, templates))
        return roles
