"""Metrics of held-out predictions, with bootstrap intervals by subject."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl
from scipy.special import expit

from ehrscale.core.subjects import subject_hashes
from ehrscale.kernels.jit import Array
from ehrscale.kernels.ranking import WEIGHTS, resampled_sums
from ehrscale.models.calibration import logits, recalibration
from ehrscale.models.targets import target_for
from ehrscale.store.manifest import Evaluation

# By metric: its value, and then its value in each resample. NaN is undefined.
Replicates = dict[str, Array]

TITLES = {
    "auroc": "AUROC",
    "auprc": "AUPRC",
    "accuracy": "accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "precision": "precision",
    "f1": "F1",
    "mcc": "MCC",
    "brier": "Brier score",
    "calibration_slope": "calibration slope",
    "observed_over_expected": "observed/expected",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
}
OF_RISKS = ("brier", "calibration_slope", "observed_over_expected")
AT_A_THRESHOLD = ("accuracy", "sensitivity", "specificity", "precision", "f1", "mcc")
_LEAST_SPREAD = 0.01  # Of log odds. Risks that are all but equal have no calibration slope.


def title(metric: str) -> str:
    """Its name at the start of a line."""
    return TITLES[metric][0].upper() + TITLES[metric][1:]


def goodness(metric: str, values: Array) -> Array:
    """The values, turned so that higher is better."""
    if metric in OF_RISKS[1:]:
        return np.asarray(-np.abs(values - 1))
    return -values if metric in ("brier", "rmse", "mae") else values


def resamples_for(rows: int) -> int:
    return 1000 if rows <= 20_000 else 200


def class_counts(target: Any, rows: pl.DataFrame) -> dict[str, int]:
    labels = target.encode(rows["label"])
    names = target_for(target.label_type, target.classes).class_names
    return {name: int((labels == i).sum()) for i, name in enumerate(names)}


def summarised(found: Mapping[str, Array], rows: int, counts: dict[str, int]) -> Evaluation:
    metrics = {name: float(v[0]) if np.isfinite(v[0]) else None for name, v in found.items()}
    with warnings.catch_warnings(action="ignore"):  # NumPy's, of resamples with one class.
        ends = {name: np.nanpercentile(v[1:], [2.5, 97.5]) for name, v in found.items()}
    intervals = {
        n: tuple(e) for n, e in ends.items() if metrics[n] is not None and np.isfinite(e).all()
    }
    return Evaluation(rows=rows, class_counts=counts, metrics=metrics, intervals=intervals)


def replicate(
    target: Any, rows: pl.DataFrame, scores: Array, threshold: float, resamples: int
) -> Replicates:
    labels, scores = target.encode(rows["label"]), np.asarray(scores, np.float64)
    # No split or fold takes this seed, so the weights are independent of them.
    keys = subject_hashes(rows["subject_id"], 2**40)

    def sums(positive: Array, ranked: Array, *terms: Array) -> Array:
        order = np.argsort(-ranked, kind="stable")
        ends_tie = np.diff(ranked[order], append=np.inf) != 0
        table = np.column_stack([np.ones(len(order)), *terms])[order]
        return resampled_sums(positive[order], ends_tie, keys[order], table, WEIGHTS, resamples).T

    with np.errstate(all="ignore"):
        if target.label_type == "boolean":
            return _of_risks(sums, labels == 1, scores, threshold)
        if target.label_type == "number":
            errors, centred = labels - scores, labels - labels[:1].sum()
            *_, n, squared, absolute, y, yy = sums(
                labels > 0, scores, errors**2, np.abs(errors), centred, centred**2
            )
            r2 = 1 - squared / (yy - y**2 / n)
            return {"rmse": np.sqrt(squared / n), "mae": absolute / n, "r2": r2}
        scores = scores.reshape(-1, len(target.classes))
        is_right = scores.argmax(axis=1) == labels
        each = np.array([sums(labels == i, own, is_right) for i, own in enumerate(scores.T)])
        auroc, auprc = np.nansum(each[:, :2], axis=0) / np.isfinite(each[:, :2]).sum(axis=0)
        return {"auroc": auroc, "auprc": auprc, "accuracy": each[0, 3] / each[0, 2]}


def _of_risks(
    sums: Callable[..., Array], positive: Array, risks: Array, threshold: float
) -> Replicates:
    alert, logit = risks >= threshold, logits(risks)
    slope, intercept = recalibration(logit, positive)
    if len(logit) and logit.std() < _LEAST_SPREAD:
        slope = np.nan
    fitted = expit(intercept + slope * logit)
    miss, spread = positive - fitted, fitted * (1 - fitted)
    auroc, auprc, n, cases, tp, fp, squared, expected, *newton = sums(
        positive,
        risks,
        *(positive, alert & positive, alert & ~positive, (risks - positive) ** 2, risks),
        *(miss, miss * logit, spread, spread * logit, spread * logit**2),
    )
    fn, tn = cases - tp, n - cases - fp
    # A resample's slope is one Newton step from that of all rows, which spares refitting it.
    g0, g1, h00, h01, h11 = newton
    margins = np.sqrt((tp + fp) * cases * (n - cases) * (tn + fn))
    return {
        "auroc": auroc,
        "auprc": auprc,
        "accuracy": (tp + tn) / n,
        "sensitivity": tp / cases,
        "specificity": tn / (n - cases),
        "precision": tp / (tp + fp),
        "f1": np.where(cases > 0, 2 * tp / (tp + fp + cases), np.nan),
        "mcc": np.where(np.isnan(auroc), np.nan, (tp * tn - fp * fn) / np.maximum(margins, 1)),
        "brier": squared / n,
        "calibration_slope": slope + (h00 * g1 - h01 * g0) / (h00 * h11 - h01**2),
        "observed_over_expected": cases / expected,
    }
