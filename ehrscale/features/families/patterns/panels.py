"""Patterns in a report."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from ehrscale.features.families.patterns.odds import Interval, Odds
from ehrscale.features.panels import Panel, ReportedBlock, share_in_words

_SHOWN = 15


def pattern_panels(block: ReportedBlock, patterns: pl.DataFrame, ci: Interval) -> Iterator[Panel]:
    totals: tuple[int, int] = block.state["sizes"].select("positives", "negatives").row(0)
    own = patterns.drop("description").join(block.columns, on="code").sort("code")
    evidence = Odds.of(own["positives"].to_numpy(), own["negatives"].to_numpy(), *totals, ci).chi2
    shown = own[np.argsort(-evidence, kind="stable")[:_SHOWN]]
    held_out = block.held_out(shown["name"].to_list())
    if "label" not in held_out:
        held_out = held_out.with_columns(label=None)
    cases, others = (held_out.filter(pl.col("label") == label) for label in (True, False))

    def in_words(a: int, b: int, sizes: tuple[int, int], least: int) -> tuple[str, str]:
        shares = f"{share_in_words(a, sizes[0], least)} / {share_in_words(b, sizes[1], least)}"
        if min(sizes) < least or any(0 < n < least for n in (a, b, sizes[0] - a, sizes[1] - b)):
            return shares, "hidden"
        odds = Odds.of(np.array([a]), np.array([b]), *sizes, "woolf")
        return shares, f"{odds.ratio[0]:.2f} ({odds.low[0]:.2f} to {odds.high[0]:.2f})"

    sizes = len(cases), len(others)
    rows = [
        (
            words,
            *in_words(a, b, totals, block.min_rows),
            *in_words(int(cases[name].sum()), int(others[name].sum()), sizes, block.min_count),
        )
        for words, name, a, b in shown.select(
            "description", "name", "positives", "negatives"
        ).rows()
    ]
    header = ["Pattern", "With / without", "Odds ratio", "Held out", "Held-out odds ratio"]
    text = (
        "How common each is with and without the outcome: in the training rows that chose it, and "
        "in one prediction drawn at random from each held-out subject, which is the fair test. "
        "Intervals are Woolf's, at 95%."
    )
    yield Panel("The most telling patterns", text, pl.DataFrame(rows, header, orient="row"))
