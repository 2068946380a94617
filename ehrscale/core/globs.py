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


def matches(texts: pl.Series, globs: Sequence[str]) -> pl.Series:
    """Whether each text matches any of the globs."""
    if "*" in globs:
        return texts.is_not_null()
    patterns = [_regex(glob) for glob in globs if _has_wildcard(glob)]
    found = [texts.str.contains(f"(?s)^(?:{'|'.join(patterns)})$")] if patterns else []
    if len(patterns) < len(globs) or not globs:
        found.append(texts.is_in(pl.Series(globs, dtype=pl.String).implode()))
    return reduce(operator.or_, found)


def naming(ancestors: pl.Series, globs: Sequence[str]) -> pl.Series:
    """Whether the globs mean each ancestor. `E0*` fits the name `E00-E90`, and means no chapter."""
    is_range = ancestors.str.contains(r"\b[A-Z]?\d[\dA-Z.]+-[A-Z]?\d[\dA-Z.]+$")
    of_ranges = [glob for glob in globs if "-" in glob.rpartition("/")[2]]
    return (matches(ancestors, globs) & ~is_range) | matches(ancestors, of_ranges)


def matching(texts: pl.Expr, globs: Sequence[str]) -> pl.Expr:
    return texts.str.contains(f"(?s)^(?:{'|'.join(map(_regex, globs))})$")


def require_matches(texts: pl.Series, globs: Sequence[str], place: str, what: str) -> None:
    """Refuse a glob that matches nothing, which is nearly always a slip."""
    present = set(texts.filter(matches(texts, [g for g in globs if not _has_wildcard(g)])))
    for glob in globs:
        if glob in present or (_has_wildcard(glob) and matches(texts, [glob]).any()):
            continue
        stems = (texts.str.extract(r"^([^/]*/+)") + "*").drop_nulls().unique().sort().head(1000)
        advice = did_you_mean(glob, [*stems, *texts.head(20_000)])
        if not advice and len(texts):
            advice = f" They look like: {', '.join((stems if len(stems) else texts).head(8))}."
        raise SpecError(f"{place}: '{glob}' matches none of the {len(texts):,} {what}.{advice}")


def _has_wildcard(glob: str) -> bool:
    return "*" in glob or "?" in glob or glob in _LIFE_EVENTS


def _regex(glob: str) -> str:
    if glob in _LIFE_EVENTS:
        return f"{glob}(?://.*)?"
    return pl.escape_regex(glob).replace(r"\*", ".*").replace(r"\?", ".")
