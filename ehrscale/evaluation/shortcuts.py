"""What calendar time, length of history and number of events predict by themselves.

None of them says anything of a patient's condition. Where one does about as well as the model,
the way in which the cohort was chosen may be what predicts.
"""

import numpy as np
import polars as pl

from ehrscale.evaluation.metrics import Replicates, bootstrap_metrics
from ehrscale.kernels.jit import Array
from ehrscale.models.targets import Target

CALENDAR = "calendar time"
HISTORY = "length of history"
EVENTS = "number of events"
SHORTCUTS = (CALENDAR, HISTORY, EVENTS)
_MOST_BINS = 20
_ROWS_PER_BIN = 100


def bootstrap_shortcut(
    target: Target, name: str, training: pl.DataFrame, rows: pl.DataFrame, resamples: int
) -> Replicates:
    """Predict the labels from one shortcut alone, and evaluate that.

    Args:
        target: What is predicted.
        name: One of `SHORTCUTS`, and a column of both tables.
        training: The rows that give the mean label at each value of the shortcut.
        rows: The rows to evaluate on.
        resamples: How many to draw.

    Returns:
        Only the target's unitless metric.
    """
    outputs = target.ideal_scores(target.encode(training["label"]))
    training_values = training[name].to_numpy()
    values = rows[name].to_numpy()
    scores = np.column_stack([_binned_means(training_values, output, values) for output in outputs])
    replicates = bootstrap_metrics(target, rows, scores, threshold=0.5, resamples=resamples)
    return {target.unitless_metric: replicates[target.unitless_metric]}


def _binned_means(training_values: Array, labels: Array, values: Array) -> Array:
    """Interpolate, at each of `values`, the mean label in quantile bins of the training values.

    Bins follow a rate that rises and falls, which a ranking by the value itself would miss.
    """
    rows = len(training_values)
    bin_count = int(np.clip(rows // _ROWS_PER_BIN, 2, _MOST_BINS))
    quantiles = np.linspace(0, 1, bin_count + 1)[1:-1]
    cuts = np.unique(np.quantile(training_values, quantiles, method="lower"))
    # Cuts on both sides of a common value give it a bin of its own.
    is_common = np.array([(training_values == cut).sum() * bin_count > rows for cut in cuts])
    bins = np.searchsorted(cuts, training_values)
    bins += np.searchsorted(cuts[is_common], training_values, "right")
    _, bins = np.unique(bins, return_inverse=True)  # This leaves no bin empty.
    sizes = np.bincount(bins)
    centres = np.bincount(bins, training_values) / sizes
    means = np.bincount(bins, labels) / sizes
    return np.asarray(np.interp(values, centres, means))
