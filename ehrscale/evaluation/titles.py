"""What the metrics are called, and how summaries and reports group them."""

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
# The metrics that mean something only for scores that are probabilities.
RISK_METRICS = ("brier", "calibration_slope", "observed_over_expected")
THRESHOLD_METRICS = ("accuracy", "sensitivity", "specificity", "precision", "f1", "mcc")


def title(metric: str) -> str:
    """Name a metric at the start of a line.

    Args:
        metric: A key of `TITLES`.

    Returns:
        Its title with a capital, such as `Brier score`.
    """
    return TITLES[metric][0].upper() + TITLES[metric][1:]
