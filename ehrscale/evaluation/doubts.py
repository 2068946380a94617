"""What a reader must be told before they trust a model's held-out figures."""

from collections.abc import Iterator

from ehrscale.store.results import Evaluation

# What guessing achieves, by each target's unitless metric.
_CHANCE = {"auroc": 0.5, "r2": 0.0}
# Between these, observed over expected counts as fair calibration.
_LOWEST_FAIR_RATIO = 0.8
_HIGHEST_FAIR_RATIO = 1.25


def beats_chance(evaluation: Evaluation) -> bool | None:
    """Tell whether some scores clearly predict better than guessing.

    Args:
        evaluation: Of a model, a comparator or a shortcut.

    Returns:
        Whether the whole 95% interval of AUROC or R2 lies above chance. None if there is none.
    """
    for metric, chance in _CHANCE.items():
        if metric in evaluation.intervals:
            low, _ = evaluation.intervals[metric]
            return low > chance
    return None


def doubts(evaluation: Evaluation) -> Iterator[str]:
    """Warn of a model that is no better than chance or a shortcut, or is miscalibrated.

    Args:
        evaluation: On the held-out rows.

    Yields:
        Whole sentences, the gravest doubt first.
    """
    if beats_chance(evaluation) is False:
        yield "The held-out rows do not show that the model predicts better than chance."
    rivals = [name for name, shortcut in evaluation.shortcuts.items() if _rivals_model(shortcut)]
    if rivals:
        yield (
            f"The model does not clearly beat {' or '.join(rivals)} alone. Check that who is in "
            "the cohort, and when, does not depend on the outcome."
        )
    ratio = evaluation.metrics.get("observed_over_expected")
    interval = evaluation.intervals.get("observed_over_expected")
    if ratio and interval and _is_miscalibrated(ratio, *interval):
        yield (
            f"Its risks are too {'low' if ratio > 1 else 'high'}: the outcome came {ratio:.2f} "
            "times as often as predicted (observed/expected)."
        )


def _rivals_model(shortcut: Evaluation) -> bool:
    """Whether a shortcut beats chance, and the model's gain over it may be none."""
    if not beats_chance(shortcut) or "gain" not in shortcut.intervals:
        return False
    least_gain, _ = shortcut.intervals["gain"]
    return least_gain <= 0


def _is_miscalibrated(ratio: float, low: float, high: float) -> bool:
    """Whether observed over expected is far from 1, and not by chance."""
    may_be_chance = low <= 1 <= high
    is_fair = _LOWEST_FAIR_RATIO <= ratio <= _HIGHEST_FAIR_RATIO
    return not (may_be_chance or is_fair)
