"""A model's held-out rows and their scores, which the plots and the subgroups are made from."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.kernels.jit import Array
from ehrscale.models.targets import Target, target_for
from ehrscale.pipeline.summary import Summary
from ehrscale.query.model import Model
from ehrscale.report.disclosure import Disclosure, without_threshold_metrics
from ehrscale.report.sample import PARTITION
from ehrscale.store.matrix import StoredMatrix
from ehrscale.store.parts import Parts
from ehrscale.store.results import Evaluation

_BATCH_ROWS = 8192


@dataclass(frozen=True)
class HeldOutPredictions:
    """What a model predicts for its held-out rows.

    Attributes:
        rows: As `sample_rows` gives them. In a very large cohort they are a sample.
        scores: The model's calibrated scores for those rows.
        target: What the model predicts.
        threshold: The risk from which a prediction is a flag.
        evaluation: The stored metrics, which are of all held-out rows.
    """

    rows: pl.DataFrame
    scores: Array
    target: Target
    threshold: float
    evaluation: Evaluation

    @classmethod
    def of(cls, parts: Parts, model: Model, rows: pl.DataFrame) -> HeldOutPredictions:
        """Score held-out rows from their stored features.

        Args:
            parts: Reads the features.
            model: One that has been evaluated.
            rows: At least one, as `sample_rows` gives them.

        Returns:
            The rows with their scores.
        """
        manifest = model.manifest
        assert manifest.model
        assert manifest.held_out
        matrix = StoredMatrix(parts, manifest.features, model.columns)
        by_partition = [(frame[PARTITION][0], frame) for frame in rows.partition_by(PARTITION)]
        batches = matrix.batches(by_partition, _BATCH_ROWS)
        scores = np.concatenate([model.scores(batch.values) for batch in batches])
        target = target_for(manifest.model.label_type, manifest.model.classes)
        return cls(rows, scores, target, model.threshold, manifest.held_out)

    @property
    def sample_note(self) -> str:
        """A sentence to append, with its leading space, if the rows are a sample. Else empty."""
        if len(self.rows) < self.evaluation.rows:
            return f" This is a sample of {len(self.rows):,} of them."
        return ""

    def disclosed_evaluation(self, disclosure: Disclosure) -> Summary:
        """Give the part of the evaluation that a page may show.

        Args:
            disclosure: Applied to the cells of the confusion matrix.

        Returns:
            The evaluation as plain data, less the metrics that would reveal a small count.
        """
        evaluation = self.evaluation.model_dump()
        if disclosure.has_small_cell(self.rows, self.scores, self.threshold, self.target.classes):
            return without_threshold_metrics(evaluation)
        return evaluation
