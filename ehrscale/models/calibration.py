"""From a model's scores to risks and to alerts. Both are fitted on rows that it has not seen."""

from typing import Literal

import numpy as np
from scipy.special import expit, logit

from ehrscale.kernels.jit import Array

Method = Literal["sigmoid", "isotonic"]
Optimum = Literal["youden", "f1", "gini"]
# A slope and an intercept, or the corners `x` and `y` of a rising line.
Calibration = dict[str, list[float]]

_NEWTON_STEPS = 50


def logits(risks: Array) -> Array:
    return np.asarray(logit(np.clip(risks.astype(np.float64), 1e-7, 1 - 1e-7)))


def recalibration(logit: Array, target: Array) -> tuple[float, float]:
    """The slope and intercept of a logistic regression, or NaN where it has no solution."""
    design, weights = np.column_stack([logit, np.ones(len(logit))]), np.zeros(2)
    for _ in range(_NEWTON_STEPS):
        fitted = expit(design @ weights)
        curvature = design.T @ (design * (fitted * (1 - fitted))[:, None])
        if not np.linalg.det(curvature) > 1e-12:
            break
        step = np.linalg.solve(curvature, design.T @ (target - fitted))
        weights += step
        if np.abs(step).max() < 1e-8:
            return weights[0], weights[1]
    return np.nan, np.nan


def fit_calibration(method: Method, scores: Array, positive: Array) -> Calibration:
    # Platt's targets, which keep a few cases from giving a risk of 0 or 1.
    target = np.where(positive, 1 - 1 / (positive.sum() + 2), 1 / ((~positive).sum() + 2))
    if method == "sigmoid":
        slope, intercept = recalibration(logits(scores), target)
        if slope > 0:
            return {"sigmoid": [slope, intercept]}
        # Scores that tell nothing here keep their order, about the rate of the outcome.
        return {"sigmoid": [1e-3, float(logit(target.mean()))]}
    from sklearn.isotonic import IsotonicRegression

    line = IsotonicRegression().fit(scores.astype(np.float64), target)
    return {"x": line.X_thresholds_.tolist(), "y": line.y_thresholds_.tolist()}


def calibrated(scores: Array, calibration: Calibration) -> Array:
    if "sigmoid" in calibration:
        slope, intercept = calibration["sigmoid"]
        return np.asarray(expit(intercept + slope * logits(scores)), np.float32)
    return np.interp(scores, calibration["x"], calibration["y"]).astype(np.float32)


def best_threshold(optimum: Optimum, scores: Array, positive: Array) -> float:
    """Midway below the lowest score that alerts, at the best F1, Youden's index or purity."""
    distinct, rank = np.unique(scores.astype(np.float64), return_inverse=True)
    if not len(distinct):
        return np.inf
    hits, alerts = (np.bincount(rank, own)[::-1].cumsum()[::-1] for own in (positive, None))
    cases, others = hits[0], alerts[0] - hits[0]
    if optimum == "gini":
        if len(distinct) == 1:
            return 0.0 if cases > others else 1.0
        above, rest = (hits[1:], alerts[1:]), (cases - hits[1:], alerts[0] - alerts[1:])
        impurity = sum(own * (rows - own) / rows for own, rows in (above, rest))
        best = int(np.round(impurity, 9).argmin())
        return float(distinct[best : best + 2].mean())
    merit = hits / (alerts + cases) if optimum == "f1" else hits * others - (alerts - hits) * cases
    best = int(merit.argmax())
    return float(distinct[max(best - 1, 0) : best + 1].mean())
