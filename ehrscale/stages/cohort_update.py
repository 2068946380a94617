"""Bringing a stored cohort up to date, by finding again only the rows of subjects that changed.

A subject's rows depend on nothing but its own events and its own rows of the tables. So their rows
are found twice, as the data was and as it is. The difference is the delta, and that of the counts
is added to the stored counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from ehrscale.core.schema import ROW_KEYS
from ehrscale.core.subjects import Subjects, subject_hashes
from ehrscale.stages.cohort_rows import RowCounts, RowFinder
from ehrscale.stages.context import Context
from ehrscale.store.backend import Backend
from ehrscale.store.changes import (
    are_comparable,
    changed_share,
    changed_subjects,
    lacking,
    most_changed_subjects,
)
from ehrscale.store.events import StoredEvents, partitions_for
from ehrscale.store.keys import reuse_key
from ehrscale.store.layers import first_layer_to_merge
from ehrscale.store.parts import Parts
from ehrscale.store.records import (
    CohortRecord,
    EventsRecord,
    Part,
    Reading,
    RowFile,
    SourceFile,
    Spill,
)
from ehrscale.store.rows import StoredRows, in_stored_order, row_partitions
from ehrscale.store.spills import with_origins

# Past this share of the subjects, finding all rows once is as quick as finding some twice.
_MOST_CHANGED_SHARE = 1 / 3
# A task spends as long on a row of a cohort as on so many events.
_EVENTS_PER_ROW = 20


@dataclass(frozen=True)
class CohortData:
    """What a cohort is found in.

    Attributes:
        events: The stored events.
        sources: The files of its tables, those of labels first.
        tables: For each of those, its rows.
        readings: How each table writes its dates and numbers.
    """

    events: EventsRecord
    sources: list[SourceFile]
    tables: list[list[Spill]]
    readings: dict[str, Reading]

    def share_changed_since(self, old: CohortData) -> float:
        """Estimate how many subjects differ, without reading any.

        Args:
            old: What an earlier cohort was found in.

        Returns:
            At most what share of the subjects, or 1 if the two cannot be compared.
        """
        if not are_comparable(old.events, self.events):
            return 1
        in_tables = most_changed_subjects(old.sources, self.sources)
        return changed_share(old.events, self.events, in_tables)


def update_cohort(
    context: Context,
    finder: RowFinder,
    data: CohortData,
    old_data: CohortData,
    old: CohortRecord,
    label_tables: set[str],
) -> CohortRecord | None:
    """Add a delta to a cohort that was found by the same rules, and merge its deltas if due.

    Args:
        context: The store and the cluster.
        finder: Finds rows in `data`.
        data: As it is now.
        old_data: As it was.
        old: The cohort that was found then.
        label_tables: The names of the tables of labels.

    Returns:
        `old` with today's rows and counts, or None if so much differs that this would not pay.
    """
    share = data.share_changed_since(old_data)
    if share > _MOST_CHANGED_SHARE:
        return None
    parts = context.backend.parts
    old_finder = replace(
        finder,
        timelines=replace(finder.timelines, events=StoredEvents.of(parts, old_data.events)),
        label_inputs=sum(source.table in label_tables for source in old_data.sources),
    )
    work = _EVENTS_PER_ROW * old.rows + (data.events.rows if finder.spec.reads_events else 0)
    tasks = Subjects.shared_out(min(partitions_for(share * work), len(old.parts)))
    task = partial(_find_delta, parts, finder, data, old_finder, old_data)
    files, added, taken_back = zip(
        *context.cluster.map("updating cohort", task, tasks), strict=True
    )
    counts = RowCounts.total([RowCounts.recorded_in(old), *added], taken_back)
    delta = [file for file in files if file]
    deltas = [*old.deltas, delta] if delta else old.deltas
    files_read = {"sources": data.sources, "tables": data.tables, "readings": data.readings}
    cohort = old.model_copy(update={**dict(counts), **files_read, "deltas": deltas})

    # A subject that is taken out of the files must not stay behind in an outdated row.
    has_lost_files = lacking(old_data.sources, data.sources) or lacking(
        old_data.events.sources, data.events.sources
    )
    sizes = [sum(part.rows for part in old.parts)]
    sizes += [sum(file.rows.rows for file in delta) for delta in deltas]
    first = 0 if has_lost_files else first_layer_to_merge(sizes)
    if first is None:
        return cohort
    return (
        without_deltas(context, cohort) if first == 0 else _merge_deltas(context, cohort, first - 1)
    )


def without_deltas(context: Context, cohort: CohortRecord) -> CohortRecord:
    """Write a cohort's deltas into its parts.

    Args:
        context: The store and the cluster.
        cohort: Any cohort.

    Returns:
        The same rows, with no deltas.
    """
    if not cohort.deltas:
        return cohort
    rewrite = partial(_rewrite, context.backend)
    parts = context.cluster.map("merging rows", rewrite, row_partitions(cohort))
    return cohort.model_copy(update={"parts": parts, "deltas": []})


def _find_delta(
    parts: Parts,
    finder: RowFinder,
    data: CohortData,
    old_finder: RowFinder,
    old_data: CohortData,
    subjects: Subjects,
) -> tuple[RowFile | None, RowCounts, RowCounts]:
    """The changes to some subjects' rows, and the counts of those that changed: now and before."""
    hashes = [changed_subjects(parts, old_data.events, data.events, subjects)["hash"].to_numpy()]
    for own, other in ((data, old_data), (old_data, data)):
        spills = with_origins(_tables_of(own, lacking(own.sources, other.sources)))
        hashes.append(subject_hashes(finder.read_tables(spills, subjects)["subject_id"]))
    changed = subjects.only(np.concatenate(hashes))

    # The files that both have are read once, and each then numbers the rows' origins in its way.
    sources = [*data.sources, *lacking(old_data.sources, data.sources)]
    spills = with_origins([*data.tables, *_tables_of(old_data, sources[len(data.sources) :])])
    tables = finder.read_tables(spills, changed)
    rows, counts = finder.find(changed, _numbered_for(data, tables, sources))
    old_rows, old_counts = old_finder.find(changed, _numbered_for(old_data, tables, sources))
    return _write_delta(parts, _difference(old_rows, rows), subjects), counts, old_counts


