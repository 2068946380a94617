"""Holding a family of the user's own to its contract, since a breach would give wrong values."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ehrscale.core.arrays import borrowed
from ehrscale.core.cells import Cells
from ehrscale.core.errors import EhrscaleError, SpecError
from ehrscale.features.history import History
from ehrscale.kernels.windows import EventArrays, RowArrays

if TYPE_CHECKING:
    from ehrscale.features.base import Family, State

_ROWS_TRIED = 16


@contextmanager
def explained(family: "Family") -> Iterator[None]:
    """Name the line of a fault in the family's own code."""
    try:
        yield
    except Exception as error:
        own = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") == type(family).__module__
        ]
        if family.is_built_in or isinstance(error, EhrscaleError) or not own:
            raise
        # The messages of other errors may quote patient data.
        cause = f": {error}" * isinstance(error, NameError | AttributeError | TypeError)
        raise SpecError(
            f"{own[-1][0]}, line {own[-1][1]}: {type(error).__name__}{cause}. "
            "`ehrscale.run` in Python shows the traceback."
        ) from error


def guarded_cells(family: "Family", history: History, state: "State") -> Iterator[Cells]:
    whole, past = (_by_name(family, own, state) for own in _with_and_without_the_future(history))
    if whole != past:
        raise _breach(
            family,
            "gives values that change with events after the prediction time, or recorded after "
            "it. Read the events through `self.series(history)`, and draw nothing at random",
        )
    return _checked(family, history, state)


def _with_and_without_the_future(history: History) -> Iterator[History]:
    """A few rows, each with its own copy of its subject's events."""
    events, rows = history.events, history.rows
    some = np.unique(np.linspace(0, len(rows.time) - 1, _ROWS_TRIED).astype(np.int64))
    positions = np.concatenate([np.arange(rows.start[row], rows.stop[row]) for row in some])
    owner = np.repeat(np.arange(len(some)), (rows.stop - rows.start)[some])
    now = rows.time[some][owner]
    is_known = events.time[positions] <= now
    if len(events.known_time):
        is_known &= events.known_time[positions] <= now
    for kept in (np.ones_like(is_known), is_known):
        edges = np.searchsorted(owner[kept], np.arange(len(some) + 1))
        time, stay_start = (own[some] if len(own) else own for own in rows[:2])
        yield replace(
            history,
            events=EventArrays(*(own[positions[kept]] if len(own) else own for own in events)),
            rows=RowArrays(time, stay_start, edges[:-1], edges[1:]),
            text=history.text and history.text.take(borrowed(positions[kept])),
        )


def _by_name(family: "Family", history: History, state: "State") -> dict[object, str]:
    return {
        (row, cells.codes[code], cells.windows[window]): str(values)
        for cells in _checked(family, history, state)
        for row, code, window, values in zip(
            cells.row, cells.code, cells.window, cells.values.T.tolist(), strict=True
        )
        if not np.isnan(values).all()
    }


def _checked(family: "Family", history: History, state: "State") -> Iterator[Cells]:
    """Entries may come in any order within a batch, and leave in the order of their rows."""
    last_row = -1
    with explained(family):
        batches = family.extract(history, state)
        for cells in [batches] if isinstance(batches, Cells | None) else batches:
            if not isinstance(cells, Cells):
                raise _breach(family, "must yield `Cells.of(...)` from `extract`")
            if fault := _fault(family, history, cells, last_row):
                raise _breach(family, fault)
            order, last_row = np.argsort(cells.row, kind="stable"), cells.row.max(initial=last_row)
            row, code, window = (own[order] for own in (cells.row, cells.code, cells.window))
            values = cells.values.take(order, axis=1)
            yield Cells(row, code, window, values, cells.codes, cells.windows)


def _fault(family: "Family", history: History, cells: Cells, last_row: int) -> str | None:
    shape = len(family.measures), len(cells.row)
    if cells.values.shape != shape or not shape[1] == len(cells.code) == len(cells.window):
        return (
            f"gives values of shape {cells.values.shape} for {shape[0]} measures, {shape[1]} rows "
            f"and {len(cells.code)} codes. Give measures by entries, and one code for each row"
        )
    sizes = {"row": len(history.rows.time), "code": len(cells.codes), "window": len(cells.windows)}
    entries = pl.DataFrame({name: getattr(cells, name) for name in sizes})
    for name, size in sizes.items():
        if not entries[name].is_between(0, size - 1).all():
            return f"gives a {name} outside 0 to {size - 1}. Check the arguments of `Cells.of`"
    unwanted = history.codes.filter(~history.chosen).implode()
    faults = {
        "gives a code that the block does not choose. Use `history.chosen`": (
            pl.Series(cells.codes).is_in(unwanted).gather(cells.code).any()
        ),
        "goes back to an earlier row. Yield all of a row's entries in one batch": (
            (cells.row <= last_row).any()
        ),
        "gives one row, code and window twice. Combine the entries": entries.is_duplicated().any(),
        "gives an infinite value. Give NaN for an empty cell": np.isinf(cells.values).any(),
    }
    return next((fault for fault, is_there in faults.items() if is_there), None)


def _breach(family: "Family", fault: str) -> SpecError:
    return SpecError(f"The family '{family.kind}' {fault}.")
