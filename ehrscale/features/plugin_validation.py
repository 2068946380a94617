"""Holding a family of the user's own to its contract, since a breach would give wrong values."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import polars as pl

from ehrscale.core.arrays import arrow_view
from ehrscale.core.cells import Cells
from ehrscale.core.errors import EhrscaleError, SpecError
from ehrscale.core.spec import is_built_in
from ehrscale.features.base import Family, State
from ehrscale.features.history import History, select

_ROWS_TRIED = 16


@contextmanager
def naming_faulty_lines(family: Family) -> Iterator[None]:
    """Turn an exception in a plugin's own code into a message that names its line.

    Args:
        family: The family whose code is about to run.
    """
    try:
        yield
    except Exception as error:
        lines = [
            f"{frame.f_code.co_filename}, line {line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__") == type(family).__module__
        ]
        if is_built_in(type(family)) or isinstance(error, EhrscaleError) or not lines:
            raise
        cause = type(error).__name__
        # The messages of other errors may quote patient data.
        if isinstance(error, NameError | AttributeError | TypeError):
            cause += f": {error}"
        raise SpecError(
            f"{lines[-1]}: {cause}. `ehrscale.run` in Python shows the traceback."
        ) from error


def validated_cells(family: Family, history: History, state: State) -> Iterator[Cells]:
    """Run a plugin's `extract`, and check what it yields.

    Args:
        family: The plugin's family.
        history: Rows and events.
        state: The tables that it has learned.

    Returns:
        Its batches, each sorted by row.

    Raises:
        SpecError: If it breaks the contract, or if a few rows' values depend on their future.
    """
    if not len(history.rows.time):
        return iter(())
    with_future, without_future = _with_and_without_the_future(history)
    if _by_name(family, with_future, state) != _by_name(family, without_future, state):
        raise _breach(
            family,
            "gives values that change with events after the prediction time, or recorded after "
            "it. Read the events through `self.series(history)`, and draw nothing at random",
        )
    return _checked(family, history, state)


def _with_and_without_the_future(history: History) -> Iterator[History]:
    """A few rows, each with its own copy of its subject's events."""
    events = history.events
    tried = np.unique(np.linspace(0, len(history.rows.time) - 1, _ROWS_TRIED).astype(np.int64))
    rows = select(history.rows, tried)
    positions = np.concatenate(list(map(np.arange, rows.start, rows.stop, strict=True)))
    row_of_event = np.repeat(np.arange(len(tried)), rows.stop - rows.start)
    now = rows.time[row_of_event]
    is_known = events.time[positions] <= now
    if len(events.known_time):
        is_known &= events.known_time[positions] <= now
    for kept in (np.ones_like(is_known), is_known):
        edges = np.searchsorted(row_of_event[kept], np.arange(len(tried) + 1))
        yield replace(
            history,
            events=select(events, positions[kept]),
            rows=rows._replace(start=edges[:-1], stop=edges[1:]),
            text=history.text and history.text.take(arrow_view(positions[kept])),
        )


def _by_name(family: Family, history: History, state: State) -> dict[object, str]:
    return {
        (row, cells.codes[code], cells.windows[window]): str(values)
        for cells in _checked(family, history, state)
        for row, code, window, values in zip(
            cells.row, cells.code, cells.window, cells.values.T.tolist(), strict=True
        )
        if not np.isnan(values).all()
    }


def _checked(family: Family, history: History, state: State) -> Iterator[Cells]:
    """Entries may come in any order within a batch, and leave in the order of their rows."""
    last_row = -1
    with naming_faulty_lines(family):
        batches = family.extract(history, state)
        for cells in [batches] if isinstance(batches, Cells | None) else batches:
            if not isinstance(cells, Cells):
                raise _breach(family, "must yield `Cells.of(...)` from `extract`")
            if fault := _fault(family, history, cells, last_row):
                raise _breach(family, fault)
            last_row = cells.row.max(initial=last_row)
            order = np.argsort(cells.row, kind="stable")
            yield replace(
                cells,
                row=cells.row[order],
                code=cells.code[order],
                window=cells.window[order],
                values=cells.values.take(order, axis=1),
            )


def _fault(family: Family, history: History, cells: Cells, last_row: int) -> str | None:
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


def _breach(family: Family, fault: str) -> SpecError:
    return SpecError(f"The family '{family.kind}' {fault}.")
