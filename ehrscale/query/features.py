"""A version's features, and selections of them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from scipy.sparse import csr_matrix
lazy import pandas as pd
lazy from dask.dataframe import from_map

from ehrscale.core.errors import SpecError, StoreError, unknown_name_message
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.locations import absolute
from ehrscale.core.schema import ID_DTYPES, ROW_KEYS, SPLITS
from ehrscale.core.subjects import ids_like, loose_ids, subject_partitions
from ehrscale.core.threads import in_threads
from ehrscale.kernels.jit import Array
from ehrscale.query import conversion
from ehrscale.query.export import make_folder, replacing, write_matrix_market, write_tables
from ehrscale.query.tables import as_series
from ehrscale.query.wide_text import WIDE_WRITERS, is_very_wide, wide_rows
from ehrscale.query.zones import mark_utc
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.matrix import (
    Chosen,
    FeatureBatch,
    StoredMatrix,
    read_columns,
    read_rows,
    stacked,
)
from ehrscale.store.parts import Parts
from ehrscale.store.records import CohortRecord
from ehrscale.store.rows import row_partition
lazy from ehrscale.features.base import family_of
lazy from ehrscale.query.arrays import BinnedArrays
lazy from ehrscale.query.lookup import look_up
lazy from ehrscale.query.online import OnlineFeatures
lazy from ehrscale.query.protection import refuse_overwriting
lazy from ehrscale.query.requests import Moment, RequestReader

_BATCH_ROWS = 8192
_MAX_DENSE_BATCH_ROWS = 8 * _BATCH_ROWS
_MAX_DENSE_BATCH_CELLS = 1 << 27


@dataclass(frozen=True, eq=False, repr=False)
class FeatureSet:
    """The features of a version, or a selection of them, from `Store.features`.

    It has a row for each row of the cohort. No values are read until an export asks for them, and
    then only those that are selected. Exports that return everything are all sorted by subject and
    time. Streams follow the stored order, by a hash of the subject.

    Attributes:
        manifest: The version's record.
        columns: A row for each feature, in the order of every export. It has its `name`, `block`,
            `code`, `description`, `window` and `aggregation`, what an `empty` cell stands for (0,
            or null for missing), and the share of training rows that fill it (`prevalence`).

    Example:
        >>> features = ehrscale.Store().features("demo")
        >>> training = features.select(split="train", features=["who/*", "labs/*/last"])
        >>> values, labels = training.to_scipy(), training.rows()["label"]
        >>> values.shape == (len(labels), len(training.columns))
        True
    """

    manifest: PipelineManifest
    columns: pl.DataFrame
    _parts: Parts
    _cohort: CohortRecord
    _partitions: Sequence[int]  # Those that can hold a selected row.
    _conditions: tuple[pl.Expr, ...] = ()  # A row is selected if it meets them all.

    @classmethod
    def of(cls, parts: Parts, manifest: PipelineManifest) -> FeatureSet:
        """Select all of a version's features.

        Args:
            parts: The store's parts.
            manifest: The version.

        Returns:
            Every row and every column.

        Raises:
            StoreError: If its run ended before the features.
        """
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
    ) -> FeatureSet:
        """Narrow the selection to the rows and columns that meet every condition given.

        Args:
            subjects: One id or several. An id that has no row selects nothing.
            split: `train`, `tuning` or `held_out`, or a list of them.
            start: The earliest prediction time, inclusive. A date stands for its whole day.
            end: The latest prediction time, likewise.
            blocks: The name of a block, or a list of them.
            features: Names of features, or globs with `*` and `?`. Columns keep their stored order.

        Returns:
            A new selection, which can be narrowed again.

        Raises:
            SpecError: If a split or a block is unknown, or a name or a glob matches no feature.

        Example:
            >>> features = ehrscale.Store().features("demo")
            >>> features.select(subjects=[3, 5], features="who/age").to_polars().columns
            ['subject_id', 'prediction_time', 'label', 'split', 'who/age']
        """
        selection = self
        if subjects is not None:
            selection = selection._of_subjects(subjects)
        if split is not None:
            splits = _listed_choices("split", split, SPLITS)
            selection = selection._where(pl.col("split").is_in(splits))
        if start is not None:
            earliest = RequestReader(self.manifest).times(start, "start", "earliest")[0]
            selection = selection._where(pl.col("prediction_time") >= earliest)
        if end is not None:
            latest = RequestReader(self.manifest).times(end, "end", "latest")[0]
            selection = selection._where(pl.col("prediction_time") <= latest)
        columns = self.columns
        if blocks is not None:
            names = _listed_choices("block", blocks, list(self.manifest.features))
            columns = columns.filter(pl.col("block").is_in(names))
        if features is not None:
            globs = _listed(features)
            require_matches(columns["name"], globs, "features", "columns")
            columns = columns.filter(matches(columns["name"], globs))
        return selection.with_columns(columns)

    def with_columns(self, columns: pl.DataFrame) -> FeatureSet:
        """Choose features by anything that the table `columns` says of them.

        Args:
            columns: Some rows of that table, in their stored order.

        Returns:
            The same rows with those features.

        Example:
            >>> features = ehrscale.Store().features("demo")
            >>> common = features.with_columns(features.columns.filter(pl.col("prevalence") > 0.5))
        """
        return replace(self, columns=columns)

    def at(self, table: Any) -> pl.DataFrame:
        """Look up the latest stored row at or before each of some times.

        Nothing is computed. For the values at the very time, use `compute`.

        Args:
            table: `subject_id`, and either `time` or `prediction_time`. It is a Polars, pandas or
                Arrow table, a list of dicts, a dict of lists, or the path of a file.

        Returns:
            A row for each request, in their order: `subject_id`, `time`, the stored row's
            `prediction_time`, and its features. Where there is no such row, all but the first two
            are null. Labels are left out, since they lie in the future.

        Raises:
            DataError: If a request cannot be read.

        Example:
            >>> ages = ehrscale.Store().features("demo").select(features="who/age")
            >>> table = ages.at({"subject_id": [3, 3], "time": ["2030-01-01", "1900-01-01"]})
            >>> table["who/age"].is_null().to_list()
            [False, True]
        """
        keys = RequestReader(self.manifest).keys(table, one_time=True)
        return look_up(
            keys=mark_utc(keys, self.manifest),
            matrix=self._matrix,
            columns=self.columns,
            selected_rows=self._selected_rows,
            partitions=self._partitions,
            partition_count=len(self._cohort.parts),
        )

    def compute(
        self,
        events: Any,
        at: Moment | Iterable[Moment],
        *,
        stay_start: Moment | Iterable[Moment] | None = None,
    ) -> pl.DataFrame:
        """Compute the selected columns for events that are not in the store.

        It runs in this process, fits nothing, and gives exactly the values that a run would.

        Args:
            events: A Polars, pandas or Arrow table, or a list of dicts. It has `time` and `code`,
                and may have `subject_id`, `numeric_value`, `text_value` and `known_time`. If the
                pipeline reads long tables, you can instead give a list of those, in their columns.
            at: One prediction time or several. Each sees only what was known by then.
            stay_start: For the window `stay`: one time, or one for each of `at`.

        Returns:
            A row for each subject and time: `subject_id`, `prediction_time`, any `stay_start`, and
            the features. Events with no `subject_id` are those of subject 0.

        Raises:
            DataError: If an event cannot be read, or none has a code that the version knows.

        Example:
            >>> ages = ehrscale.Store().features("demo").select(features="who/age")
            >>> events = [{"time": "1950-04-02", "code": "MEDS_BIRTH"}]
            >>> int(ages.compute(events, at="2024-03-01 12:00")["who/age"].item())
            73
        """
        return conversion.wide(self._online.compute(events, at, stay_start), self.columns)

    def arrays(
        self, block: str, aggregation: str | None = None, *, carry_forward: bool = False
    ) -> BinnedArrays:
        """Read a binned block as arrays of rows by bins by codes, for a sequence model.

        Args:
            block: A block that has `bins`, or `lookback` and `step`.
            aggregation: Which of its aggregations to read. It may be left out if there is only one.
            carry_forward: Fill a missing value from the nearest earlier bin of the same row.

        Returns:
            The names of the axes, and the batches of arrays.

        Raises:
            SpecError: If the block has no bins, or `carry_forward` is asked of a count.

        Example:
            >>> pipeline = {
            ...     "name": "sequences",
            ...     "events": {"format": "synthetic", "subjects": 200},
            ...     "cohort": {"kind": "labels"},
            ...     "features": {"w": {"kind": "windowed", "lookback": "90d", "step": "30d"}},
            ... }
            >>> arrays = ehrscale.run(pipeline).features.arrays("w", "count")
            >>> arrays.bins
            ['60d-90d', '30d-60d', '0-30d']
            >>> next(arrays.batches(64, seed=0)).values.shape == (64, 3, len(arrays.codes))
            True
        """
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
        if aggregation:
            _listed_choices("aggregation", aggregation, present)
        columns = columns.filter(aggregation=aggregation or present[0])
        matrix = StoredMatrix(self._parts, self.manifest.features, columns)
        return BinnedArrays(matrix, columns, family.window_names, self._all_rows, carry_forward)

    def rows(self) -> pl.DataFrame:
        """Describe the rows of `to_scipy` and `to_numpy`, without reading any feature.

        Returns:
            `subject_id`, `prediction_time`, `split`, and whichever of `label`, `stay_start` and
            attributes the cohort has.
        """
        frames = [rows.drop("row") for _, rows in self._all_rows] or [self._empty_batch().rows]
        return pl.concat(frames).sort(ROW_KEYS, maintain_order=True)

    def to_scipy(self) -> csr_matrix:
        """Read the selection as a sparse matrix.

        Returns:
            `rows()` by `columns`, as float32. Empty cells are absent, and measured zeros are
            stored.
        """
        return self._read_all().values

    def to_numpy(self) -> Array:
        """Read the selection as a dense array.

        Returns:
            `rows()` by `columns`, as float32. An empty cell is NaN, or 0 for a count.

        Raises:
            SpecError: If it would not fit in memory.
        """
        self._refuse_oversize()
        return conversion.dense(self._read_all().values, self.columns)

    def to_polars(self, *, long: bool = False) -> pl.DataFrame:
        """Read the selection as a Polars table.

        Args:
            long: Give `subject_id`, `prediction_time`, `feature` and `value`, with a row for each
                filled cell. For sparse features, that is far smaller.

        Returns:
            Unless `long`, the columns of `rows()` and then one for each feature. An empty cell is
            null, or 0 for a count.

        Raises:
            SpecError: If the wide table would not fit in memory.
        """
        if not long:
            self._refuse_oversize()
        return self._as_table(self._read_all(), long)

    def to_arrow(self, *, long: bool = False) -> pa.Table:
        """Read the selection as an Arrow table.

        Args:
            long: Give a row for each filled cell, in place of a column for each feature.

        Returns:
            The table of `to_polars`.
        """
        return self.to_polars(long=long).to_arrow()

    def to_pandas(self, *, long: bool = False) -> pd.DataFrame:
        """Read the selection as a pandas table.

        Args:
            long: Give a row for each filled cell, in place of a column for each feature.

        Returns:
            The table of `to_polars`, with NaN for missing values.
        """
        return self.to_polars(long=long).to_pandas()

    def to_dask(self, *, long: bool = False) -> Any:
        """Make a lazy Dask DataFrame, which its workers read straight from the store.

        Args:
            long: Give a row for each filled cell, in place of a column for each feature.

        Returns:
            The columns of `to_pandas`, with a partition for each stored one. Rows are sorted only
            within a partition.
        """
        meta = self._as_table(self._empty_batch(), long).to_pandas()
        # Dask needs at least one partition, even if it is empty.
        partitions = [[partition] for partition in self._partitions] or [[]]
        uncached = replace(self)  # The rows that this one has cached need not travel to workers.
        return from_map(
            _read_as_pandas, partitions, args=[uncached, long], meta=meta, enforce_metadata=False
        )

    def batches(self, rows: int = _BATCH_ROWS) -> Iterator[FeatureBatch]:
        """Stream sparse batches, in memory that does not grow with the selection.

        Args:
            rows: The size of each batch but the last.

        Yields:
            Batches in stored order, which is the same for any partitioning. Each has `rows`, as
            `rows()` gives them, and `values`, as `to_scipy()` does.

        Example:
            >>> features = ehrscale.Store().features("demo").select(split="train")
            >>> for batch in features.batches(4096):
            ...     values, labels = batch.values, batch.rows["label"]
        """
        if rows < 1:
            raise SpecError("A batch needs at least one row.")
        return self._matrix.batches(map(self._selected_rows, self._partitions), rows)

    def at_least_one_batch(self, rows: int = _BATCH_ROWS) -> Iterator[FeatureBatch]:
        """Stream sparse batches for a file, which needs its header even if it has no rows.

        Args:
            rows: The size of each batch but the last.

        Yields:
            The same as `batches`, or one empty batch if the selection is empty.
        """
        batches = self.batches(rows)
        yield next(batches, None) or self._empty_batch()
        yield from batches

    def tables(self, *, long: bool = False) -> Iterator[pl.DataFrame]:
        """Stream the table of `to_polars`, in memory that does not grow with its rows.

        Args:
            long: Give a row for each filled cell, in place of a column for each feature.

        Yields:
            At least one table. Rows are sorted by subject and time only within each.
        """
        for batch in self.at_least_one_batch(_BATCH_ROWS if long else self._dense_batch_rows):
            yield self._as_table(conversion.by_subject(batch), long)

    def write(self, location: str | os.PathLike[str], *, long: bool = False) -> int:
        """Stream the selection to a file, which is written whole or not at all.

        Args:
            location: A path or an fsspec URL that ends in `.parquet`, `.csv` or `.json`.
            long: Write a row for each filled cell, in place of a column for each feature.

        Returns:
            The number of rows written.

        Raises:
            SpecError: If the file would replace a source, or be read as one.

        Example:
            >>> ehrscale.Store().features("demo").select(subjects=[3, 5]).write("two.parquet")
            2
        """
        refuse_overwriting(location, self._parts.files, self.manifest)
        write_wide = WIDE_WRITERS.get(os.path.splitext(location)[1].lower())
        if long or not write_wide or not is_very_wide(self.columns):
            return write_tables(self.tables(long=long), location)
        with replacing(location) as file:
            rows = wide_rows(self.at_least_one_batch(), self.columns)
            return write_wide(self.columns["name"], rows, file)

    def write_sparse(self, folder: str | os.PathLike[str]) -> int:
        """Write the selection in the Matrix Market format, as for R.

        `values.mtx` holds the cells. `filled.mtx` marks which are filled, and so keeps a measured
        0 apart from a missing value. `rows.csv` and `columns.csv` describe the two axes.

        Args:
            folder: A path or an fsspec URL for the four files. It is created if need be.

        Returns:
            The number of rows written.

        Raises:
            SpecError: If one of the files would replace a source, or be read as one.
        """
        url = absolute(folder)
        for name in ("values.mtx", "filled.mtx", "columns.csv", "rows.csv"):
            refuse_overwriting(f"{url}/{name}", self._parts.files, self.manifest)
        everything = self._read_all()
        make_folder(url)
        write_matrix_market(everything.values, f"{url}/values.mtx")
        # Most operations in R drop stored zeros, so the filled cells need a matrix of their own.
        write_matrix_market(everything.values, f"{url}/filled.mtx", pattern=True)
        write_tables([self.columns], f"{url}/columns.csv")
        return write_tables([everything.rows], f"{url}/rows.csv")

    def _where(self, condition: pl.Expr) -> FeatureSet:
        return replace(self, _conditions=(*self._conditions, condition))

    def _of_subjects(self, subjects: Iterable[Any] | int | str) -> FeatureSet:
        given = as_series(subjects)
        dtype = ID_DTYPES[self.manifest.events.id_type]
        ids = ids_like(given, dtype)
        # Among integer ids, `007` would select nobody, though it surely means 7.
        if ids.has_nulls() and ids_like(loose_ids(given), dtype).count() > ids.count():
            raise SpecError("subjects: these ids are integers. Give no leading zeros and no '.0'.")
        ids = ids.drop_nulls().unique()
        needed = set(subject_partitions(ids, len(self._cohort.parts)).tolist())
        partitions = [partition for partition in self._partitions if partition in needed]
        narrowed = replace(self, _partitions=partitions)
        return narrowed._where(pl.col("subject_id").is_in(ids.implode()))

    def _selected_rows(self, partition: int) -> Chosen:
        rows = read_rows(self._parts, row_partition(self._cohort, partition))
        if self._conditions:
            rows = rows.filter(self._conditions)
        return partition, mark_utc(rows, self.manifest)

    @cached_property
    def _all_rows(self) -> list[Chosen]:
        """The selected rows of every partition. Streams avoid it, to keep their memory flat."""
        return [self._selected_rows(partition) for partition in self._partitions]

    @cached_property
    def _matrix(self) -> StoredMatrix:
        return StoredMatrix(self._parts, self.manifest.features, self.columns)

    @cached_property
    def _online(self) -> OnlineFeatures:
        return OnlineFeatures(self._parts, self.manifest, self.columns)

    def _refuse_oversize(self) -> None:
        row_count = sum(len(rows) for _, rows in self._all_rows)
        conversion.refuse_oversize(row_count, len(self.columns))

    def _read_all(self) -> FeatureBatch:
        """The whole selection, sorted by subject and time."""
        with_rows = [(partition, rows) for partition, rows in self._all_rows if len(rows)]
        batches = in_threads(self._matrix.read, with_rows) or [self._empty_batch()]
        rows = pl.concat(batch.rows for batch in batches)
        values = stacked([batch.values for batch in batches])
        del batches  # Sorting makes another copy, so this one is freed first.
        return conversion.by_subject(FeatureBatch(rows, values))

    def _empty_batch(self) -> FeatureBatch:
        rows = read_rows(self._parts, row_partition(self._cohort, 0)).drop("row").clear()
        rows = mark_utc(rows, self.manifest)
        return FeatureBatch(rows, csr_matrix((0, len(self.columns)), dtype=np.float32))

    @property
    def _dense_batch_rows(self) -> int:
        rows_that_fit = _MAX_DENSE_BATCH_CELLS // max(len(self.columns), 1)
        return min(max(rows_that_fit, 1), _MAX_DENSE_BATCH_ROWS)

    def _as_table(self, batch: FeatureBatch, long: bool) -> pl.DataFrame:
        if long:
            return conversion.long(batch, self.columns)
        return conversion.wide(batch, self.columns)


def _read_as_pandas(partitions: list[int], features: FeatureSet, long: bool) -> pd.DataFrame:
    return replace(features, _partitions=partitions).to_pandas(long=long)


def _listed(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _listed_choices(what: str, given: str | Sequence[str], choices: Sequence[str]) -> list[str]:
    """One name or several as a list, having refused any that is not among the choices."""
    names = _listed(given)
    for name in names:
        if name not in choices:
            raise SpecError(f"{what}: {unknown_name_message(what, name, choices)}")
    return names
