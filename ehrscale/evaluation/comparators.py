"""What a model has to beat: an existing score, and for repeated predictions the clock."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.evaluation.alerts import elapsed_hours
from ehrscale.evaluation.metrics import OF_RISKS, Replicates, replicate
from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import best_threshold
from ehrscale.models.targets import BooleanTarget

ELAPSED = "elapsed time"
_BOOLEAN = BooleanTarget()
_BINS = 20


@dataclass(frozen=True)
class Comparator:
    """Scores for some held-out rows. Its threshold comes from training rows."""

    has_score: Array
    scores: Array
    threshold: float
    are_risks: bool

    @classmethod
    def of_attribute(cls, name: str, training: pl.DataFrame, rows: pl.DataFrame) -> "Comparator":
        known, scores = as_scores(training[name]), as_scores(rows[name])
        has_known, has_score = ~np.isnan(known), ~np.isnan(scores)
        known = known[has_known]
        threshold = best_threshold("youden", known, training["label"].to_numpy()[has_known])
        every = np.concatenate([known, scores[has_score]])
        are_risks = bool(((every >= 0) & (every <= 1)).all())
        return cls(has_score, scores[has_score], threshold, are_risks)

    @classmethod
    def of_elapsed_time(
        cls, training: pl.DataFrame, rows: pl.DataFrame, alert_share: float
    ) -> "Comparator":
        """The risk at each stage of a stay, alerting as often as the model does in training."""
        hours = elapsed_hours(training)
        edges = np.unique(np.quantile(hours, np.linspace(0, 1, _BINS + 1)[1:]))
        stage = np.searchsorted(edges, hours)
        sizes = np.maximum(np.bincount(stage), 1)
        rates = np.bincount(stage, training["label"].to_numpy()) / sizes
        centres = np.maximum.accumulate(np.bincount(stage, hours) / sizes)
        threshold = np.quantile(np.interp(hours, centres, rates), 1 - alert_share)
        scores = np.interp(elapsed_hours(rows), centres, rates)
        return cls(np.ones(len(rows), np.bool_), scores, threshold if alert_share else 2, True)

    def replicate(self, rows: pl.DataFrame, resamples: int) -> Replicates:
        rows = rows.filter(self.has_score)
        found = replicate(_BOOLEAN, rows, self.scores, self.threshold, resamples)
        return {
            n: v if self.are_risks or n not in OF_RISKS else v * np.nan for n, v in found.items()
        }


def as_scores(cells: pl.Series) -> Array:
    numbers = cells.str.replace(",", ".").cast(pl.Float64, strict=False)
    if numbers.count() < cells.count():
        raise DataError(
            f"comparators: {cells.count() - numbers.count():,} values of the attribute "
            f"'{cells.name}' are no numbers. Recode them, or name another attribute."
        )
    return numbers.to_numpy()
