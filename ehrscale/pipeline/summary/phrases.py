"""Wording that the summaries of runs, the summaries of studies and reports share."""

from collections.abc import Mapping

from ehrscale.evaluation.titles import TITLES
from ehrscale.pipeline.summary.data import Summary


def counted(count: int, noun: str) -> str:
    """Put a count before its noun, as in "1 code" or "1,200 codes".

    Args:
        count: How many there are.
        noun: In the singular. Its plural must end in a plain "s".

    Returns:
        The phrase.
    """
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def with_interval(evaluation: Summary, metric: str) -> str:
    """Word a metric, as in "0.812 (0.790 to 0.833)".

    Args:
        evaluation: An `Evaluation` as plain data.
        metric: A key of its metrics.

    Returns:
        The value alone if it has no interval, or "undefined" if there is no value.
    """
    value = evaluation["metrics"].get(metric)
    if value is None:
        return "undefined"
    if interval := evaluation["intervals"].get(metric):
        low, high = interval
        return f"{value:.3f} ({low:.3f} to {high:.3f})"
    return f"{value:.3f}"


def shortcuts_in_words(shortcuts: Mapping[str, Summary]) -> str:
    """Say how well each shortcut predicts alone.

    Args:
        shortcuts: At least one `Evaluation` as plain data, by the shortcut's name.

    Returns:
        One line, with the first metric of each.
    """
    first_evaluation = next(iter(shortcuts.values()))
    metric = next(iter(first_evaluation["metrics"]))
    values = [
        f"{name} {with_interval(evaluation, metric)}" for name, evaluation in shortcuts.items()
    ]
    return f"{TITLES[metric]} of {', '.join(values)}"


def facts_in_words(facts: Mapping[str, float]) -> str:
    """List the numbers that a learner or a family reports of itself.

    Args:
        facts: By name, in snake case.

    Returns:
        One line, as in "frequent patterns 1,200, kept 40".
    """
    return ", ".join(
        f"{name.replace('_', ' ')} {round(value, 3):,g}" for name, value in facts.items()
    )


def alerts_in_words(alerts: Summary) -> str:
    """Say how many events a model's alerts caught, how early, and with how many false alerts.

    Args:
        alerts: An `Alerts` record as plain data.

    Returns:
        One line.
    """
    events = f"{alerts['caught']:,} of {counted(alerts['events'], 'event')}"
    false_rate = alerts["false_per_patient_day"]
    cost = "" if false_rate is None else f", with {false_rate:.2f} false alerts per patient-day"
    if not alerts["has_onsets"]:
        return f"{events} had an alert on a positive row{cost}; `cohort.onset` would show how early"
    lead_hours = alerts["median_lead_hours"]
    ahead = "" if lead_hours is None else f", a median of {lead_hours:.1f} h ahead"
    return f"{events} caught{ahead}{cost}"
