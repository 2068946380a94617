"""What a reader must be told before they trust a model's held-out figures."""

from collections.abc import Iterator

from ehrscale.store.manifest import Evaluation

_FAIR_CALIBRATION = 0.8, 1.25  # Of observed over expected.


def beats_chance(evaluation: Evaluation) -> bool | None:
    """Whether the whole 95% interval lies above chance. None if there is no interval."""
    metric, chance = ("r2", 0) if "r2" in evaluation.metrics else ("auroc", 0.5)
    ends = evaluation.intervals.get(metric)
    return None if ends is None else ends[0] > chance


def doubts(evaluation: Evaluation) -> Iterator[str]:
    if beats_chance(evaluation) is False:
        yield "The held-out rows do not show that the model predicts better than chance."
    rivals = [
        name
        for name, shortcut in evaluation.shortcuts.items()
        if beats_chance(shortcut) and shortcut.intervals.get("gain", (1, 1))[0] <= 0
    ]
    if rivals:
        yield (
            f"The model does not clearly beat {' or '.join(rivals)} alone. Check that who is in "
            "the cohort, and when, does not depend on the outcome."
        )
    ratio = evaluation.metrics.get("observed_over_expected")
    low, high = evaluation.intervals.get("observed_over_expected", (1, 1))
    if ratio and not (low <= 1 <= high or _FAIR_CALIBRATION[0] <= ratio <= _FAIR_CALIBRATION[1]):
        yield (
            f"Its risks are too {'low' if ratio > 1 else 'high'}: the outcome came {ratio:.2f} "
            "times as often as predicted (observed/expected)."
        )
