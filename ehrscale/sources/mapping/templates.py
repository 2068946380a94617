"""Templates, which say where a role's cells come from.

A template is a column's name (`itemid`), or text with columns in braces (`LAB//{itemid}`). A role
may have several, and each row takes the first that is not empty.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any

import polars as pl
from pydantic import AfterValidator, BeforeValidator, Field

from ehrscale.core.spec import OneOrMore
from ehrscale.sources.batches import NAMED
from ehrscale.sources.parsing.values import (
    MIXED,
    Markers,
    as_text,
    has_fractions,
    in_common_type,
    mixed,
    typed_number,
)
from ehrscale.sources.readers.headers import plain_name

_PLACEHOLDER = re.compile(r"\{(\??)([^{}|]*)(?:\|([^{}]*))?\}")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T][\d:]+)?")


@dataclass(frozen=True)
class Placeholder:
    """A column in a template.

    Attributes:
        name: The column, as the pipeline spells it.
        default: The text for an empty cell, from `{name|text}`. With None, an empty cell makes
            the whole template empty.
        optional: Whether a file may lack the column, as `{?name}` says.
    """

    name: str
    default: str | None = None
    optional: bool = False

    @property
    def key(self) -> str:
        """The column's name once it is read."""
        return key_of(self.name)


def key_of(name: str) -> str:
    """Name a file's column within a batch, so that it cannot collide with a role.

    Args:
        name: The column, in any spelling.

    Returns:
        Its key: `$item_id` for `Item ID`.
    """
    return f"{NAMED}{plain_name(name)}"


def optional(name: str) -> str:
    """Write a template for a column that a file may lack.

    Args:
        name: The column.

    Returns:
        `{?name}`.
    """
    return f"{{?{name}}}"


def fixed(text: str) -> str:
    """Write a template that reads no column.

    Args:
        text: What every row is to get.

    Returns:
        `{|text}`.
    """
    return f"{{|{text}}}"


def braced(template: str) -> str:
    """Prepare a template to be joined to others.

    Args:
        template: A template, which may be a bare column name.

    Returns:
        The template, with a bare name put in braces.
    """
    return template if "{" in template else f"{{{template}}}"


@cache
def parse(template: str) -> tuple[str | Placeholder, ...]:
    """Cut a template into its parts.

    Args:
        template: With no braces, it is a column's name, unless it is an ISO date.

    Returns:
        Its fixed texts and its columns, in order.

    Raises:
        ValueError: If it has a stray brace.
    """
    if "{" not in template:
        return (template if _DATE.fullmatch(template) else Placeholder(template),)
    parts: list[str | Placeholder] = []
    position = 0
    for match in _PLACEHOLDER.finditer(template):
        question_mark, name, default = match.groups()
        parts.append(template[position : match.start()])
        if name.strip():
            parts.append(Placeholder(name, default, optional=bool(question_mark)))
        else:
            # `{|text}` is fixed text. Empty braces are refused below, as stray ones.
            parts.append(default or "{")
        position = match.end()
    parts.append(template[position:])
    if any(isinstance(part, str) and {"{", "}"} & set(part) for part in parts):
        raise ValueError(f"'{template}' has a stray brace. Write columns as in LAB//{{itemid}}.")
    return tuple(filter(None, parts))


def placeholders(templates: tuple[str, ...]) -> list[Placeholder]:
    """List the columns that some templates name.

    Args:
        templates: Their texts.

    Returns:
        The columns, in the order in which they are written, with any repeats.
    """
    return [part for text in templates for part in parse(text) if isinstance(part, Placeholder)]


def evaluate(
    templates: tuple[str, ...], types: Mapping[str, pl.DataType], markers: Markers
) -> pl.Expr | None:
    """Fill in templates from the columns of a batch.

    Args:
        templates: The alternatives, in order of preference.
        types: The type of each of the batch's columns, by key.
        markers: The texts that count as an empty cell.

    Returns:
        For each row, the first template that is not empty. A single column keeps its type, and
        typed numbers stay numbers among texts. It is None if no template has all its columns.
    """
    attempts = [_filled_in(parse(template), types, markers) for template in templates]
    usable = [attempt for attempt in attempts if attempt is not None]
    if not usable:
        return None
    dtypes = {dtype for _, dtype in usable}
    if len(dtypes) > 1:
        return pl.coalesce(in_common_type(cell, dtype, dtypes) for cell, dtype in usable)
    cells = [cell for cell, _ in usable]
    return pl.coalesce(cells) if len(cells) > 1 else cells[0]


def _filled_in(
    parts: tuple[str | Placeholder, ...], types: Mapping[str, pl.DataType], markers: Markers
) -> tuple[pl.Expr, pl.DataType] | None:
    """One template's cells and their type, or None if a column that it needs is absent."""
    texts = []
    numbers = []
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
                numbers.append(typed_number(cell, dtype))
            if part.default and re.fullmatch(r"-?\d+\.\d+", part.default):
                numbers.append(pl.when(cell.is_null()).then(float(part.default)))
        elif part.default is None:
            return None
        else:
            texts.append(pl.lit(part.default))
    text = pl.concat_str(texts) if len(texts) > 1 else texts[0]
    if not numbers:
        return text, pl.String()
    # A template such as `-{age}` over a typed number gives a typed number, so that a table with
    # decimal commas does not take its point for a mark of thousands.
    number = pl.when(pl.coalesce(numbers).is_not_null()).then(text.cast(pl.Float64, strict=False))
    return mixed(text, number), MIXED


def is_arithmetic(template: str) -> bool:
    """Tell whether a template looks like a formula, which would only be joined as text.

    Args:
        template: Its text.

    Returns:
        True for such as `{HR}/{SBP}` and `{lb} / 2.2`.
    """
    shape = _PLACEHOLDER.sub("\0", template)
    formula = r"[-(\s]*[\0\d.]+([\s()]*[-+*/^][\s()]*[\0\d.]+)+[\s)]*"
    return "\0" in shape and bool(re.fullmatch(formula, shape))


def _as_template_text(given: Any) -> Any:
    """YAML reads an unquoted `{file}` as a mapping, and Python may give `time: 0` as a number."""
    if type(given) in (int, float):
        return str(given)
    if isinstance(given, dict) and list(given.values()) == [None]:
        return f"{{{next(iter(given))}}}"
    return given


def _checked(template: str) -> str:
    parse(template)
    return template


Template = Annotated[
    str, Field(min_length=1), BeforeValidator(_as_template_text), AfterValidator(_checked)
]
Templates = Annotated[OneOrMore[Template], Field(min_length=1), BeforeValidator(_as_template_text)]
