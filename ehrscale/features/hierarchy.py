"""Counting an event also under its ancestors, its groups, and the level of its text."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import polars as pl
from pydantic import BeforeValidator

from ehrscale.core.arrays import borrowed, filled
from ehrscale.core.errors import unknown
from ehrscale.core.globs import matches, naming
from ehrscale.core.vocabularies import System, structural_ancestors
from ehrscale.features.history import History
from ehrscale.kernels.expansion import Expansion, expand_events
from ehrscale.kernels.jit import Array
from ehrscale.kernels.windows import EventArrays, RowArrays
from ehrscale.sources.mapping.dictionaries import Dictionary

if TYPE_CHECKING:
    from ehrscale.features.base import Family

ANCESTRY = {"code": pl.String, "parent": pl.String, "description": pl.String}
_NAMES = ("icd", "icd9", "icd10", "atc", "source")
_EVENTS_AT_ONCE = 1 << 21
_LONGEST_LEVEL = 80  # Longer text is a note.


def _as_hierarchy(given: Any) -> Any:
    if not isinstance(given, str):
        return Dictionary.model_validate(given)
    if (name := given.lower().replace("-", "")) not in _NAMES:
        raise ValueError(f"{unknown('hierarchy', given, _NAMES)} For a table, give {{path: ...}}.")
    return name


Hierarchy = Annotated[System | Literal["source"] | Dictionary, BeforeValidator(_as_hierarchy)]


def are_concepts(codes: pl.Series) -> pl.Series:
    """Which codes have the form that OMOP's concepts are given."""
    return codes.str.contains(
        r"^(CONDITION|PROCEDURE|DRUG|DEVICE|MEASUREMENT|OBSERVATION)//\d+(//|$)"
    )


def show_concept_ids(codes: pl.Series) -> bool:
    """No code of ICD-9 has more than five digits."""
    return bool(codes.str.contains(r"^CONDITION//\d{6,}$").any())


def structural_pairs(family: "Family", codes: pl.Series) -> pl.DataFrame:
    any_prefix = family.codes != ("*",) or bool(family.descendants and family.groups)
    pairs = [
        (code, parent)
        for system in family.hierarchy
        if isinstance(system, str) and system != "source"
        for code in (codes.filter(~are_concepts(codes)) if family.concept_ids else codes)
        for parent in structural_ancestors(code, system, any_prefix)
    ]
    return pl.DataFrame(pairs, {"code": pl.String, "parent": pl.String}, orient="row")


def counted_pairs(
    family: "Family", codes: pl.Series, ancestors_of: Callable[[pl.Series], pl.DataFrame]
) -> pl.DataFrame:
    """Each `code` with each `parent`, an ancestor or a group, under which the block counts it.

    `ancestors_of` gives every such pair that the hierarchy has for some codes.
    """
    # A run settles this as true or false. It is None in a version that was fitted without it.
    if not family.descendants:
        return ancestors_of(codes.filter(family.chosen(codes)))
    pairs = ancestors_of(codes.filter(~matches(codes, family.exclude)))
    of_chosen = pairs.filter(family.chosen(pairs["code"]))
    # Below a chosen ancestor, a code counts under that and under all that lies above it.
    others = pairs.filter(~family.chosen(pairs["code"]))
    named = others.filter(family.chosen(others["parent"]) & naming(others["parent"], family.codes))
    above = ancestors_of(named["parent"].unique()).rename({"code": "parent", "parent": "above"})
    inherited = named.join(above, on="parent").select("code", parent="above")
    in_groups = [
        pairs.filter(naming(pairs["parent"], globs)).with_columns(parent=pl.lit(name))
        for name, globs in family.groups.items()
    ]
    inherited = inherited.join(pairs, on=["code", "parent"], how="semi")
    return pl.concat([of_chosen, named, inherited, *in_groups]).unique()


def expanded(
    family: "Family", history: History, ancestry: pl.DataFrame | None
) -> Iterator[tuple[int, History]]:
    """The history as a block sees it, in runs of rows, each with the number of its first.

    An OMOP drug has hundreds of ancestors, so a whole partition at once would not fit.
    """
    chosen = family.chosen(history.codes)
    texts = _texts(history, chosen) if family.levels else None
    if not (family.hierarchy or family.groups or texts):
        yield 0, replace(history, chosen=chosen)
        return
    events, rows = history.events, history.rows
    targets = _targets(family, history.codes, chosen, ancestry)
    codes = pl.concat([targets["name"], *(texts[1:] if texts else ())]).unique().sort()
    level = np.full(len(events.code), -1, np.int32)
    if texts:
        level[texts[0]] = _numbers(texts[1], codes)
    counts = np.bincount(targets["number"], minlength=len(history.codes))
    plan = Expansion(
        np.append(0, counts.cumsum()),
        _numbers(targets["name"], codes).copy(),
        targets["has_value"].to_numpy(writable=True),
        level,
    )
    ends = np.append(0, (counts[events.code] + (level >= 0)).cumsum())
    row = 0
    while row < len(rows.time):
        source, code, value, start, stop = expand_events(
            events, rows, plan, ends, row, _EVENTS_AT_ONCE
        )
        some = slice(row, row + len(start))
        known = events.known_time[source] if len(events.known_time) else events.known_time
        text = history.text.take(borrowed(source)) if family.needs_text and history.text else None
        seen = EventArrays(events.time[source], known, code, value)
        own = RowArrays(rows.time[some], rows.stay_start[some], start, stop)
        yield row, History(seen, own, codes, text, codes.is_not_null())
        row = some.stop


def _targets(
    family: "Family", codes: pl.Series, chosen: pl.Series, ancestry: pl.DataFrame | None
) -> pl.DataFrame:
    """What each code counts as. An ancestor gets no values: its children measure other things."""
    numbered = pl.DataFrame({"code": codes.cast(pl.String)}).with_row_index("number")
    own = numbered.filter(chosen)
    targets = [own.select("number", name="code", has_value=True)]
    allowed = numbered.filter(~matches(numbered["code"], family.exclude))
    for name, globs in family.groups.items():
        members = allowed.filter(matches(allowed["code"], globs))
        targets.append(members.select("number", name=pl.lit(name), has_value=True))
    pairs = [] if ancestry is None else [ancestry]
    if family.hierarchy:
        pairs.append(counted_pairs(family, numbered["code"], partial(structural_pairs, family)))
    for each in pairs:
        above = allowed.join(each, on="code").select("number", name="parent", has_value=False)
        targets.append(above.filter(~matches(above["name"], family.exclude)))
    return pl.concat(targets).unique(["number", "name"], keep="first").sort("number", "name")


def _texts(history: History, chosen: pl.Series) -> tuple[Array, pl.Series] | None:
    """The events whose value is a short text, and the codes of their levels."""
    if history.text is None or history.text.null_count == len(history.text):
        return None
    events, text = history.events, pl.Series(history.text)
    is_short = text.str.len_chars().is_between(1, _LONGEST_LEVEL).fill_null(False).to_numpy()
    position = np.flatnonzero(is_short & np.isnan(events.value) & chosen.to_numpy()[events.code])
    level = text.gather(position).str.replace_all("//", "/", literal=True)
    names = history.codes.gather(events.code[position]) + "//" + level
    return (position, names) if len(position) else None


def _numbers(names: pl.Series, codes: pl.Series) -> Array:
    return filled(names.cast(pl.Enum(codes)).to_physical().cast(pl.Int32), 0)
