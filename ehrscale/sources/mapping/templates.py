"""Where a role's cells come from: a column, a template over columns, or the first of several."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import polars as pl
from pydantic import AfterValidator, BeforeValidator, Field

from ehrscale.core.spec import OneOrMore
from ehrscale.sources.parsing.values import (
    MIXED,
    Markers,
    as_text,
    has_fractions,
    in_common_type,
    mixed,
    true_number,
)
from ehrscale.sources.readers.headers import plain

_PLACEHOLDER = re.compile(r"\{(\??)([^{}|]*)(?:\|([^{}]*))?\}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:]+)?")


@dataclass(frozen=True)
class Placeholder:
    """`{name}`, `{name|text if empty}`, or `{?name}` for a column that a file may lack."""

    name: str
    default: str | None = None
    optional: bool = False

    @property
    def key(self) -> str:
        return key_of(self.name)


def key_of(name: str) -> str:
    """A file's column among the roles, which it must not collide with."""
    return f"${plain(name)}"


def optional(name: str) -> str:
    return f"{{?{name}}}"


def fixed(text: str) -> str:
    """A template that reads no column."""
    return f"{{|{text}}}"


def braced(template: str) -> str:
    return template if "{" in template else f"{{{template}}}"


@cache
def parse(template: str) -> tuple[str | Placeholder, ...]:
    if "{" not in template:
        return (template if _DATE.fullmatch(template) else Placeholder(template),)
    parts: list[str | Placeholder] = []
    position = 0
    for found in _PLACEHOLDER.finditer(template):
        mark, name, default = found.groups()
        parts.append(template[position : found.start()])
        parts.append(Placeholder(name, default, bool(mark)) if name.strip() else default or "{")
        position = found.end()
    parts.append(template[position:])
    if any(isinstance(part, str) and {"{", "}"} & set(part) for part in parts):
        raise ValueError(f"'{template}' has a stray brace. Write columns as in LAB//{{itemid}}.")
    return tuple(filter(None, parts))


def placeholders(templates: tuple[str, ...]) -> list[Placeholder]:
    return [part for each in templates for part in parse(each) if isinstance(part, Placeholder)]


def evaluate(
    templates: tuple[str, ...], types: Mapping[str, pl.DataType], markers: Markers
) -> pl.Expr | None:
    """The first template that is not empty, or None if the file has the columns of none.

    A cell that is one of the `markers` is empty. A single column keeps its type, and true numbers
    that come to stand among texts stay numbers.
    """
    found = [cell for each in templates if (cell := _filled_in(parse(each), types, markers))]
    if not found:
        return None
    kinds = {dtype for _, dtype in found}
    if len(kinds) == 1:
        return pl.coalesce(cell for cell, _ in found) if len(found) > 1 else found[0][0]
    return pl.coalesce(in_common_type(cell, dtype, kinds) for cell, dtype in found)


def _filled_in(
    parts: tuple[str | Placeholder, ...], types: Mapping[str, pl.DataType], markers: Markers
) -> tuple[pl.Expr, pl.DataType] | None:
    """One template's cells and their type."""
    texts, numbers = [], []
    for part in parts:
        if isinstance(part, str):
            texts.append(pl.lit(part))
        elif part.key in types:
            dtype = types[part.key]
            cell = markers.emptied(pl.col(part.key), dtype)
            if len(parts) == 1 and part.default is None:
                return cell, dtype
            text = as_text(cell, dtype)
            texts.append(text if part.default is None else text.fill_null(part.default))
            if has_fractions(dtype):
                numbers.append(true_number(cell, dtype))
            if part.default and re.fullmatch(r"-?\d+\.\d+", part.default):
                numbers.append(pl.when(cell.is_null()).then(float(part.default)))
        elif part.default is None:
            return None
        else:
            texts.append(pl.lit(part.default))
    text = pl.concat_str(texts) if len(texts) > 1 else texts[0]
    if not numbers:
        return text, pl.String()
    # As in `-{age}`, whose point is no mark of thousands.
    number = pl.when(pl.coalesce(numbers).is_not_null()).then(text.cast(pl.Float64, strict=False))
    return mixed(text, number), MIXED


def is_arithmetic(template: str) -> bool:
    """Whether it looks as if it computed something, as `{HR}/{SBP}` and `{lb} / 2.2` do."""
    shape = _PLACEHOLDER.sub("\0", template)
    return (
        bool(re.fullmatch(r"[-(\s]*[\0\d.]+([\s()]*[-+*/^][\s()]*[\0\d.]+)+[\s)]*", shape))
        and "\0" in shape
    )


def _requoted(given: Any) -> Any:
    """YAML reads an unquoted `{file}` as a mapping, and Python may give `time: 0` as a number."""
    if type(given) in (int, float):
        return str(given)
    if isinstance(given, dict) and list(given.values()) == [None]:
        return f"{{{next(iter(given))}}}"
    return given


def _checked(template: str) -> str:
    parse(template)
    return template


Template = Annotated[str, Field(min_length=1), BeforeValidator(_requoted), AfterValidator(_checked)]
Templates = Annotated[OneOrMore[Template], Field(min_length=1), BeforeValidator(_requoted)]
