"""What a pipeline can say of any table's rows, whether they are events, labels or attributes."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import AfterValidator, BeforeValidator, Field

from ehrscale.globs import matching
from ehrscale.sources.tabular import Spelling
from ehrscale.sources.templates import Templates, optional
from ehrscale.spec import Location, OneOrMore, Signed, Spec, Text


class Condition(Spec):
    """What a cell must be. Texts are globs, in any letter case."""

    one_of: OneOrMore[Text] = ()
    none_of: OneOrMore[Text] = ()
    min: float | None = None
    max: float | None = None
    empty: bool | None = None

    def holds(self, text: pl.Expr) -> pl.Expr:
        word = text.str.to_lowercase().str.replace(r"^(-?\d+)\.0+$", "$1")
        # `> 89` is at least 18.
        number = (
            text.str.strip_chars_start("<>=≤≥ ")
            .str.replace(",", ".")
            .cast(pl.Float64, strict=False)
        )
        tests = [pl.lit(True)]
        if self.one_of:
            tests.append(matching(word, [glob.lower() for glob in self.one_of]))
        if self.none_of:
            tests.append(~matching(word, [glob.lower() for glob in self.none_of]).fill_null(False))
        if self.min is not None:
            tests.append(number >= self.min)
        if self.max is not None:
            tests.append(number <= self.max)
        if self.empty is not None:
            tests.append(text.is_null() == self.empty)
        return pl.all_horizontal(tests).fill_null(False)


def _as_condition(given: Any) -> Any:
    return given if isinstance(given, dict | Condition) else {"one_of": given}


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


class Join(Spelling):
    """A table that lends its columns to the rows that match it. It is held in memory."""

    path: Location
    on: Annotated[dict[str, str], BeforeValidator(_as_pairs), Field(min_length=1)]
    name: str | None = None  # Its columns are then also known as `name.column`.
    several: Literal["refuse", "smallest"] = "refuse"
    only_matched: bool = False


class Rules(Spelling):
    join: OneOrMore[Join] = ()
    from_path: Annotated[str, AfterValidator(_with_named_groups)] | None = None
    integers: OneOrMore[str] = ()
    recode: dict[str, dict[Text, Text | None]] = Field(default={})
    missing: OneOrMore[Text] = ()
    where: dict[str, Annotated[Condition, BeforeValidator(_as_condition)]] = Field(default={})
    time_format: str | None = None
    elapsed: Literal["ms", "s", "min", "h", "d", "y", "hh:mm"] | None = None
    origin: Templates | None = None
    shift: Signed | None = None

    @property
    def rules(self) -> "Rules":
        """Just these settings, of a spec that has more."""
        return Rules(**{name: getattr(self, name) for name in Rules.model_fields})

    def roles(self, required: Sequence[str], others: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """The templates of the fields so named. A file may lack a column that nobody named."""
        given: Mapping[str, tuple[str, ...] | None] = vars(self)
        return {
            role: templates
            if role in required or role in self.model_fields_set
            else tuple(map(optional, templates))
            for role in (*required, *others)
            if (templates := given[role])
        }
