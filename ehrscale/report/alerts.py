"""Alerts during a stay: how many events they catch, how early, and how many are false."""

from collections.abc import Mapping

from ehrscale.report.content import Item, ReportTable, TableRow
from ehrscale.report.disclosure import HIDDEN, Disclosure
from ehrscale.store.results import Alerts


def alerts_item(
    alerts_by_name: Mapping[str, Alerts], disclosure: Disclosure, paced_by: str
) -> Item:
    """Tabulate the alerts of some models and comparators.

    Args:
        alerts_by_name: One for each row of the table.
        disclosure: Applied to the events that are caught and to those that are missed.
        paced_by: In words, the model whose rate of alerts the elapsed time is made to match.

    Returns:
        The table. It has lead times only if every row's events have an onset.
    """
    has_onsets = all(alerts.has_onsets for alerts in alerts_by_name.values())
    totals_are_close = disclosure.differ_by_few(alerts.events for alerts in alerts_by_name.values())
    rows: list[TableRow] = []
    for name, alerts in alerts_by_name.items():
        row: TableRow = [name, HIDDEN if totals_are_close else _caught_in_words(alerts, disclosure)]
        if has_onsets:
            has_enough = alerts.caught >= disclosure.min_count
            row.append(f"{alerts.median_lead_hours:.1f} h" if has_enough else HIDDEN)
        row.append(f"{alerts.false_per_patient_day or 0:.2f}")
        rows.append(row)

    if has_onsets:
        header = ["Events caught before their onset", "Median lead time"]
        text = (
            "An alert counts if its prediction has the outcome and comes before the onset, so no "
            "lead is longer than the labels look ahead. The metrics above count every prediction "
            "with the outcome, those after the onset too."
        )
    else:
        header = ["Events with an alert, perhaps too late"]
        text = "No onset is recorded, so an alert may have come after it."
    text += (
        " Every flagged prediction without the outcome is a false alert. Elapsed time knows "
        f"only how long the stay has lasted, and alerts about as often as {paced_by}."
    )
    table = ReportTable(["", *header, "False alerts per patient-day"], rows)
    return Item("Alerts during a stay", text, table)


def _caught_in_words(alerts: Alerts, disclosure: Disclosure) -> str:
    if disclosure.is_small(alerts.events):
        return HIDDEN
    missed = alerts.events - alerts.caught
    if not disclosure.is_small(alerts.caught, missed):
        return f"{alerts.caught:,} of {alerts.events:,}"
    # Among few events, either bound would leave too few counts possible.
    if alerts.events < 2 * disclosure.min_count:
        return HIDDEN
    bound = "all but fewer than" if disclosure.is_small(missed) else "fewer than"
    return f"{bound} {disclosure.min_count} of {alerts.events:,}"
