"""A version's trained model."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Literal

import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.core.errors import SpecError, StoreError, unknown_name_message
from ehrscale.core.limits import cpu_limit
from ehrscale.core.schema import ROW_KEYS
from ehrscale.kernels.jit import Array
from ehrscale.models.learners.boosting import BoosterPredictor
from ehrscale.models.predictor import Predictor
from ehrscale.models.scorer import Scorer
from ehrscale.models.targets import target_for
from ehrscale.query.associations import significant_columns
from ehrscale.query.features import FeatureSet
from ehrscale.query.online import OnlineFeatures
from ehrscale.query.requests import Moment
from ehrscale.query.risks import count_risks, pathway_factors
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.matrix import FeatureBatch, StoredMatrix, labelled_rows
from ehrscale.store.parts import Parts

_BATCH_ROWS = 8192


class Model:
    """The trained model of a version, from `Store.model`.

    `predict` scores the version's own rows, and `score` scores events that are not in the store.
    The first call loads what later ones need, so keep the object if you score often.

    Attributes:
        manifest: The version's record.

    Example:
        >>> model = ehrscale.Store().model("demo")
        >>> model.predict(split="held_out").columns[2:]
        ['boolean_value', 'predicted_boolean_value', 'predicted_boolean_probability']
    """

    def __init__(self, parts: Parts, manifest: PipelineManifest) -> None:
        if manifest.model is None:
            raise StoreError(
                f"{manifest.reference} has no model. Add `model: {{kind: xgboost}}` to the "
                "pipeline and run it to its end, or name another version (`ehrscale ls`)."
            )
        self.manifest = manifest
        self._parts = parts
        self._record = manifest.model
        self._target = target_for(manifest.model.label_type, manifest.model.classes)

    def __repr__(self) -> str:
        return f"<Model {self.manifest.reference}: {self._record.spec['kind']}>"

    @cached_property
    def columns(self) -> pl.DataFrame:
        """The features that the model reads, in its order, described as in `FeatureSet.columns`."""
        return self._parts.read_frame(self._record.columns)

    @property
    def metrics(self) -> dict[str, float | None]:
        """Its metrics on the held-out rows. None is undefined. Empty if no row has a label."""
        return self.manifest.held_out.metrics if self.manifest.held_out else {}

    @property
    def threshold(self) -> float:
        """The risk from which `predicted_boolean_value` is true."""
        return self._record.threshold

    @property
    def predictor(self) -> Predictor:
        """The learner's own scoring of sparse rows, before any calibration."""
        return self._scorer.predictor

    @property
    def booster(self) -> Any:
        """The `xgboost.Booster`. Give it sparse rows: to it, a dense 0 is not an empty cell.

        Raises:
            StoreError: If another learner made the model.
        """
        if not isinstance(self.predictor, BoosterPredictor):
            raise StoreError(f"{self.manifest.reference} is no XGBoost model, so has no booster.")
        return self.predictor.booster

    def features(self) -> FeatureSet:
        """Select the stored features that the model reads.

        Returns:
            Every row of the cohort, with the model's `columns` in their order.
        """
        return FeatureSet.of(self._parts, self.manifest).with_columns(self.columns)

    def predict(
        self, *, split: str | Sequence[str] | None = None, subjects: Iterable[Any] | None = None
    ) -> pl.DataFrame:
        """Predict for the rows of the version's cohort, from their stored features.

        Args:
            split: `train`, `tuning` or `held_out`, or a list of them. By default, every row.
            subjects: Only the rows of these ids.

        Returns:
            `subject_id`, `prediction_time`, the label and the prediction, sorted by subject and
            time. Boolean labels give `boolean_value`, `predicted_boolean_value` and
            `predicted_boolean_probability`. Classes give `categorical_value`,
            `predicted_categorical_value` and a `probability_CLASS` for each class. Numbers give
            `float_value` and `predicted_float_value`.
        """
        tables = self.prediction_tables(split=split, subjects=subjects)
        return pl.concat(tables).sort(ROW_KEYS, maintain_order=True)

    def prediction_tables(
        self, *, split: str | Sequence[str] | None = None, subjects: Iterable[Any] | None = None
    ) -> Iterator[pl.DataFrame]:
        """Stream what `predict` returns, for a cohort that is too large for memory.

        Args:
            split: As for `predict`.
            subjects: As for `predict`.

        Yields:
            At least one table. Each is sorted, but the stream as a whole is not.
        """
        selection = self.features().select(split=split, subjects=subjects)
        for batch in selection.at_least_one_batch():
            table = self._keys_and_labels(batch.rows).hstack(self._predictions(batch))
            yield table.sort(ROW_KEYS, maintain_order=True)

    def score(
        self,
        events: Any,
        at: Moment | Iterable[Moment],
        *,
        stay_start: Moment | Iterable[Moment] | None = None,
    ) -> pl.DataFrame:
        """Predict from events that are not in the store.

        It runs in this process, and gives exactly the predictions that a run would.

        Args:
            events: A Polars, pandas or Arrow table, or a list of dicts, as for
                `FeatureSet.compute`.
            at: One prediction time or several. Each sees only what was known by then.
            stay_start: For the window `stay`: one time, or one for each of `at`.

        Returns:
            A row for each subject and time, with the columns of `predict` but for the label.

        Raises:
            DataError: If an event cannot be read, or none has a code that the version knows.

        Example:
            >>> model = ehrscale.Store().model("demo")
            >>> events = [{"time": "1950-04-02", "code": "MEDS_BIRTH"}]
            >>> prediction = model.score(events, at="2024-03-01 12:00")
            >>> 0 < prediction["predicted_boolean_probability"].item() < 1
            True
        """
        batch = self._online.compute(events, at, stay_start)
        return batch.rows.select(ROW_KEYS).hstack(self._predictions(batch))

    def scores(self, values: csr_matrix) -> Array:
        """Score rows of features that you hold, with any calibration applied.

        Args:
            values: With the model's `columns`, as `features().to_scipy()` gives them.

        Returns:
            A risk or a number for each row, or for class labels a row of probabilities.
        """
        return self._scorer.scores(values)

    def explanation(self) -> pl.DataFrame:
        """Explain an autoencoder: what it expects of each code and window in either class.

        Returns:
            A row for each of `columns`, with its `contrast` and `element` and their parts.
            `stands_out` says whether a contrast is beyond chance. It is null for a version that
            only applies a fit, and so lacks its training rows.

        Raises:
            StoreError: If the model is no autoencoder.
        """
        explanation = self.predictor.explanation()
        if explanation is None:
            raise StoreError(
                f"{self.manifest.reference} is no autoencoder, so it has no explanation or factors "
                "of its own. For its relative risks, name the `features` to check."
            )
        table = self.columns.drop("aggregation", "empty").hstack(explanation)
        return table.with_columns(stands_out=self._standing_out)

    def relative_risks(
        self,
        features: Sequence[str] | None = None,
        *,
        by: Literal["contrast", "element"] = "contrast",
    ) -> pl.DataFrame:
        """Divide the outcome's rate where a factor is above its mean by the rate where it is not.

        Args:
            features: Names of stored features. By default, an autoencoder's leading factors.
            by: The column of the explanation that chooses those.

        Returns:
            A row for each factor, counted in the held-out rows: the mean (`above`), the rows and
            cases on either side, the `fewest_subjects` in any of those four cells, and the
            `relative_risk` with the `low` and `high` ends of its 95% interval.

        Raises:
            StoreError: If there are no held-out rows with boolean labels.
            SpecError: If a feature is unknown.
        """
        cohort = self.manifest.cohort
        if not (cohort and cohort.splits["held_out"].labelled and self._target.predicts_risk):
            raise StoreError("Relative risks need held-out rows whose labels are true or false.")
        if by not in ("contrast", "element"):
            raise SpecError(unknown_name_message("explanation", by, ["contrast", "element"]))
        if features is None:
            columns = self.columns
            factors = pathway_factors(self.explanation(), by)
        else:
            columns = self._stored_columns([features] if isinstance(features, str) else features)
            # A factor is a sum of columns, and here each column is a factor by itself.
            factors = columns.with_columns(places=pl.concat_list(pl.int_range(pl.len())))

        def batches() -> Iterator[FeatureBatch]:
            matrix = StoredMatrix(self._parts, self.manifest.features, columns)
            return matrix.batches(labelled_rows(self._parts, cohort, "held_out"), _BATCH_ROWS)

        return count_risks(factors, columns["empty"].to_numpy(), batches)

    @cached_property
    def _online(self) -> OnlineFeatures:
        return OnlineFeatures(self._parts, self.manifest, self.columns)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._parts, self._record, cpu_limit())

    @cached_property
    def _standing_out(self) -> pl.Series:
        if self.manifest.origin or not self.manifest.cohort:
            return pl.Series([None] * len(self.columns), dtype=pl.Boolean)
        matrix = StoredMatrix(self._parts, self.manifest.features, self.columns)
        training = labelled_rows(self._parts, self.manifest.cohort, "train")
        return pl.Series(significant_columns(matrix, training, self.predictor.inputs))

    def _stored_columns(self, names: Iterable[str]) -> pl.DataFrame:
        """The named features, whether or not the model reads them, in their stored order."""
        names = list(names)
        stored = FeatureSet.of(self._parts, self.manifest).columns
        columns = stored.filter(pl.col("name").is_in(names))
        missing = sorted(set(names) - set(columns["name"]))
        if missing:
            raise SpecError(unknown_name_message("feature", missing[0], stored["name"].to_list()))
        return columns

    def _keys_and_labels(self, rows: pl.DataFrame) -> pl.DataFrame:
        label = pl.col("label") if "label" in rows else pl.lit(None, self._target.label_dtype)
        return rows.select(*ROW_KEYS, label.alias(self._target.label_column))

    def _predictions(self, batch: FeatureBatch) -> pl.DataFrame:
        scores = self._scorer.scores(batch.values)
        return pl.DataFrame(self._target.predictions(scores, self.threshold))
