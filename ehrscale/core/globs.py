"""Globs over codes and feature names.

Only `*` and `?` are special, because real codes hold brackets and slashes. MEDS lets a birth or a
death say more after `//`, so those two codes also stand for their longer forms.
"""

import operator
from collections.abc import Sequence
from functools import reduce

import polars as pl

from ehrscale.core.errors import SpecError, did_you_mean
from ehrscale.core.schema import BIRTH_CODE, DEATH_CODE

_LIFE_EVENTS = (BIRTH_CODE, DEATH_CODE)
_RANGE_OF_CODES = r"\b[A-Z]?\d[\dA-Z.]+-[A-Z]?\d[\dA-Z.]+$"  # Such as the ICD chapter E00-E90.


def matches(texts: pl.Series, globs: Sequence[str]) -> pl.Series:
    """Test texts against globs.

    Args:
        texts: Codes or names.
        globs: Each must fit a whole text.

    Returns:
        For each text, whether any glob fits it.
    """
    if "*" in globs:
        return texts.is_not_null()
    with_wildcards = [glob for glob in globs if _has_wildcard(glob)]
    tests = []
    if with_wildcards:
        tests.append(texts.str.contains(_regex_of_any(with_wildcards)))
    # A long list of plain codes is far quicker to look up than to match as a pattern.
    if len(with_wildcards) < len(globs) or not globs:
        tests.append(texts.is_in(pl.Series(globs, dtype=pl.String).implode()))
    return reduce(operator.or_, tests)


def matches_ancestors(ancestors: pl.Series, globs: Sequence[str]) -> pl.Series:
    """Test the ancestors in a hierarchy against globs.

    `E0*` fits the name of the chapter `E00-E90`, but is not meant to select it. So a range of
    codes matches only a glob that has a hyphen in its last part.

    Args:
        ancestors: Their codes.
        globs: As for `matches`.

    Returns:
        For each ancestor, whether the globs select it.
    """
    is_range = ancestors.str.contains(_RANGE_OF_CODES)
    range_globs = [glob for glob in globs if "-" in glob.rpartition("/")[2]]
    return (matches(ancestors, globs) & ~is_range) | matches(ancestors, range_globs)


def matches_expression(texts: pl.Expr, globs: Sequence[str]) -> pl.Expr:
    """Test an expression against globs, as `matches` tests a series.

    Args:
        texts: An expression that gives text.
        globs: At least one.

    Returns:
        A boolean expression.
    """
    return texts.str.contains(_regex_of_any(globs))


def require_matches(texts: pl.Series, globs: Sequence[str], place: str, what: str) -> None:
    """Refuse a glob that matches nothing, which is nearly always a typing error.

    Args:
        texts: All that there is to choose from.
        globs: As for `matches`.
        place: The option that holds the globs, for the message.
        what: A plural noun for the texts, such as "codes".

    Raises:
        SpecError: For the first such glob, with a suggestion.
    """
    plain_globs = [glob for glob in globs if not _has_wildcard(glob)]
    exact_matches = set(texts.filter(matches(texts, plain_globs)))
    for glob in globs:
        if glob in exact_matches or (_has_wildcard(glob) and matches(texts, [glob]).any()):
            continue
        advice = _advice(glob, texts)
        raise SpecError(f"{place}: '{glob}' matches none of the {len(texts):,} {what}.{advice}")


def _advice(glob: str, texts: pl.Series) -> str:
    """The closest text or prefix, such as `LAB//*`, or else a few examples."""
    prefixes = (texts.str.extract(r"^([^/]*/+)") + "*").drop_nulls().unique().sort().head(1000)
    suggestion = did_you_mean(glob, [*prefixes, *texts.head(20_000)])
    if suggestion or texts.is_empty():
        return suggestion
    examples = texts if prefixes.is_empty() else prefixes
    return f" They look like: {', '.join(examples.head(8))}."


def _has_wildcard(glob: str) -> bool:
    return "*" in glob or "?" in glob or glob in _LIFE_EVENTS


def _regex_of_any(globs: Sequence[str]) -> str:
    return f"(?s)^(?:{'|'.join(map(_regex, globs))})$"


def _regex(glob: str) -> str:
    if glob in _LIFE_EVENTS:
        return f"{glob}(?://.*)?"
    return pl.escape_regex(glob).replace(r"\*", ".*").replace(r"\?", ".")
