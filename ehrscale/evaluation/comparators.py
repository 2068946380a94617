"""What a model has to beat: an existing score, and for repeated predictions the elapsed time."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.evaluation.alerts import elapsed_hours
from ehrscale.evaluation.metrics import Replicates, bootstrap_metrics, without_risk_metrics
from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import best_threshold
from ehrscale.models.targets import BooleanTarget

ELAPSED = "elapsed time"
_ELAPSED_BINS = 20
_ABOVE_EVERY_RISK = 2


@dataclass(frozen=True)
class Comparator:
    """Another score's values for held-out rows with boolean labels.

    Attributes:
        has_score: For each held-out row, whether it has this score.
        scores: Those of the rows that have one.
        threshold: The score from which it alerts. It comes from training rows.
        are_risks: Whether the scores lie from 0 to 1, and so are read as probabilities.
    """

    has_score: Array
    scores: Array
    threshold: float
    are_risks: bool

    @classmethod
    def of_attribute(cls, name: str, training: pl.DataFrame, rows: pl.DataFrame) -> Comparator:
        """Take a score from an attribute of the cohort, with the threshold of Youden's index.

        Args:
            name: The attribute's column.
            training: The rows that choose the threshold.
            rows: The held-out rows.

        Returns:
            A comparator that only the rows with a value have.

        Raises:
            DataError: If some value of the attribute is no number.
        """
        training_scores = as_scores(training[name])
        is_scored = ~np.isnan(training_scores)
        training_scores = training_scores[is_scored]
        training_labels = training["label"].to_numpy()[is_scored]
        threshold = best_threshold("youden", training_scores, training_labels)

        scores = as_scores(rows[name])
        has_score = ~np.isnan(scores)
        all_scores = np.concatenate([training_scores, scores[has_score]])
        are_risks = bool(((all_scores >= 0) & (all_scores <= 1)).all())
        return cls(has_score, scores[has_score], threshold, are_risks)

    @classmethod
    def of_elapsed_time(
        cls, training: pl.DataFrame, rows: pl.DataFrame, alert_share: float
    ) -> Comparator:
        """Score each row by the outcome's rate at the same hour of a stay.

        Args:
            training: The rows that give the rates.
            rows: The held-out rows.
            alert_share: The share of training rows on which it is to alert, such as the model's.

        Returns:
            A comparator that every row has.
        """
        hours = elapsed_hours(training)
        edges = np.unique(np.quantile(hours, np.linspace(0, 1, _ELAPSED_BINS + 1)[1:]))
        bins = np.searchsorted(edges, hours)
        sizes = np.maximum(np.bincount(bins), 1)
        rates = np.bincount(bins, training["label"].to_numpy()) / sizes
        # An empty bin has a mean of 0, and interpolation needs centres that ascend.
        centres = np.maximum.accumulate(np.bincount(bins, hours) / sizes)
        threshold: float = _ABOVE_EVERY_RISK
        if alert_share:
            threshold = np.quantile(np.interp(hours, centres, rates), 1 - alert_share)
        scores = np.interp(elapsed_hours(rows), centres, rates)
        return cls(np.ones(len(rows), np.bool_), scores, threshold, are_risks=True)

    def bootstrap_metrics(self, rows: pl.DataFrame, resamples: int) -> Replicates:
        """Compute its metrics, as `metrics.bootstrap_metrics` does a model's.

        Args:
            rows: All held-out rows. Those that lack a score are left out.
            resamples: How many to draw.

        Returns:
            Every boolean metric. Those of calibration are NaN unless the scores are risks.
        """
        rows = rows.filter(self.has_score)
        replicates = bootstrap_metrics(
            BooleanTarget(), rows, self.scores, self.threshold, resamples
        )
        return replicates if self.are_risks else without_risk_metrics(replicates)


def as_scores(cells: pl.Series) -> Array:
    """Read an attribute as numbers.

    Args:
        cells: Text, with either decimal mark.

    Returns:
        A float for each cell, and NaN for an empty one.

    Raises:
        DataError: If some cell is no number.
    """
    numbers = cells.str.replace(",", ".").cast(pl.Float64, strict=False)
    if numbers.count() < cells.count():
        raise DataError(
            f"comparators: {cells.count() - numbers.count():,} values of the attribute "
            f"'{cells.name}' are no numbers. Recode them, or name another attribute."
        )
    return numbers.to_numpy()
