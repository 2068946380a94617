"""The relative risks that check, in held-out rows, the factors that training picked."""

import polars as pl

from ehrscale.report.content import Item, ReportTable, TableRow
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.figures import forest_plot

_MAX_FACTORS = 15
_EXPLANATION = (
    "These were chosen in training, and are checked here in all held-out predictions: the "
    "outcome's rate where a factor is above its mean, over the rate where it is at or below "
    "it. Predictions with no value are left out, and nothing is adjusted for. The 95% "
    "intervals allow for subjects with several predictions. "
)


def relative_risk_item(title: str, risks: pl.DataFrame, disclosure: Disclosure) -> Item:
    """Show the first few factors, in a forest plot and a table.

    Args:
        title: The item's heading.
        risks: What `Model.relative_risks` returns, with each factor's name in `words`.
        disclosure: A factor with a small count in its two-by-two table is left out.

    Returns:
        The item, which says how many leading factors were left out.
    """
    is_small = [disclosure.is_small(subjects) for subjects in risks["fewest_subjects"]]
    left_out = sum(is_small[:_MAX_FACTORS])
    left_out_note = f"Leading factors left out for their small counts: {left_out}."
    factors = risks.filter(~pl.Series(is_small, dtype=pl.Boolean)).drop_nulls("relative_risk")
    if factors.is_empty():
        return Item(title, left_out_note)

    rows: list[TableRow] = []
    estimates = {}
    for number, factor in enumerate(factors.head(_MAX_FACTORS).to_dicts(), 1):
        ratio, low, high = factor["relative_risk"], factor["low"], factor["high"]
        # The number keeps apart two factors that have the same words.
        estimates[f"{number}. {factor['words']}"] = (ratio, low, high)
        rows.append(
            [
                factor["words"],
                f"{factor['above']:.3g}",
                f"{factor['exposed']:,}",
                f"{ratio:.2f} ({low:.2f} to {high:.2f})",
            ]
        )
    text = _EXPLANATION + left_out_note if left_out else _EXPLANATION
    table = ReportTable(["Factor", "Above", "Predictions above", "Relative risk"], rows)
    return Item(title, text, table, (forest_plot(estimates, "Relative risk", are_ratios=True),))
