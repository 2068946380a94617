"""Fitted features: the one path from events to values.

Batch jobs, `compute`, `score` and `FeatureTransformer` all go through `FittedFeatures`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.core.cells import Cells, PackedCells
from ehrscale.core.errors import SpecError
from ehrscale.core.events import SortedEvents
from ehrscale.core.revisions import as_they_stood
from ehrscale.core.spec import is_built_in
from ehrscale.features.base import Family, State
from ehrscale.features.expansion import expanded
from ehrscale.features.history import History
from ehrscale.features.plugin_validation import validated_cells
from ehrscale.store.matrix import side_by_side, stacked
from ehrscale.store.projection import ColumnPicker


@dataclass(frozen=True)
class FittedBlock:
    """A family, with the tables that it has learned or looked up."""

    family: Family
    state: State

    def cells(self, events: SortedEvents, rows: pl.DataFrame) -> Iterator[PackedCells]:
        """Compute the block's cells, under all the codes that the events have.

        Args:
            events: Whole subjects' events.
            rows: `subject_id`, `prediction_time` and perhaps `stay_start`. Each subject's rows
                stand together, in order of time.

        Yields:
            Batches that together have every row, in order. The next may overwrite each one.
        """
        for history in self.histories(events, rows):
            if not is_built_in(type(self.family)):
                yield from self._packed(validated_cells(self.family, history, self.state), history)
            elif packed := self.family.extract_packed(history):
                yield from packed
            else:
                yield from self._packed(self.family.extract(history, self.state), history)

    def histories(self, events: SortedEvents, rows: pl.DataFrame) -> Iterator[History]:
        """Show events as the block sees them: as they stood, and under all that they count as.

        Args:
            events: As for `cells`.
            rows: As for `cells`.

        Yields:
            The history of one run of the rows after another.
        """
        if not reads_text([self.family]):
            events = replace(events, text=None)
        for standing, run in as_they_stood(events, rows):
            yield from expanded(self.family, History.of(standing, run), self.state.get("ancestry"))

    def _packed(self, batches: Iterable[Cells], history: History) -> Iterator[PackedCells]:
        row_count = len(history.rows.time)
        none = np.empty(0, np.int32)
        no_values = np.empty((len(self.family.measures), 0))
        cells = Cells.of(none, none, no_values, history.codes, self.family.window_names)
        done = 0
        for batch in batches:
            if len(batch.row):
                stop = int(batch.row[-1]) + 1
                yield PackedCells.of(batch, range(done, stop))
                cells = replace(cells, codes=batch.codes, windows=batch.windows)
                done = stop
        if done < row_count:  # The last rows have no cells.
            yield PackedCells.of(cells, range(done, row_count))


@dataclass(frozen=True)
class FittedFeatures:
    """Blocks that are ready to be applied to any events.

    A batch job stores each block's `cells`, and picks the columns on reading. `transform` picks
    them at once.

    Attributes:
        blocks: The blocks, by name.
        columns: A table of their columns, block by block.
    """

    blocks: Mapping[str, FittedBlock]
    columns: pl.DataFrame

    @property
    def reads_text(self) -> bool:
        """Whether any of the blocks reads the events' text values."""
        return reads_text(block.family for block in self.blocks.values())

    def transform(self, events: SortedEvents, rows: pl.DataFrame) -> csr_matrix:
        """Compute the values of `columns`.

        Args:
            events: As for `FittedBlock.cells`.
            rows: Likewise. There must be at least one.

        Returns:
            Rows by columns. Empty cells are absent, and measured zeros are there.
        """
        blocks = []
        for name, picker in self._pickers.items():
            block = self.blocks[name]
            require_stays(name, block.family, has_stays="stay_start" in rows)
            batches = block.cells(events, rows)
            blocks.append(stacked([picker.pick(cells, np.arange(len(cells))) for cells in batches]))
        return side_by_side(blocks, len(rows))

    @cached_property
    def _pickers(self) -> dict[str, ColumnPicker]:
        pickers = {}
        for columns in self.columns.partition_by("block", maintain_order=True):
            name = columns["block"][0]
            measures = [measure.name for measure in self.blocks[name].family.measures]
            pickers[name] = ColumnPicker(columns, measures)
        return pickers


def reads_text(families: Iterable[Family]) -> bool:
    """Say whether text values must be read for some families.

    Args:
        families: Those that share one reading of the events.

    Returns:
        Whether any of them uses texts.
    """
    return any(family.needs_text or family.levels for family in families)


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