def _tables_of(data: CohortData, sources: Sequence[SourceFile]) -> list[list[Spill]]:
    by_id = {source.id: spills for source, spills in zip(data.sources, data.tables, strict=True)}
    return [by_id[source.id] for source in sources]


def _numbered_for(data: CohortData, rows: pl.DataFrame, read: Sequence[SourceFile]) -> pl.DataFrame:
    """Of rows whose origins are positions in `read`, those of `data`, with its own positions."""
    position = {source.id: number for number, source in enumerate(data.sources)}
    origins = pl.Series([position.get(source.id) for source in read], dtype=pl.Int32)
    return rows.with_columns(origin=origins.gather(rows["origin"])).drop_nulls("origin")


def _difference(old: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """The delta that turns some rows into others, as `RowFile` describes it."""
    both = pl.concat([new.with_columns(_sign=1), old.with_columns(_sign=-1)])
    surplus = both.group_by(new.columns).agg(pl.sum("_sign"))
    keys = surplus.filter(pl.col("_sign") != 0).select(ROW_KEYS).unique()
    changed = new.join(keys, ROW_KEYS, "semi", maintain_order="left")
    return pl.concat([changed, keys.join(new, ROW_KEYS, "anti")], how="diagonal")


def _write_delta(parts: Parts, rows: pl.DataFrame, subjects: Subjects) -> RowFile | None:
    if rows.is_empty():
        return None
    part = parts.write_frame("cohort", in_stored_order(rows))
    return RowFile(
        first_bucket=subjects.buckets.start, stop_bucket=subjects.buckets.stop, rows=part
    )


def _merge_deltas(context: Context, cohort: CohortRecord, first: int) -> CohortRecord:
    newest = cohort.model_copy(update={"deltas": cohort.deltas[first:]})
    rows = sum(file.rows.rows for delta in newest.deltas for file in delta)
    tasks = Subjects.shared_out(partitions_for(_EVENTS_PER_ROW * rows))
    files = context.cluster.map(None, partial(_merge, context.backend.parts, newest), tasks)
    deltas = [*cohort.deltas[:first], [file for file in files if file]]
    return cohort.model_copy(update={"deltas": deltas})


def _merge(parts: Parts, cohort: CohortRecord, subjects: Subjects) -> RowFile | None:
    rows = StoredRows.of(cohort, subjects)
    return _write_delta(parts, rows.changes(parts), subjects) if rows.deltas else None


def _rewrite(backend: Backend, partition: StoredRows) -> Part:
    parts = backend.parts
    if not partition.deltas or partition.changes(parts).is_empty():
        return partition.base[0]
    buckets = partition.subjects.buckets
    key = reuse_key(_rewrite, partition.base, partition.deltas, buckets.start, buckets.stop)
    return backend.receipts.once(
        key, Part, lambda: parts.write_frame("cohort", partition.read(parts))
    )
