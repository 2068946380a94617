"""From a model's scores to risks and to alerts. Both are fitted on rows that it has not seen.

scikit-learn is imported inside the functions that fit, so that scoring never waits for it.
"""

from typing import Literal

import numpy as np
lazy from scipy.special import expit, logit
lazy from sklearn.isotonic import IsotonicRegression
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.metrics import confusion_matrix_at_thresholds

from ehrscale.kernels.jit import Array

CalibrationMethod = Literal["sigmoid", "isotonic"]
ThresholdCriterion = Literal["youden", "f1", "gini"]
# Under `sigmoid`, a slope and an intercept. Or under `x` and `y`, the corners of a rising line.
Calibration = dict[str, list[float]]

_SMALLEST_RISK = 1e-7
_ROUNDING_NOISE = 1e-6  # Log-odds that vary less than this come from one risk in float32.

_TOLERANCE = 1e-12
_NEARLY_FLAT_SLOPE = 1e-3


def logits(risks: Array) -> Array:
    """Turn risks into log-odds.

    Args:
        risks: Between 0 and 1. The ends are moved in a little.

    Returns:
        Finite numbers, in float64.
    """
    return np.asarray(logit(np.clip(risks.astype(np.float64), _SMALLEST_RISK, 1 - _SMALLEST_RISK)))


def recalibration(log_odds: Array, outcomes: Array) -> tuple[float, float]:
    """Fit an unpenalised logistic regression of outcomes on predicted log-odds.

    Args:
        log_odds: One for each row.
        outcomes: True or false, or a probability that stands for the outcome.

    Returns:
        The slope and the intercept. Both are NaN if there is no finite solution: if the log-odds
        are all alike, or separate the outcomes, or if only one outcome occurs.
    """
    outcomes = outcomes.astype(np.float64)
    # A row with a probability counts in part as a case, and in part as a control.
    is_case = outcomes > 0
    is_control = outcomes < 1
    cases = log_odds[is_case]
    controls = log_odds[is_control]
    if not _overlap(cases, controls) or log_odds.std() < _ROUNDING_NOISE:
        return np.nan, np.nan

    # Log-odds are standardised, so that the tolerance means the same for any scores.
    mean = log_odds.mean()
    spread = log_odds.std()
    if abs(np.mean((log_odds - mean) / spread * outcomes)) < _TOLERANCE:
        # They are uncorrelated. The solver might start at the answer, and then warns.
        return 0.0, float(logit(outcomes.mean()))

    model = LogisticRegression(alpha=0, solver="newton-cholesky", tol=_TOLERANCE).fit(
        (np.concatenate([cases, controls])[:, None] - mean) / spread,
        np.repeat([1, 0], [len(cases), len(controls)]),
        sample_weight=np.concatenate([outcomes[is_case], 1 - outcomes[is_control]]),
    )
    slope = float(model.coef_[0, 0] / spread)
    return slope, float(model.intercept_[0] - slope * mean)


def fit_calibration(method: CalibrationMethod, scores: Array, positive: Array) -> Calibration:
    """Learn a rising map from scores to risks.

    Args:
        method: Platt's scaling (`sigmoid`) or isotonic regression.
        scores: Between 0 and 1, one for each row.
        positive: Whether each row has the outcome.

    Returns:
        Plain numbers, which a manifest can hold and `calibrated` applies.
    """
    # Platt's smoothed outcomes keep a few cases from giving a risk of 0 or 1.
    outcomes = np.where(positive, 1 - 1 / (positive.sum() + 2), 1 / ((~positive).sum() + 2))
    if method == "sigmoid":
        slope, intercept = recalibration(logits(scores), outcomes)
        if slope > 0:
            return {"sigmoid": [slope, intercept]}
        # These scores tell nothing. They keep their order, and stay near the outcome's rate.
        return {"sigmoid": [_NEARLY_FLAT_SLOPE, float(logit(outcomes.mean()))]}

    line = IsotonicRegression().fit(scores.astype(np.float64), outcomes)
    return {"x": line.X_thresholds_.tolist(), "y": line.y_thresholds_.tolist()}


def calibrated(scores: Array, calibration: Calibration) -> Array:
    """Apply a calibration.

    Args:
        scores: Of the model that it was fitted to.
        calibration: From `fit_calibration`.

    Returns:
        A risk for each score, in float32.
    """
    if "sigmoid" in calibration:
        slope, intercept = calibration["sigmoid"]
        return np.asarray(expit(intercept + slope * logits(scores)), np.float32)
    return np.interp(scores, calibration["x"], calibration["y"]).astype(np.float32)


def best_threshold(criterion: ThresholdCriterion, scores: Array, positive: Array) -> float:
    """Choose the score from which a row alerts. Of equally good thresholds, the lowest wins.

    Args:
        criterion: The greatest Youden's index, the greatest F1, or the least Gini impurity.
        scores: One for each row, on any scale on which higher means riskier.
        positive: Whether each row has the outcome.

    Returns:
        The point midway between the lowest score that alerts and the next one down. If every
        row alerts it is the lowest score, and with no rows it is infinite.
    """
    if not len(scores):
        return np.inf

    # A comparator's scores may be infinite, which scikit-learn refuses.
    finite = np.nan_to_num(scores.astype(np.float64))
    curves = confusion_matrix_at_thresholds(positive, finite, pos_label=True)
    # Reversed, the thresholds rise, and at the first every row alerts.
    tn, fp, fn, tp, thresholds = (curve[::-1] for curve in curves)
    cases, controls = tp[0], fp[0]
    if criterion == "youden":
        # The index times both class sizes is a whole number, so ties are exact.
        best = (tp * controls - fp * cases).argmax()
    elif criterion == "f1":
        best = (tp / (tp + fp + cases)).argmax()
    elif len(thresholds) == 1:
        return 0.0 if cases > controls else 1.0  # No cut divides the rows, so the majority decides.
    else:
        impurity = _gini(tp[1:], fp[1:]) + _gini(fn[1:], tn[1:])
        best = 1 + np.round(impurity, 9).argmin()
    return float(thresholds[max(best - 1, 0) : best + 1].mean())


def _overlap(cases: Array, controls: Array) -> bool:
    """Whether neither group lies wholly at or above the other."""
    if not (len(cases) and len(controls)):
        return False
    return bool(cases.min() < controls.max() and controls.min() < cases.max())


def _gini(cases: Array, controls: Array) -> Array:
    """Half the Gini impurity of a group, times its size."""
    return np.asarray(cases * controls / (cases + controls))
