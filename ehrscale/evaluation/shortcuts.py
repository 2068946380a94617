"""What calendar time, length of history and number of events predict by themselves.

None of them says anything of a patient's condition. Where one does about as well as the model,
the way in which the cohort was chosen may be what predicts.
"""

import numpy as np
import polars as pl

from ehrscale.evaluation.metrics import Replicates, replicate
from ehrscale.kernels.jit import Array
from ehrscale.models.targets import Target

SHORTCUTS = CALENDAR, HISTORY, EVENTS = "calendar time", "length of history", "number of events"
_MOST_BINS, _ROWS_PER_BIN = 20, 100


def headline_metric(target: Target) -> str:
    return "r2" if target.label_type == "number" else "auroc"


def replicate_shortcut(
    target: Target, name: str, training: pl.DataFrame, rows: pl.DataFrame, resamples: int
) -> Replicates:
    """The headline metric in these rows, of the rate of each label by bins of one shortcut."""
    labels = target.encode(training["label"])
    if target.label_type == "class":
        rates = [labels == number for number in range(len(target.classes))]
    else:
        rates = [labels]
    known, asked = training[name].to_numpy(), rows[name].to_numpy()
    scores = np.column_stack([_binned_means(known, rate, asked) for rate in rates]).ravel()
    metric = headline_metric(target)
    return {metric: replicate(target, rows, scores, 0.5, resamples)[metric]}


def _binned_means(known: Array, labels: Array, asked: Array) -> Array:
    """Bins follow a rate that rises and falls, which a ranking by the value itself would miss."""
    count = int(np.clip(len(known) // _ROWS_PER_BIN, 2, _MOST_BINS))
    # Cuts on both sides of a common value give it a bin of its own.
    cuts = np.unique(np.quantile(known, np.linspace(0, 1, count + 1)[1:-1], method="lower"))
    is_common = np.array([(known == cut).sum() * count > len(known) for cut in cuts])
    bins = np.searchsorted(cuts, known) + np.searchsorted(cuts[is_common], known, "right")
    bins = np.unique(bins, return_inverse=True)[1]
    sizes = np.bincount(bins)
    centres, means = np.bincount(bins, known) / sizes, np.bincount(bins, labels) / sizes
    return np.asarray(np.interp(asked, centres, means))
