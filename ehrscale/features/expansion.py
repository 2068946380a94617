"""Counting an event also under its ancestors, its groups, and the level of its text."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from ehrscale.core.arrays import arrow_view, to_numpy_filled
from ehrscale.core.globs import matches
from ehrscale.features.base import Family
from ehrscale.features.hierarchy import counted_pairs, structural_pairs
from ehrscale.features.history import History
from ehrscale.features.selection import chosen_codes
from ehrscale.kernels.expansion import Expansion, expand_events
from ehrscale.kernels.jit import Array
from ehrscale.kernels.tallies import EventArrays
from ehrscale.kernels.windows import RowArrays

_EVENTS_AT_ONCE = 1 << 21
_LONGEST_LEVEL = 80  # Longer text is a note.
_NO_LEVELS = np.empty(0, np.int64), pl.Series(dtype=pl.String)


def expanded(family: Family, history: History, ancestry: pl.DataFrame | None) -> Iterator[History]:
    """Show a history as a block sees it, with each event repeated for all that it counts as.

    An OMOP drug has hundreds of ancestors, so a whole partition at once would not fit.

    Args:
        family: The block's options.
        history: Rows and events under their stored codes.
        ancestry: Each `code` with each `parent` that a table gives it, if the block has tables.

    Yields:
        The history of one run of the rows after another.
    """
    chosen = chosen_codes(family, history.codes)
    with_level, level_codes = _levels(history, chosen) if family.levels else _NO_LEVELS
    if not (family.hierarchy or family.groups or len(level_codes)):
        yield replace(history, chosen=chosen)
        return
    events, rows = history.events, history.rows
    counted_as = _counted_as(family, history.codes, chosen, ancestry)
    codes = pl.concat([counted_as["name"], level_codes]).unique().sort()
    level = np.full(len(events.code), -1, np.int32)
    level[with_level] = _positions(level_codes, codes)
    copies = np.bincount(counted_as["number"], minlength=len(history.codes))
    plan = Expansion(
        np.append(0, copies.cumsum()),
        _positions(counted_as["name"], codes).copy(),
        counted_as["has_value"].to_numpy(writable=True),
        level,
    )
    ends = np.append(0, (copies[events.code] + (level >= 0)).cumsum())
    first = 0
    while first < len(rows.time):
        original, code, value, start, stop = expand_events(
            events, rows, plan, ends, first, _EVENTS_AT_ONCE
        )
        run = slice(first, first + len(start))
        known_time = events.known_time[original] if len(events.known_time) else events.known_time
        text = None
        if family.needs_text and history.text:
            text = history.text.take(arrow_view(original))
        run_events = EventArrays(events.time[original], known_time, code, value)
        run_rows = RowArrays(rows.time[run], rows.stay_start[run], start, stop)
        yield History(run_events, run_rows, codes, text, codes.is_not_null())
        first = run.stop


def _counted_as(
    family: Family, codes: pl.Series, chosen: pl.Series, ancestry: pl.DataFrame | None
) -> pl.DataFrame:
    """The `name`s of each code's `number`. An ancestor gets no values: its children's differ."""
    numbered = pl.DataFrame({"code": codes.cast(pl.String)}).with_row_index("number")
    names = [numbered.filter(chosen).select("number", name="code", has_value=True)]
    allowed = numbered.filter(~matches(numbered["code"], family.exclude))
    for name, globs in family.groups.items():
        members = allowed.filter(matches(allowed["code"], globs))
        names.append(members.select("number", name=pl.lit(name), has_value=True))
    hierarchies = [] if ancestry is None else [ancestry]
    if family.hierarchy:
        by_structure = partial(structural_pairs, family)
        hierarchies.append(counted_pairs(family, numbered["code"], by_structure))
    for pairs in hierarchies:
        above = allowed.join(pairs, on="code").select("number", name="parent", has_value=False)
        names.append(above.filter(~matches(above["name"], family.exclude)))
    return pl.concat(names).unique(["number", "name"], keep="first").sort("number", "name")


def _levels(history: History, chosen: pl.Series) -> tuple[Array, pl.Series]:
    """The positions of the events whose value is a short text, and the codes of their levels."""
    if history.text is None or history.text.null_count == len(history.text):
        return _NO_LEVELS
    events, text = history.events, pl.Series(history.text)
    is_short = text.str.len_chars().is_between(1, _LONGEST_LEVEL).fill_null(False).to_numpy()
    position = np.flatnonzero(is_short & np.isnan(events.value) & chosen.to_numpy()[events.code])
    level = text.gather(position).str.replace_all("//", "/", literal=True)
    return position, history.codes.gather(events.code[position]) + "//" + level


def _positions(names: pl.Series, codes: pl.Series) -> Array:
    return to_numpy_filled(names.cast(pl.Enum(codes)).to_physical().cast(pl.Int32), 0)
