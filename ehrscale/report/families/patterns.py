"""Sequential patterns in a report."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ehrscale.features.families.patterns import Patterns
from ehrscale.features.families.patterns.family import kept_patterns
from ehrscale.features.families.patterns.odds import Odds
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.report.disclosure import HIDDEN, share_in_words

_PATTERNS_SHOWN = 15
_HEADER = ["Pattern", "With / without", "Odds ratio", "Held out", "Held-out odds ratio"]


def pattern_panels(family: Patterns, block: ReportedBlock) -> Iterator[Panel]:
    """List the patterns with the greatest χ² in training, and count them again in held-out rows.

    Args:
        family: The block's settings.
        block: What the report may show of the block.

    Yields:
        One table.
    """
    class_sizes: tuple[int, int] = block.state["sizes"].select("positives", "negatives").row(0)
    patterns = kept_patterns(block.state).drop("description")
    patterns = patterns.join(block.columns, on="code").sort("code")
    counts = patterns["positives"].to_numpy(), patterns["negatives"].to_numpy()
    chi2 = Odds.of(*counts, *class_sizes, family.ci).chi2
    shown = patterns[np.argsort(-chi2, kind="stable")[:_PATTERNS_SHOWN]]

    held_out = block.held_out(shown["name"].to_list())
    if "label" not in held_out:
        held_out = held_out.with_columns(label=None)
    cases = held_out.filter(label=True)
    controls = held_out.filter(label=False)

    rows = []
    for pattern in shown.to_dicts():
        name = pattern["name"]
        # The minimums differ: a subject may have many training rows, but has one held-out row.
        in_training = _evidence(
            pattern["positives"], pattern["negatives"], class_sizes, block.min_rows
        )
        in_held_out = _evidence(
            int(cases[name].sum()),
            int(controls[name].sum()),
            (len(cases), len(controls)),
            block.min_count,
        )
        rows.append((pattern["description"], *in_training, *in_held_out))
    text = (
        "How common each is with and without the outcome: in the training rows that chose it, and "
        "in one prediction drawn at random from each held-out subject, which is the fair test. "
        "Intervals are Woolf's, at 95%."
    )
    yield Panel("The most telling patterns", text, pl.DataFrame(rows, _HEADER, orient="row"))


def _evidence(
    in_cases: int, in_controls: int, class_sizes: tuple[int, int], least: int
) -> tuple[str, str]:
    """A pattern's share of each class, and its odds ratio unless that gives away a small count."""
    cases, controls = class_sizes
    of_cases = share_in_words(in_cases, cases, least)
    of_controls = share_in_words(in_controls, controls, least)
    shares = f"{of_cases} / {of_controls}"
    two_by_two = in_cases, in_controls, cases - in_cases, controls - in_controls
    if min(class_sizes) < least or any(0 < count < least for count in two_by_two):
        return shares, HIDDEN
    odds = Odds.of(np.array([in_cases]), np.array([in_controls]), cases, controls, "woolf")
    return shares, f"{odds.ratio[0]:.2f} ({odds.low[0]:.2f} to {odds.high[0]:.2f})"
