"""A version's trained model."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import polars as pl
from dask.system import CPU_COUNT
from scipy.sparse import csr_matrix

from ehrscale.core.errors import SpecError, StoreError, unknown
from ehrscale.core.schema import LABEL_COLUMNS, LABEL_DTYPES, ROW_KEYS
from ehrscale.features.matrix import FeatureBatch, StoredMatrix, labelled_rows
from ehrscale.kernels.jit import Array
from ehrscale.models.learners.boosting import Boosted
from ehrscale.models.scorer import Scorer
from ehrscale.models.spec import Predictor
from ehrscale.query.associations import standing_out
from ehrscale.query.features import FeatureSet
from ehrscale.query.online import OnlineFeatures
from ehrscale.query.requests import Moment
from ehrscale.query.risks import count_risks, pathway_factors
from ehrscale.store.manifest import Manifest
from ehrscale.store.parts import Parts

_BATCH_ROWS = 8192


class Model:
    def __init__(self, parts: Parts, manifest: Manifest) -> None:
        if manifest.model is None:
            raise StoreError(
                f"{manifest.reference} has no model. Add `model: {{kind: xgboost}}` to the "
                "pipeline and run it to its end, or name another version (`ehrscale ls`)."
            )
        self.manifest = manifest
        self._parts, self._record = parts, manifest.model

    def __repr__(self) -> str:
        return f"<Model {self.manifest.reference}: {self._record.spec['kind']}>"

    @cached_property
    def columns(self) -> pl.DataFrame:
        """The columns that the model reads, in its order."""
        return self._parts.read_frame(self._record.columns)

    @property
    def metrics(self) -> dict[str, float | None]:
        """On the held-out rows."""
        return self.manifest.held_out.metrics if self.manifest.held_out else {}

    @property
    def booster(self) -> Any:
        """The `xgboost.Booster`. Give it sparse rows: to it, a dense 0 is not an empty cell."""
        if not isinstance(self.predictor, Boosted):
            raise StoreError(f"{self.manifest.reference} is no XGBoost model, so has no booster.")
        return self.predictor.booster

    @property
    def predictor(self) -> Predictor:
        """The learner's own scoring of sparse rows, before any calibration."""
        return self._scorer.predictor

    @property
    def threshold(self) -> float:
        return self._record.threshold

    def scores(self, values: csr_matrix) -> Array:
        """Calibrated scores for sparse rows of `columns`."""
        return self._scorer.scores(values)

    def explanation(self) -> pl.DataFrame:
        """An autoencoder's `contrast` and `element` for each code and window, and their parts.

        `stands_out` says whether a contrast is beyond chance. It is null for a version that only
        applies a fit, and so lacks its training rows.
        """
        if (found := self.predictor.explanation()) is None:
            raise StoreError(
                f"{self.manifest.reference} is no autoencoder, so it has no explanation or factors "
                "of its own. For its relative risks, name the `features` to check."
            )
        cells = self.columns.drop("aggregation", "empty").hstack(found)
        return cells.with_columns(stands_out=self._standing_out)

    @cached_property
    def _standing_out(self) -> pl.Series:
        if self.manifest.origin or not self.manifest.cohort:
            return pl.Series(dtype=pl.Boolean).clear(len(self.columns))
        matrix = StoredMatrix(self._parts, self.manifest.features, self.columns)
        training = labelled_rows(self._parts, self.manifest.cohort, "train")
        return pl.Series(standing_out(matrix, training, self.predictor.inputs))

    def relative_risks(
        self,
        features: Sequence[str] | None = None,
        *,
        by: Literal["contrast", "element"] = "contrast",
    ) -> pl.DataFrame:
        """The outcome's rate where a factor is above its mean, over the rate where it is not.

        Args:
            features: Names of stored features. By default, an autoencoder's leading factors.
            by: The column of the explanation that chooses those.

        Returns:
            A row for each factor, counted in the held-out rows: the mean (`above`), the rows and
            cases on either side, the `fewest_subjects` in any of those four cells, and the
            `relative_risk` with the `low` and `high` ends of its 95% interval.
        """
        cohort, columns = self.manifest.cohort, self.columns
        if not cohort or self._record.label_type != "boolean" or not self.manifest.held_out:
            raise StoreError("Relative risks need held-out rows whose labels are true or false.")
        if by not in ("contrast", "element"):
            raise SpecError(unknown("explanation", by, ["contrast", "element"]))
        if features is None:
            factors = pathway_factors(self.explanation(), by)
        else:
            names = [features] if isinstance(features, str) else list(features)
            stored = FeatureSet.of(self._parts, self.manifest).columns
            columns = stored.filter(pl.col("name").is_in(names))
            for name in set(names) - set(columns["name"]):
                raise SpecError(unknown("feature", name, stored["name"].to_list()))
            places = pl.concat_list(pl.int_range(pl.len()))
            factors = columns.with_columns(places=places)

        def batches() -> Iterator[FeatureBatch]:
            matrix = StoredMatrix(self._parts, self.manifest.features, columns)
            return matrix.batches(labelled_rows(self._parts, cohort, "held_out"), _BATCH_ROWS)

        return count_risks(factors, columns["empty"].to_numpy(), batches)

    def features(self) -> FeatureSet:
        """The stored features that the model reads."""
        return FeatureSet.of(self._parts, self.manifest).with_columns(self.columns)

    def predict(
        self, *, split: str | Sequence[str] | None = None, subjects: Iterable[Any] | None = None
    ) -> pl.DataFrame:
        """Predictions for the cohort's rows, sorted by subject and time."""
        tables = self.prediction_tables(split=split, subjects=subjects)
        return pl.concat(tables).sort(ROW_KEYS, maintain_order=True)

    def prediction_tables(
        self, *, split: str | Sequence[str] | None = None, subjects: Iterable[Any] | None = None
    ) -> Iterator[pl.DataFrame]:
        """`predict` as a stream of at least one table."""
        for batch in self.features().select(split=split, subjects=subjects).at_least_one_batch():
            yield self._predictions(batch).sort(ROW_KEYS, maintain_order=True)

    def score(
        self,
        events: Any,
        at: Moment | Iterable[Moment],
        *,
        stay_start: Moment | Iterable[Moment] | None = None,
    ) -> pl.DataFrame:
        """Predictions for fresh events, in this process: the same as a batch job's."""
        batch = self._online.compute(events, at, stay_start)
        return batch.rows.select(ROW_KEYS).hstack(self._predicted(batch))

    @cached_property
    def _online(self) -> OnlineFeatures:
        return OnlineFeatures(self._parts, self.manifest, self.columns)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._parts, self._record, CPU_COUNT)

    def _predictions(self, batch: FeatureBatch) -> pl.DataFrame:
        label_type = self._record.label_type
        label = pl.col("label") if "label" in batch.rows else pl.lit(None, LABEL_DTYPES[label_type])
        known = batch.rows.select(*ROW_KEYS, label.alias(LABEL_COLUMNS[label_type]))
        return known.hstack(self._predicted(batch))

    def _predicted(self, batch: FeatureBatch) -> pl.DataFrame:
        scores = self._scorer.scores(batch.values)
        return pl.DataFrame(self._scorer.target.predictions(scores, self.threshold))
