"""Fitted features: the one path from events to values.

Batch jobs, `compute`, `score` and `FeatureTransformer` all go through `FittedFeatures`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.core.cells import Cells
from ehrscale.core.errors import SpecError
from ehrscale.core.events import SortedEvents
from ehrscale.core.spec import is_built_in
from ehrscale.features.base import Family, State
from ehrscale.features.expansion import expanded
from ehrscale.features.history import History
from ehrscale.features.matrix import side_by_side, stacked
from ehrscale.features.plugin_validation import validated_cells
from ehrscale.features.projection import ColumnPicker


@dataclass(frozen=True)
class FittedBlock:
    """A family, with the tables that it has learned or looked up."""

    family: Family
    state: State

    def cells(self, history: History) -> Iterator[Cells]:
        """Compute the block's cells, under all the codes that the history has.

        Args:
            history: Rows and events.

        Yields:
            Batches of whole rows, in order.
        """
        for first, seen in expanded(self.family, history, self.state.get("ancestry")):
            if is_built_in(type(self.family)):
                batches = self.family.extract(seen, self.state)
            else:
                batches = validated_cells(self.family, seen, self.state)
            for cells in batches:
                yield replace(cells, row=cells.row + np.int32(first)) if first else cells


@dataclass(frozen=True)
class FittedFeatures:
    """Blocks that are ready to be applied to any events.

    A batch job stores what `cells` gives, and picks the columns on reading. `transform` picks
    them at once.

    Attributes:
        blocks: The blocks, by name.
        columns: A table of their columns, block by block. None while a batch job has yet to
            choose them, which it does from the cells.
    """

    blocks: Mapping[str, FittedBlock]
    columns: pl.DataFrame | None = None

    @property
    def event_columns(self) -> list[str]:
        """The columns of the events that the blocks read."""
        return event_columns(block.family for block in self.blocks.values())

    def cells(self, events: SortedEvents, rows: pl.DataFrame) -> dict[str, Iterator[Cells]]:
        """Compute every block's cells.

        Args:
            events: Whole subjects' events.
            rows: `subject_id`, `prediction_time` and perhaps `stay_start`. Each subject's rows
                stand together, in order of time.

        Returns:
            By block, batches that are computed as they are asked for.
        """
        for name, block in self.blocks.items():
            require_stays(name, block.family, has_stays="stay_start" in rows)
        history = History.of(events, rows)
        return {name: block.cells(history) for name, block in self.blocks.items()}

    def transform(self, events: SortedEvents, rows: pl.DataFrame) -> csr_matrix:
        """Compute the values of `columns`.

        Args:
            events: As for `cells`.
            rows: As for `cells`. There must be at least one.

        Returns:
            Rows by columns. Empty cells are absent, and measured zeros are there.
        """
        cells = self.cells(events, rows)
        every_row = np.arange(len(rows))
        blocks = [
            stacked(list(picker.pick(cells[name], every_row)))
            for name, picker in self._pickers.items()
        ]
        return side_by_side(blocks, len(rows))

    @cached_property
    def _pickers(self) -> dict[str, ColumnPicker]:
        assert self.columns is not None
        pickers = {}
        for columns in self.columns.partition_by("block", maintain_order=True):
            name = columns["block"][0]
            measures = [measure.name for measure in self.blocks[name].family.measures]
            pickers[name] = ColumnPicker(columns, measures)
        return pickers


def event_columns(families: Iterable[Family]) -> list[str]:
    """Name the columns of the events that some families read.

    Args:
        families: Those that share one reading.

    Returns:
        The names, in order.
    """
    names = {"time", "code", "known_time"}
    for family in families:
        if family.needs_values or family.levels:
            names.add("numeric_value")
        if family.needs_text or family.levels:
            names.add("text_value")
    return sorted(names)


def require_stays(name: str, family: Family, *, has_stays: bool) -> None:
    """Refuse the window `stay` for rows that do not say when their stay began.

    Args:
        name: The block's name, for the message.
        family: Its family.
        has_stays: Whether the rows have a `stay_start`.
    """
    if family.needs_stays and not has_stays:
        raise SpecError(
            f"features.{name}: the window `stay` needs the start of each row's stay. Give "
            "`stay_start`: as a column of the labels or of X, as an option of the cohort, or to "
            "`compute` and `score`."
        )
