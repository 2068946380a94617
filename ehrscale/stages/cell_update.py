"""Computing the cells that a block lacks, and counting what its training rows see.

A block may build on its cells in another version, its base. A row then keeps those cells unless it
is new, or an event that it can see has changed. With no base, every row is computed.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import polars as pl

from ehrscale.core.events import SortedEvents
from ehrscale.core.schema import ROW_KEYS
from ehrscale.core.spec import is_built_in
from ehrscale.core.subjects import Subjects, power_of_two, subject_hashes
from ehrscale.features.base import Family
from ehrscale.features.fitted import reads_text
from ehrscale.features.usage import Usage, UsageCounter
from ehrscale.stages.blocks import Block
from ehrscale.store.backend import Backend
from ehrscale.store.cells import cell_index, locate, write_cells
from ehrscale.store.changes import changed_share, changed_subjects
from ehrscale.store.events import StoredEvents, partitions_for
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import PipelineContents
from ehrscale.store.records import CellFile, CohortRecord, EventsRecord, Record, RowFile
from ehrscale.store.rows import StoredRows, in_stored_order


class _StoredCells(Record):
    files: list[CellFile]


@dataclass(frozen=True)
class _UpdatePlan:
    """Keys of rows, each with its `weight`: those that need cells, and old ones to count again."""

    to_compute: pl.DataFrame
    to_recount: pl.DataFrame


@dataclass(frozen=True)
class NewCells:
    """What one task has added to a block.

    Attributes:
        files: The cells that it has stored.
        outdated_layer: The oldest of the base's layers that holds a subject who is now gone from
            the events and the cohort, or None.
    """

    files: list[CellFile]
    outdated_layer: int | None


@dataclass(frozen=True)
class CellUpdate:
    """All that a worker needs to bring any subjects' cells up to date.

    Attributes:
        backend: The store.
        blocks: Fitted, by name.
        reuse_keys: By block, a reuse key of its code, settings and state.
        events: The stored events.
        cohort: The stored rows.
        base: The version that all these blocks build on, with its blocks under their names here.
    """

    backend: Backend
    blocks: Mapping[str, Block]
    reuse_keys: Mapping[str, str]
    events: EventsRecord
    cohort: CohortRecord
    base: PipelineContents | None

    def tasks(self) -> list[Subjects]:
        """Share the subjects out, so that each task reads about a partition's worth of events.

        Returns:
            Those of each task.
        """
        partitions = len(self.cohort.parts)
        deltas = self._differing_deltas()
        if self.base is None or deltas is None:
            return Subjects.shared_out(partitions)
        share = changed_share(self.base.events, self.events, sum(file.rows.rows for file in deltas))
        count = max(partitions_for(share * self.events.rows), power_of_two(share * partitions))
        return Subjects.shared_out(min(count, partitions))

    def run(self, subjects: Subjects) -> tuple[dict[str, NewCells], dict[str, Usage]]:
        """Be the task for some subjects. Their events are read at most once, for all blocks.

        Args:
            subjects: One of `tasks`.

        Returns:
            By block: the new cells, and by how much the usage differs from that of the base.
        """
        if self.base:
            return self._update(self.base, subjects)
        rows = StoredRows.of(self.cohort, subjects).read(self.backend.parts)
        events = StoredEvents.of(self.backend.parts, self.events).of_subjects(subjects)
        read_events = self._reader_of(events)
        new_cells, usages = {}, {}
        for name, block in self.blocks.items():
            counter = UsageCounter(block.family)
            files = self._store(
                name, self._keys_of(name, rows), events.content, read_events, counter
            )
            new_cells[name], usages[name] = NewCells(files, outdated_layer=None), counter.usage()
        return new_cells, usages

    def _update(
        self, base: PipelineContents, subjects: Subjects
    ) -> tuple[dict[str, NewCells], dict[str, Usage]]:
        assert base.cohort
        parts = self.backend.parts
        changes = changed_subjects(parts, base.events, self.events, subjects)
        subjects = self._those_that_may_differ(subjects, changes)
        new, old = (StoredRows.of(cohort, subjects) for cohort in (self.cohort, base.cohort))
        before_deltas = new.read_base(parts)
        rows = new.with_deltas(parts, before_deltas)
        old_rows = (
            old.with_deltas(parts, before_deltas) if old.base == new.base else old.read(parts)
        )
        plans = {
            name: _plan(self._keys_of(name, rows), self._keys_of(name, old_rows), changes)
            for name in self.blocks
        }
        events = StoredEvents.of(parts, self.events).of_subjects(subjects)
        ids = pl.concat(plan.to_compute["subject_id"] for plan in plans.values())
        read_events = self._reader_of(events.of_subjects(subjects.only(subject_hashes(ids))))
        new_cells, usages = {}, {}
        for name, plan in plans.items():
            counter = UsageCounter(self.blocks[name].family)
            files = self._store(name, plan.to_compute, events.content, read_events, counter)
            layers = base.features[name].layers
            self._count(layers, plan.to_recount, counter)
            outdated_layer = self._oldest_layer_with_departed_subjects(layers, events, rows)
            new_cells[name], usages[name] = NewCells(files, outdated_layer), counter.usage()
        return new_cells, usages

    def _reader_of(self, events: StoredEvents) -> Callable[[], SortedEvents]:
        """A function that reads the events on its first call, since no block may need them."""
        needs_text = reads_text(block.family for block in self.blocks.values())
        return cache(partial(events.read, text=needs_text))

    def _keys_of(self, name: str, rows: pl.DataFrame) -> pl.DataFrame:
        block = self.blocks[name]
        columns = key_columns(block.family, self.cohort)
        return weighted_keys(rows, columns, counts_all=block.is_fitted_elsewhere)

    def _differing_deltas(self) -> list[RowFile] | None:
        """The files that hold all rows in which the base's cohort differs. None if any row may."""
        old = self.base.cohort if self.base else None
        if old is None or old.parts != self.cohort.parts:
            return None
        own, others = (
            [file for delta in each.deltas for file in delta] for each in (self.cohort, old)
        )
        return [file for file in (*own, *others) if (file in own) != (file in others)]

    def _those_that_may_differ(self, subjects: Subjects, changes: pl.DataFrame) -> Subjects:
        deltas = self._differing_deltas()
        if deltas is None:
            return subjects
        hashes = [changes["hash"].to_numpy()]
        for file in deltas:
            if file.overlaps(subjects.buckets):
                ids = self.backend.parts.read_frame(file.rows, ["subject_id"]).to_series()
                hashes.append(subject_hashes(ids))
        return subjects.only(np.concatenate(hashes))

    def _store(
        self,
        name: str,
        rows: pl.DataFrame,
        events_content: str,
        read_events: Callable[[], SortedEvents],
        counter: UsageCounter,
    ) -> list[CellFile]:
        """Compute, count and store some rows' cells. Any that the store holds are only counted."""
        if rows.is_empty():
            return []
        parts, receipts = self.backend.parts, self.backend.receipts
        # Cells depend on who is predicted when. Labels and splits can change at no cost.
        keys = rows.drop("weight")
        key = reuse_key(CellUpdate, self.reuse_keys[name], events_content, keys)
        if written := receipts.find(key, _StoredCells):
            self._count([written.files], rows, counter)
            return written.files
        block = self.blocks[name]
        cells = counter.counting(
            block.load(parts).cells(read_events(), keys), rows["weight"].to_numpy()
        )
        files = write_cells(parts, keys, [measure.name for measure in block.family.measures], cells)
        return receipts.record(key, _StoredCells(files=files)).files

    def _count(
        self, layers: list[list[CellFile]], rows: pl.DataFrame, counter: UsageCounter
    ) -> None:
        rows = rows.filter(pl.col("weight") != 0)
        if rows.is_empty():
            return
        weights = rows["weight"].to_numpy()
        for run, located in locate(self.backend.parts, layers, rows).in_batches():
            for positions, cells, offsets in located.read(self.backend.parts):
                of_batch = np.zeros(len(cells), np.int32)
                of_batch[offsets] = weights[run][positions]
                counter.add(cells, of_batch)

    def _oldest_layer_with_departed_subjects(
        self, layers: list[list[CellFile]], events: StoredEvents, rows: pl.DataFrame
    ) -> int | None:
        """A version must keep nothing of a subject that has left it, or none could be erased."""
        subjects = events.subjects
        with_rows = subject_hashes(rows["subject_id"])
        if subjects.hashes is not None:  # Mostly all are still there, and no index need be read.
            subjects = subjects.only(np.setdiff1d(subjects.hashes, with_rows))
        present = np.append(with_rows, subject_hashes(events.of_subjects(subjects).ids()))
        if subjects.hashes is not None and np.isin(subjects.hashes, present).all():
            return None
        for number, layer in enumerate(layers):
            for file in layer:
                if file.overlaps(subjects.buckets):
                    hashes = cell_index(self.backend.parts, file).hashes
                    if not np.isin(hashes[subjects.among(hashes)], present).all():
                        return number
        return None


