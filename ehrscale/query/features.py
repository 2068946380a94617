"""A version's features, and selections of them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.sparse import csr_matrix

from ehrscale.core.errors import SpecError, StoreError, unknown
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.locations import absolute
from ehrscale.core.schema import ID_DTYPES, ROW_KEYS, SPLITS
from ehrscale.core.subjects import ids_like, loose_ids, subject_partitions
from ehrscale.core.threads import in_threads
from ehrscale.features.base import family_of
from ehrscale.features.matrix import (
    Chosen,
    FeatureBatch,
    StoredMatrix,
    read_columns,
    read_rows,
    stacked,
)
from ehrscale.kernels.jit import Array
from ehrscale.query import conversion
from ehrscale.query.arrays import BinnedArrays
from ehrscale.query.export import make_folder, write_matrix_market, write_tables
from ehrscale.query.lookup import look_up
from ehrscale.query.online import OnlineFeatures
from ehrscale.query.protection import refuse_overwriting
from ehrscale.query.requests import Moment, Requests
from ehrscale.query.tables import as_series
from ehrscale.store.manifest import CohortRecord, Manifest
from ehrscale.store.parts import Parts

if TYPE_CHECKING:
    import pandas as pd

BATCH_ROWS = 8192
_DENSE_CELLS_PER_BATCH = 1 << 27


@dataclass(frozen=True, eq=False, repr=False)
class FeatureSet:
    """Nothing is read until an export asks for it.

    Exports that return everything are sorted by subject and time, and all have the same
    order. Streams come in stored order, which is the same for any partitioning.
    """

    manifest: Manifest
    columns: pl.DataFrame
    _parts: Parts
    _cohort: CohortRecord
    _partitions: Sequence[int]
    _conditions: tuple[pl.Expr, ...] = ()

    @classmethod
    def of(cls, parts: Parts, manifest: Manifest) -> "FeatureSet":
        if manifest.cohort is None or not manifest.features:
            raise StoreError(
                f"{manifest.reference} has no features: its run ended before them. Run the "
                "pipeline to its end, or name another version (`ehrscale ls`)."
            )
        columns = read_columns(parts, manifest.features)
        return cls(manifest, columns, parts, manifest.cohort, range(len(manifest.cohort.parts)))

    def __repr__(self) -> str:
        return f"<FeatureSet {self.manifest.reference}: {len(self.columns):,} columns>"

    def select(
        self,
        *,
        subjects: Iterable[Any] | int | str | None = None,
        split: str | Sequence[str] | None = None,
        start: Moment | None = None,
        end: Moment | None = None,
        blocks: str | Sequence[str] | None = None,
        features: str | Sequence[str] | None = None,
    ) -> "FeatureSet":
        """Narrow the selection.

        `start` and `end` bound the prediction time, both inclusive. `features` are names or
        globs, and columns keep their order.
        """
        chosen = self
        if subjects is not None:
            ids = self._ids(subjects).drop_nulls().unique()
            needed = set(subject_partitions(ids, len(self._cohort.parts)).tolist())
            chosen = replace(chosen, _partitions=[p for p in self._partitions if p in needed])
            chosen = chosen._where(pl.col("subject_id").is_in(ids.implode()))
        if split is not None:
            chosen = chosen._where(pl.col("split").is_in(_known("split", split, SPLITS)))
        time, requests = pl.col("prediction_time"), Requests(self.manifest)
        if start is not None:
            chosen = chosen._where(time >= requests.times(start, "start", "earliest")[0])
        if end is not None:
            chosen = chosen._where(time <= requests.times(end, "end", "latest")[0])
        if blocks is not None:
            in_blocks = pl.col("block").is_in(_known("block", blocks, list(self.manifest.features)))
            chosen = chosen.with_columns(chosen.columns.filter(in_blocks))
        if features is not None:
            globs, names = _listed(features), chosen.columns["name"]
            require_matches(names, globs, "features", "columns")
            chosen = chosen.with_columns(chosen.columns.filter(matches(names, globs)))
        return chosen

    def with_columns(self, columns: pl.DataFrame) -> "FeatureSet":
        """The same rows with other columns, given as `columns` after a filter."""
        return replace(self, columns=columns)

    def at(self, table: Any) -> pl.DataFrame:
        """For each `subject_id` and `time` of a table or file, the latest row at or before it."""
        keys, count = Requests(self.manifest).keys(table, one_time=True), len(self._cohort.parts)
        return look_up(keys, self._matrix, self.columns, self._choose, self._partitions, count)

    def compute(
        self,
        events: Any,
        at: Moment | Iterable[Moment],
        *,
        stay_start: Moment | Iterable[Moment] | None = None,
    ) -> pl.DataFrame:
        """These columns for fresh events, in this process."""
        return conversion.wide(self._online.compute(events, at, stay_start), self.columns)

    def arrays(
        self, block: str, aggregation: str | None = None, *, carry_forward: bool = False
    ) -> BinnedArrays:
        """One aggregation of a binned block, as rows x time x code arrays."""
        columns = self.select(blocks=block).columns
        family = family_of(self.manifest.features[block].spec)
        if not family.is_binned or columns.is_empty():
            raise SpecError(
                f"'{block}' has no bins here. Arrays need a block with `bins`, or with "
                "`lookback` and `step`, and some of its columns selected."
            )
        present = columns["aggregation"].unique(maintain_order=True).to_list()
        if aggregation is None and len(present) > 1:
            raise SpecError(f"Name one of the aggregations of '{block}': {', '.join(present)}.")
        chosen = _known("aggregation", aggregation or present, present)
        columns = columns.filter(aggregation=chosen[0])
        matrix = StoredMatrix(self._parts, self.manifest.features, columns)
        return BinnedArrays(matrix, columns, family.window_names, self._chosen, carry_forward)

    def rows(self) -> pl.DataFrame:
        """The keys, labels and splits of the rows of `to_scipy` and `to_numpy`."""
        frames = [rows.drop("row") for _, rows in self._chosen] or [self._empty().rows]
        return pl.concat(frames).sort(ROW_KEYS, maintain_order=True)

    def to_scipy(self) -> csr_matrix:
        """Empty cells are absent, and measured zeros are stored."""
        return self._whole().values

    def to_numpy(self) -> Array:
        return conversion.dense(self._whole(dense=True).values, self.columns)

    def to_polars(self, *, long: bool = False) -> pl.DataFrame:
        return self._table(self._whole(dense=not long), long)

    def to_arrow(self, *, long: bool = False) -> pa.Table:
        return self.to_polars(long=long).to_arrow()

    def to_pandas(self, *, long: bool = False) -> "pd.DataFrame":
        return self.to_polars(long=long).to_pandas()

    def to_dask(self, *, long: bool = False) -> Any:
        """A Dask DataFrame with one partition for each stored one, read by the workers."""
        from dask.dataframe import from_map

        meta = self._table(self._empty(), long).to_pandas()
        each = [[partition] for partition in self._partitions] or [[]]
        return from_map(
            _to_pandas, each, args=[replace(self), long], meta=meta, enforce_metadata=False
        )

    def batches(self, rows: int = BATCH_ROWS) -> Iterator[FeatureBatch]:
        """Sparse batches of `rows` rows, in memory that does not grow with the selection."""
        if rows < 1:
            raise SpecError("A batch needs at least one row.")
        return self._matrix.batches(map(self._choose, self._partitions), rows)

    def at_least_one_batch(self, rows: int = BATCH_ROWS) -> Iterator[FeatureBatch]:
        """`batches`, with an empty one for an empty selection, so that a file gets its header."""
        batches = self.batches(rows)
        yield next(batches, None) or self._empty()
        yield from batches

    def tables(self, *, long: bool = False) -> Iterator[pl.DataFrame]:
        """`to_polars` as a stream of at least one table."""
        fitting = max(_DENSE_CELLS_PER_BATCH // max(len(self.columns), 1), 1)
        for batch in self.at_least_one_batch(BATCH_ROWS if long else min(fitting, 8 * BATCH_ROWS)):
            yield self._table(conversion.by_subject(batch), long)

    def write(self, location: str | os.PathLike[str], *, long: bool = False) -> int:
        """Stream to a Parquet or CSV file. Returns the rows written."""
        refuse_overwriting(location, self._parts.files, self.manifest)
        return write_tables(self.tables(long=long), location)

    def write_sparse(self, folder: str | os.PathLike[str]) -> int:
        """Matrix Market files for R, with tables of their rows and columns. Returns the rows."""
        url = absolute(folder)
        for name in ("values.mtx", "filled.mtx", "columns.csv", "rows.csv"):
            refuse_overwriting(f"{url}/{name}", self._parts.files, self.manifest)
        whole = self._whole()
        make_folder(url)
        write_matrix_market(whole.values, f"{url}/values.mtx")
        # R drops a stored zero at the slightest touch, so which cells are filled is kept apart.
        write_matrix_market(whole.values, f"{url}/filled.mtx", pattern=True)
        write_tables([self.columns], f"{url}/columns.csv")
        return write_tables([whole.rows], f"{url}/rows.csv")

    def _where(self, condition: pl.Expr) -> "FeatureSet":
        return replace(self, _conditions=(*self._conditions, condition))

    def _ids(self, subjects: Iterable[Any] | int | str) -> pl.Series:
        given, dtype = as_series(subjects), ID_DTYPES[self.manifest.events.id_type]
        ids = ids_like(given, dtype)
        if ids.has_nulls() and ids_like(loose_ids(given), dtype).count() > ids.count():
            raise SpecError("subjects: these ids are integers. Give no leading zeros and no '.0'.")
        return ids

    def _choose(self, partition: int) -> Chosen:
        rows = read_rows(self._parts, self._cohort.parts[partition])
        return partition, rows.filter(self._conditions) if self._conditions else rows

    @cached_property
    def _chosen(self) -> list[Chosen]:
        return [self._choose(partition) for partition in self._partitions]

    @cached_property
    def _matrix(self) -> StoredMatrix:
        return StoredMatrix(self._parts, self.manifest.features, self.columns)

    @cached_property
    def _online(self) -> OnlineFeatures:
        return OnlineFeatures(self._parts, self.manifest, self.columns)

    def _whole(self, *, dense: bool = False) -> FeatureBatch:
        chosen = [each for each in self._chosen if len(each[1])]
        if dense:
            conversion.refuse_oversize(sum(len(rows) for _, rows in chosen), len(self.columns))
        batches = in_threads(self._matrix.read, chosen) or [self._empty()]
        rows, values = pl.concat(b.rows for b in batches), stacked([b.values for b in batches])
        del batches
        return conversion.by_subject(FeatureBatch(rows, values))

    def _empty(self) -> FeatureBatch:
        rows = read_rows(self._parts, self._cohort.parts[0]).drop("row").clear()
        return FeatureBatch(rows, csr_matrix((0, len(self.columns)), dtype=np.float32))

    def _table(self, batch: FeatureBatch, long: bool) -> pl.DataFrame:
        return (conversion.long if long else conversion.wide)(batch, self.columns)


def _to_pandas(partitions: list[int], features: FeatureSet, long: bool) -> "pd.DataFrame":
    return replace(features, _partitions=partitions).to_pandas(long=long)


def _listed(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _known(what: str, given: str | Sequence[str], choices: Sequence[str]) -> list[str]:
    for name in _listed(given):
        if name not in choices:
            raise SpecError(f"{what}: {unknown(what, name, choices)}")
    return _listed(given)
