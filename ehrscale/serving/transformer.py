"""ehrscale's features as a step of a scikit-learn pipeline."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ehrscale.cluster.base import Threads
from ehrscale.cluster.progress import Progress
from ehrscale.cohorts.matching import matched_ids
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.locations import store_url
from ehrscale.core.schema import ROW_KEYS
from ehrscale.core.subjects import subject_hashes, subject_partitions
from ehrscale.features.fitted import FittedFeatures
from ehrscale.kernels.jit import Array
from ehrscale.pipeline.file import load_pipeline
from ehrscale.pipeline.plan import make_plan
from ehrscale.pipeline.run import ingest_pipeline_events
from ehrscale.query import conversion
from ehrscale.query.requests import RequestReader
from ehrscale.query.tables import as_frame, as_series
from ehrscale.stages.blocks import prepare_blocks
from ehrscale.stages.cohort_rows import count_splits
from ehrscale.stages.context import RunContext
from ehrscale.stages.features import fit_features
from ehrscale.store.backend import Backend
from ehrscale.store.events import StoredEvents, partitions_for
from ehrscale.store.manifest import PipelineContents
from ehrscale.store.matrix import stacked
from ehrscale.store.parts import Parts
from ehrscale.store.records import CohortRecord, EventsRecord


class FeatureTransformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns rows of `subject_id` and `prediction_time` into a pipeline's features.

    `fit` learns from just the rows that it is given, so cross-validation refits in each fold.

    Args:
        pipeline: A pipeline, its file or a mapping. Its `events` and `features` are used.
        store: The store that holds the events: a `Store`, a path or a URL.
        overrides: Settings that replace the pipeline's, by dotted key.
        sparse: Give a sparse matrix, from which empty cells are absent. Otherwise they are 0 or
            NaN, as their columns declare.

    Attributes:
        columns_: After `fit`, the table of its columns.

    Example:
        `make_pipeline(FeatureTransformer("pipeline.yaml"), XGBClassifier()).fit(rows, labels)`
    """

    def __init__(
        self,
        pipeline: Any,
        *,
        store: Any = None,
        overrides: Mapping[str, Any] | None = None,
        sparse: bool = False,
    ) -> None:
        self.pipeline = pipeline
        self.store = store
        self.overrides = overrides
        self.sparse = sparse

    def fit(self, X: Any, y: Any = None) -> Self:
        """Store the pipeline's events, and fit its features on these rows.

        Args:
            X: A table with `subject_id`, `prediction_time` and perhaps `stay_start`.
            y: True or false for each row, if a block learns from labels.

        Returns:
            The transformer.
        """
        self.spec_ = spec = load_pipeline(self.pipeline, self.overrides)
        if not spec.features:
            raise SpecError("The pipeline has no `features` to compute.")
        self.url_ = store_url(getattr(self.store, "url", self.store))
        with self._running() as context:
            parts = context.backend.parts
            self.events_ = events = self._ingest(context)
            blocks = prepare_blocks(context, spec.features, self.source_, spec.cohort, events)
            cohort = _as_cohort(parts, self._rows_by_partition(parts, X), _boolean_labels(y))
            self.features_ = fit_features(context, blocks, events, cohort)
        self.columns_ = self.features_.columns
        return self

    def transform(self, X: Any) -> Any:
        """Compute the fitted features.

        No version holds the transformer's events. If `gc` has removed them, the source is read
        again.

        Args:
            X: A table with `subject_id`, `prediction_time` and perhaps `stay_start`.

        Returns:
            An array, or with `sparse` a CSR matrix, with a row for each of X.
        """
        check_is_fitted(self)
        with self._running() as context:
            parts = context.backend.parts
            if not parts.intact(list(self.events_.stored_parts())):
                self.events_ = self._ingest(context)
            rows = self._rows_by_partition(parts, X)
            partitions = zip(self._partitions(parts), rows, strict=True)
            with_rows = [partition for partition in partitions if len(partition[1])]
            matrices = context.cluster.map(None, partial(_transform, self.features_), with_rows)
        values = stacked(matrices)[np.argsort(pl.concat(rows)["line"].to_numpy())]
        return values if self.sparse else conversion.dense(values, self.columns_)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the columns that `transform` gives.

        Args:
            input_features: Unused. scikit-learn passes it.

        Returns:
            The names, in order.
        """
        check_is_fitted(self)
        return np.array(self.columns_["name"].to_list(), object)

    @contextmanager
    def _running(self) -> Iterator[RunContext]:
        """The lease keeps `gc` away from the events."""
        backend = Backend(self.url_)
        with backend.running(self.spec_.name) as lease:
            yield RunContext(backend, Threads(Progress()), self.spec_.name, lease)

    def _ingest(self, context: RunContext) -> EventsRecord:
        plan = make_plan(self.spec_, context.backend, context.cluster)
        self.source_ = plan.pipeline.events
        return ingest_pipeline_events(context, plan)

    def _partitions(self, parts: Parts) -> list[StoredEvents]:
        count = self.spec_.partitions or partitions_for(self.events_.rows)
        return StoredEvents.of(parts, self.events_).partitions(count)

    def _rows_by_partition(self, parts: Parts, table: Any) -> list[pl.DataFrame]:
        """The rows as a cohort holds them, with `line` for the order in which they came."""
        source = {"events": self.source_.model_dump(mode="json")}
        requests = RequestReader(PipelineContents(spec=source, events=self.events_))
        frame = as_frame(table)
        rows = requests.keys(frame)
        if rows.is_empty():
            raise DataError("X has no rows.")
        if "stay_start" in frame:
            starts = requests.times(frame["stay_start"], "stay_start", "earliest")
            rows = rows.with_columns(stay_start=starts)
        rows = rows.sort(pl.Series(subject_hashes(rows["subject_id"])), *ROW_KEYS, "line")
        partitions = self._partitions(parts)
        numbers = subject_partitions(rows["subject_id"], len(partitions))
        by_partition = []
        has_known_subject = False
        for number, partition in enumerate(partitions):
            subjects = partition.ids()
            in_partition = rows.filter(numbers == number)
            ids = matched_ids(in_partition, subjects)
            has_known_subject |= ids.is_in(subjects.implode()).any()
            by_partition.append(in_partition.with_columns(ids))
        if not has_known_subject:
            raise DataError(
                "No subject of X has any events, so every feature would be empty. Check that X "
                "and the events come from one extract, and write ids alike."
            )
        return by_partition


def _boolean_labels(y: Any) -> pl.Series | None:
    """Families learn from no other labels, so any other y is of no use to them."""
    if y is None or np.ndim(y) != 1:
        return None
    labels = as_series(y)
    return labels.cast(pl.Boolean) if set(labels.unique()) <= {0, 1} else None


def _as_cohort(parts: Parts, rows: list[pl.DataFrame], labels: pl.Series | None) -> CohortRecord:
    """Store the rows as a cohort in which all are for training."""
    frames = []
    for frame in rows:
        if labels is not None:
            frame = frame.with_columns(label=labels.gather(frame["line"] - 1))
        frames.append(frame.drop("file", "line").with_columns(split=pl.lit("train")))
    return CohortRecord(
        sources=[],
        label_type=None if labels is None else "boolean",
        has_stays="stay_start" in frames[0],
        splits=count_splits(pl.concat(frames)),
        rows_without_events=0,
        subjects_without_rows=0,
        rows_with_drawn_splits=0,
        parts=[parts.write_frame("cohort", frame) for frame in frames],
    )


def _transform(
    features: FittedFeatures, partition: tuple[StoredEvents, pl.DataFrame]
) -> csr_matrix:
    events, rows = partition
    return features.transform(events.read(text=features.reads_text), rows)