def _plan(new: pl.DataFrame, old: pl.DataFrame, changes: pl.DataFrame) -> _UpdatePlan:
    """Compare the weighted keys of some subjects' rows, now and in the base."""
    columns = new.drop("weight").columns
    hashed = old.with_columns(hash=subject_hashes(old["subject_id"]))
    is_outdated = pl.col("prediction_time").to_physical() >= pl.col("since")
    still_valid = hashed.join(changes, "hash", "left").filter(~is_outdated.fill_null(False))
    kept = new.join(still_valid, columns, "semi", nulls_equal=True)
    to_compute = new.join(kept, columns, "anti", nulls_equal=True, maintain_order="left")
    # An old row counts as it now does if it is kept, and not at all otherwise.
    differences = pl.concat([kept, old.with_columns(-pl.col("weight"))]).group_by(columns).sum()
    return _UpdatePlan(to_compute, in_stored_order(differences.filter(pl.col("weight") != 0)))


def key_columns(family: Family, cohort: CohortRecord) -> list[str]:
    """Name the columns of a cohort on which a block's cells depend.

    Args:
        family: The block's family. A plugin may read a stay's start without saying so.
        cohort: The rows.

    Returns:
        What identifies a row's cells.
    """
    may_read_stays = family.needs_stays or not is_built_in(type(family))
    return [*ROW_KEYS, "stay_start"] if may_read_stays and cohort.has_stays else ROW_KEYS


def weighted_keys(rows: pl.DataFrame, keys: list[str], *, counts_all: bool) -> pl.DataFrame:
    """List the distinct keys of some rows.

    Args:
        rows: Of a cohort, in stored order.
        keys: As `key_columns` gives them.
        counts_all: Whether every row counts towards the usage, and not only those in training.

    Returns:
        The keys in the same order, each with its number of rows that count as its `weight`.
    """
    weight = (rows["split"].eq_missing("train") | counts_all).cast(pl.Int32)
    weighted = rows.select(keys).with_columns(weight=weight)
    repeats_time = pl.all_horizontal(pl.col(name) == pl.col(name).shift() for name in ROW_KEYS)
    if not rows.select(repeats_time.any()).item():
        return weighted
    distinct = weighted.group_by(keys, maintain_order=True).sum()
    return in_stored_order(distinct.sort(keys[-1]))
