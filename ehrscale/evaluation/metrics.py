"""Metrics of held-out predictions, with bootstrap intervals by subject.

The bootstrap gives each subject a Poisson weight that depends only on its id and on the number of
the resample. So resamples are paired across models and folds, and a difference has an interval.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
lazy from scipy.special import expit

from ehrscale.core.subjects import subject_hashes
from ehrscale.evaluation.titles import RISK_METRICS
from ehrscale.kernels.jit import Array
from ehrscale.kernels.ranking import POISSON_WEIGHTS, resampled_sums
from ehrscale.models.calibration import logits, recalibration
from ehrscale.models.targets import BooleanTarget, ClassTarget, NumberTarget, Target
from ehrscale.store.results import Evaluation

# By metric: its value on the rows as they are, and then in each resample. NaN is undefined.
Replicates = dict[str, Array]

_BEST_AT_ONE = ("calibration_slope", "observed_over_expected")
_LOWER_IS_BETTER = ("brier", "rmse", "mae")

_LEAST_LOGIT_SPREAD = 0.01  # Risks that are all but equal have no calibration slope.
_BOOTSTRAP_SEED = 2**40  # No split or fold takes it, so the weights are independent of them.


def as_higher_is_better(metric: str, values: Array) -> Array:
    """Turn a metric's values so that higher is better.

    Args:
        metric: A key of `TITLES`.
        values: Of any shape.

    Returns:
        Errors negated, ratios as minus their distance from 1, and other values as they are.
    """
    if metric in _BEST_AT_ONE:
        return np.asarray(-np.abs(values - 1))
    return -values if metric in _LOWER_IS_BETTER else values


def resamples_for(rows: int) -> int:
    """Choose how many resamples to draw.

    Args:
        rows: How many rows each resample goes through.

    Returns:
        1,000, or 200 for many rows, to bound the time.
    """
    return 1000 if rows <= 20_000 else 200


def class_counts(target: Target, rows: pl.DataFrame) -> dict[str, int]:
    """Count the rows with each label.

    Args:
        target: Classes that it does not know are not counted.
        rows: With `label`.

    Returns:
        By class, or by `false` and `true`. Empty for numbers.
    """
    labels = target.encode(rows["label"])
    return {name: int((labels == i).sum()) for i, name in enumerate(target.class_names)}


def bootstrap_metrics(
    target: Target, rows: pl.DataFrame, scores: Array, threshold: float, resamples: int
) -> Replicates:
    """Compute each of a target's metrics, on the rows and on resamples of their subjects.

    Args:
        target: What the scores predict.
        rows: With `subject_id` and `label`.
        scores: Those of the rows, flat or with a row for each.
        threshold: The risk from which a prediction is true. Only boolean labels use it.
        resamples: How many to draw. With 0, each array holds only the metric itself.

    Returns:
        An array of `1 + resamples` values for each of `target.metrics`.
    """
    bootstrap = _Bootstrap(subject_hashes(rows["subject_id"], _BOOTSTRAP_SEED), resamples)
    labels = target.encode(rows["label"])
    scores = target.shape_scores(np.asarray(scores, np.float64))
    with np.errstate(all="ignore"):  # An undefined metric is NaN.
        return _METRICS[type(target)](bootstrap, labels, scores, threshold)


def without_risk_metrics(replicates: Replicates) -> Replicates:
    """Withhold what means nothing for scores that rank rows but are no probabilities.

    Args:
        replicates: Of boolean labels.

    Returns:
        A copy in which `RISK_METRICS` are NaN.
    """
    return replicates | {name: np.full_like(replicates[name], np.nan) for name in RISK_METRICS}


def mean_over_folds(folds: Sequence[Replicates]) -> Replicates:
    """Average the metrics of several folds, resample by resample.

    Args:
        folds: At least one, all with the same metrics and resamples.

    Returns:
        The means over the folds in which each value is defined.
    """
    means = {}
    for name in folds[0]:
        values = np.array([fold[name] for fold in folds])
        # `np.nanmean` warns of a metric that no fold has, and threads cannot safely hide that.
        with np.errstate(invalid="ignore"):
            means[name] = np.nansum(values, axis=0) / (~np.isnan(values)).sum(axis=0)
    return means


def to_evaluation(replicates: Mapping[str, Array], rows: int, counts: dict[str, int]) -> Evaluation:
    """Reduce replicates to each metric's value and its 95% percentile interval.

    Args:
        replicates: As `bootstrap_metrics` gives them, or differences or means of such.
        rows: How many rows they came from.
        counts: How many of those have each label.

    Returns:
        An evaluation with only these. A metric that is undefined has no interval.
    """
    metrics: dict[str, float | None] = {}
    intervals = {}
    for name, values in replicates.items():
        if not np.isfinite(values[0]):
            metrics[name] = None
            continue
        metrics[name] = float(values[0])
        with warnings.catch_warnings(action="ignore"):  # NumPy warns if no resample has it.
            ends = np.nanpercentile(values[1:], [2.5, 97.5])
        if np.isfinite(ends).all():
            intervals[name] = tuple(ends)
    return Evaluation(rows=rows, class_counts=counts, metrics=metrics, intervals=intervals)


@dataclass(frozen=True)
class _Totals:
    """What one pass over the rows gives. Each array has a value for each replicate."""

    auroc: Array
    auprc: Array
    rows: Array
    sums: dict[str, Array]


@dataclass(frozen=True)
class _Bootstrap:
    """Resamples of some rows, by subject."""

    subject_hashes: Array
    resamples: int

    def totals(self, is_positive: Array, scores: Array, **terms: Array) -> _Totals:
        """Rank the rows by score, and sum each term, under the weights of every resample."""
        order = np.argsort(-scores, kind="stable")
        is_last_of_tie = np.diff(scores[order], append=np.inf) != 0
        table = np.column_stack([np.ones(len(order)), *terms.values()])[order]
        auroc, auprc, rows, *sums = resampled_sums(
            is_positive[order],
            is_last_of_tie,
            self.subject_hashes[order],
            table,
            POISSON_WEIGHTS,
            self.resamples,
        ).T
        return _Totals(auroc, auprc, rows, dict(zip(terms, sums, strict=True)))


def _boolean_metrics(
    bootstrap: _Bootstrap, labels: Array, risks: Array, threshold: float
) -> Replicates:
    is_positive = labels == 1
    is_alert = risks >= threshold
    slope, newton_terms = _calibration_slope(risks, is_positive)
    totals = bootstrap.totals(
        is_positive,
        risks,
        cases=is_positive,
        true_positives=is_alert & is_positive,
        false_positives=is_alert & ~is_positive,
        squared_error=(risks - is_positive) ** 2,
        expected=risks,
        **newton_terms,
    )
    sums = totals.sums
    n = totals.rows
    cases = sums["cases"]
    tp = sums["true_positives"]
    fp = sums["false_positives"]
    fn = cases - tp
    tn = n - cases - fp
    margins = np.sqrt((tp + fp) * cases * (n - cases) * (tn + fn))
    mcc = (tp * tn - fp * fn) / np.maximum(margins, 1)
    return {
        "auroc": totals.auroc,
        "auprc": totals.auprc,
        "accuracy": (tp + tn) / n,
        "sensitivity": tp / cases,
        "specificity": tn / (n - cases),
        "precision": tp / (tp + fp),
        "f1": np.where(cases > 0, 2 * tp / (tp + fp + cases), np.nan),
        "mcc": np.where(np.isnan(totals.auroc), np.nan, mcc),
        "brier": sums["squared_error"] / n,
        "calibration_slope": slope + _newton_step(**{name: sums[name] for name in newton_terms}),
        "observed_over_expected": cases / sums["expected"],
    }


def _calibration_slope(risks: Array, is_positive: Array) -> tuple[float, dict[str, Array]]:
    """Regress the labels on the log odds of the risks.

    A resample's slope is one Newton step from that of all rows, which spares fitting it again.

    Returns:
        The slope, and each row's terms of the gradient (g) and the information matrix (h), in
        which 0 is the intercept and 1 the slope.
    """
    logit = logits(risks)
    slope, intercept = recalibration(logit, is_positive)
    if len(logit) and logit.std() < _LEAST_LOGIT_SPREAD:
        slope = np.nan
    fitted = expit(intercept + slope * logit)
    residual = is_positive - fitted
    variance = fitted * (1 - fitted)
    return slope, {
        "g0": residual,
        "g1": residual * logit,
        "h00": variance,
        "h01": variance * logit,
        "h11": variance * logit**2,
    }


def _newton_step(g0: Array, g1: Array, h00: Array, h01: Array, h11: Array) -> Array:
    """The change in the slope."""
    return np.asarray((h00 * g1 - h01 * g0) / (h00 * h11 - h01**2))


def _class_metrics(
    bootstrap: _Bootstrap, labels: Array, probabilities: Array, threshold: float
) -> Replicates:
    """The areas are of each class against the rest, averaged over the classes that have one."""
    is_right = probabilities.argmax(axis=1) == labels
    by_class = [
        bootstrap.totals(labels == i, column, right=is_right)
        for i, column in enumerate(probabilities.T)
    ]
    areas = np.array([[totals.auroc, totals.auprc] for totals in by_class])
    auroc, auprc = np.nansum(areas, axis=0) / np.isfinite(areas).sum(axis=0)
    accuracy = by_class[0].sums["right"] / by_class[0].rows
    return {"auroc": auroc, "auprc": auprc, "accuracy": accuracy}


def _number_metrics(
    bootstrap: _Bootstrap, labels: Array, predicted: Array, threshold: float
) -> Replicates:
    errors = labels - predicted
    # Measuring from the first label, if there is one, keeps the variance of large labels exact.
    shifted = labels - labels[0] if len(labels) else labels
    totals = bootstrap.totals(
        labels > 0,  # Any labels would do, since the areas go unused.
        predicted,
        squared_error=errors**2,
        absolute_error=np.abs(errors),
        label=shifted,
        squared_label=shifted**2,
    )
    sums = totals.sums
    total_squares = sums["squared_label"] - sums["label"] ** 2 / totals.rows
    return {
        "rmse": np.sqrt(sums["squared_error"] / totals.rows),
        "mae": sums["absolute_error"] / totals.rows,
        "r2": 1 - sums["squared_error"] / total_squares,
    }


_METRICS: dict[type[Target], Callable[[_Bootstrap, Array, Array, float], Replicates]] = {
    BooleanTarget: _boolean_metrics,
    ClassTarget: _class_metrics,
    NumberTarget: _number_metrics,
}
