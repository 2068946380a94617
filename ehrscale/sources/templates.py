"""Where a role's cells come from: a column, a template over columns, or the first of several."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import polars as pl
from pydantic import AfterValidator, BeforeValidator, Field

from ehrscale.sources.columns import plain
from ehrscale.spec import OneOrMore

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


def evaluate(templates: tuple[str, ...], types: Mapping[str, pl.DataType]) -> pl.Expr | None:
    """The first template that is not empty, or None if the file has the columns of none."""
    found = [cell for each in templates if (cell := _filled_in(parse(each), types)) is not None]
    if len(found) < 2:
        return found[0] if found else None
    return pl.coalesce(cell.cast(pl.String) for cell in found)


def as_text(key: str, dtype: pl.DataType) -> pl.Expr:
    """A cell as a text file would have it."""
    cell = pl.col(key)
    if dtype.is_float() or dtype.is_decimal():
        return cell.cast(pl.String).replace("NaN", None).str.replace(r"\.0+$", "")
    return cell.dt.to_string() if dtype == pl.Duration else cell.cast(pl.String)


def _filled_in(
    parts: tuple[str | Placeholder, ...], types: Mapping[str, pl.DataType]
) -> pl.Expr | None:
    cells = []
    for part in parts:
        if isinstance(part, str):
            cells.append(pl.lit(part))
        elif part.key not in types:
            if part.default is None:
                return None
            cells.append(pl.lit(part.default))
        elif part.default is not None:
            cells.append(as_text(part.key, types[part.key]).fill_null(part.default))
        else:
            cells.append(as_text(part.key, types[part.key]) if len(parts) > 1 else pl.col(part.key))
    return cells[0] if len(cells) == 1 else pl.concat_str(cells)


def _requoted(given: Any) -> Any:
    """YAML reads an unquoted `{file}` as a mapping."""
    if isinstance(given, dict) and list(given.values()) == [None]:
        return f"{{{next(iter(given))}}}"
    return given


def _checked(template: str) -> str:
    parse(template)
    return template


Template = Annotated[str, Field(min_length=1), BeforeValidator(_requoted), AfterValidator(_checked)]
Templates = Annotated[OneOrMore[Template], Field(min_length=1), BeforeValidator(_requoted)]
