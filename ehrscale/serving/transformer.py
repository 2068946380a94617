"""ehrscale's features as a step of a scikit-learn pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from ehrscale.cluster.base import Threads
from ehrscale.cluster.progress import Progress
from ehrscale.cohorts.matching import matched_ids
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.events import SortedEvents
from ehrscale.core.locations import store_url
from ehrscale.core.schema import ROW_KEYS
from ehrscale.core.subjects import subject_hashes, subject_partitions
from ehrscale.core.threads import in_threads
from ehrscale.features import Family
from ehrscale.features.base import State
from ehrscale.features.columns import Usage, UsageCounter, choose_columns
from ehrscale.features.history import History
from ehrscale.features.matrix import side_by_side, stacked
from ehrscale.features.projection import ColumnPicker
from ehrscale.features.training import Item, Sample, Shared, Summary, Training, summarise_rows
from ehrscale.kernels.jit import Array
from ehrscale.pipeline.file import load_pipeline
from ehrscale.pipeline.plan import make_plan
from ehrscale.pipeline.run import events_of
from ehrscale.query import conversion
from ehrscale.query.requests import Requests
from ehrscale.query.tables import as_frame, as_series
from ehrscale.stages.context import RunContext
from ehrscale.stages.features import prepare_blocks
from ehrscale.store.backend import Backend
from ehrscale.store.layout import read_events, read_state
from ehrscale.store.manifest import Contents


class FeatureTransformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Turns rows of `subject_id` and `prediction_time` into a pipeline's features.

    `fit` learns from just the rows that it is given, so cross-validation refits in each fold.
    Empty cells are 0 or NaN, as their columns declare, or absent with `sparse`.
    """

    def __init__(
        self,
        pipeline: Any,
        *,
        store: Any = None,
        overrides: Mapping[str, Any] | None = None,
        sparse: bool = False,
    ) -> None:
        self.pipeline, self.store, self.overrides, self.sparse = pipeline, store, overrides, sparse

    def fit(self, X: Any, y: Any = None) -> Self:
        spec = load_pipeline(self.pipeline, self.overrides)
        if not spec.features:
            raise SpecError("The pipeline has no `features` to compute.")
        backend = Backend(store_url(getattr(self.store, "url", self.store)))
        with backend.running(spec.name) as lease:
            context = RunContext(backend, Threads(Progress()), spec.name, lease)
            events = events_of(context, spec, make_plan(spec, backend.files, context.cluster))
            blocks = prepare_blocks(context, spec.features, spec.events, spec.cohort, events)
        self.source_ = _Source(
            backend.files.url,
            Contents(spec={"events": spec.events.model_dump(mode="json")}, events=events),
        )
        rows = self.source_.rows(X)
        rows = rows.with_columns(
            label=False if y is None else as_series(y).gather(rows["line"] - 1)
        )
        codes = backend.parts.read_frame(events.codes, ["code", "description"])
        self.blocks_ = []
        for name, block in blocks.items():
            family, state = block.family, read_state(backend.parts, block.state)
            if family.needs_stays and "stay_start" not in rows:
                raise SpecError(f"features.{name} has the window `stay`. Give X a `stay_start`.")
            if family.learns:
                labelled = _with_labels(name, rows, y) if family.needs_labels else rows
                state |= family.fitted(_Given(self.source_, family, state, labelled, len(labelled)))
            usage = Usage.merge(self.source_.map(partial(_count, family, state), family, rows))
            columns = choose_columns(name, family, usage, len(rows), codes, state)
            self.blocks_.append((family, state, columns))
        self.columns_ = pl.concat(columns for *_, columns in self.blocks_)
        return self

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        rows, blocks = self.source_.rows(X), []
        for family, state, columns in (block for block in self.blocks_ if len(block[2])):
            picker = ColumnPicker(columns, [measure.name for measure in family.measures])
            pick = partial(_pick, family, state, picker)
            blocks.append(stacked(self.source_.map(pick, family, rows)))
        values = side_by_side(blocks, len(rows))[np.argsort(rows["line"].to_numpy())]
        return values if self.sparse else conversion.dense(values, self.columns_)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        check_is_fitted(self)
        return np.array(self.columns_["name"].to_list(), object)


@dataclass(frozen=True)
class _Source:
    url: str
    contents: Contents

    def rows(self, table: Any) -> pl.DataFrame:
        """In a cohort's order, with `line` for the order in which they came."""
        frame, requests = as_frame(table), Requests(self.contents)
        rows = requests.keys(frame)
        if "stay_start" in frame:
            rows = rows.with_columns(
                stay_start=requests.times(frame["stay_start"], "stay_start", "earliest")
            )
        if rows.is_empty():
            raise DataError("X has no rows.")
        if not self._has_any_of(rows):
            raise DataError(
                "No subject of X has any events, so every feature would be empty. Check that X "
                "and the events come from one extract, and write ids alike."
            )
        return rows.sort(pl.Series(subject_hashes(rows["subject_id"])), *ROW_KEYS, "line")

    def _has_any_of(self, rows: pl.DataFrame) -> bool:
        parts, partitions = Backend(self.url).parts, self.contents.events.partitions
        numbers = subject_partitions(rows["subject_id"], len(partitions))
        for number in np.unique(numbers):
            stored = parts.read_frame(partitions[number].subjects)["subject_id"]
            if matched_ids(rows.filter(numbers == number), stored).is_in(stored.implode()).any():
                return True
        return False

    def map(
        self,
        work: Callable[[SortedEvents, pl.DataFrame], Summary],
        family: Family,
        rows: pl.DataFrame,
    ) -> list[Summary]:
        parts, partitions = Backend(self.url).parts, self.contents.events.partitions

        def on_partition(own: pl.DataFrame) -> Summary:
            events = read_events(parts, partitions[own["partition"][0]], family.event_columns)
            return work(events, own.with_columns(matched_ids(own, events.subjects["subject_id"])))

        numbers = subject_partitions(rows["subject_id"], len(partitions))
        return in_threads(
            on_partition, rows.with_columns(partition=numbers).partition_by("partition")
        )


def _count(family: Family, state: State, events: SortedEvents, rows: pl.DataFrame) -> Usage:
    counter = UsageCounter(family, np.ones(len(rows), np.bool_))
    for _ in counter.counting(family.cells(History.of(events, rows), state)):
        pass
    return counter.usage()


def _pick(
    family: Family, state: State, picker: ColumnPicker, events: SortedEvents, rows: pl.DataFrame
) -> Any:
    cells = family.cells(History.of(events, rows), state)
    return stacked(list(picker.pick(cells, np.arange(len(rows)))))


@dataclass
class _Given(Training):
    source: _Source
    family: Family
    state: Mapping[str, pl.DataFrame]
    table: pl.DataFrame
    rows: int

    def reduce(
        self, summarise: Callable[[Sample], Summary], merge: Callable[[list[Summary]], Summary]
    ) -> Summary:
        ancestry = self.state.get("ancestry")
        work = partial(summarise_rows, self.family, ancestry, summarise=summarise, merge=merge)
        return merge(self.source.map(work, self.family, self.table))

    def spread(
        self, work: Callable[[Shared, Item], Summary], shared: Shared, items: Sequence[Item]
    ) -> list[Summary]:
        return in_threads(partial(work, shared), items)


def _with_labels(name: str, rows: pl.DataFrame, y: Any) -> pl.DataFrame:
    if y is None or not set(rows["label"].unique()) <= {0, 1}:
        raise DataError(
            f"features.{name} learns from labels. Give y as true and false, or 1 and 0."
        )
    return rows.cast({"label": pl.Boolean})
