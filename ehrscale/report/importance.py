"""What a model relies on: its rules or weights, and its leading features or pathways."""

from collections.abc import Iterator

import polars as pl

from ehrscale.core import durations
from ehrscale.evaluation.doubts import beats_chance
from ehrscale.features.base import family_of
from ehrscale.features.matrix import StoredMatrix
from ehrscale.features.panels import share_in_words, weights_panel
from ehrscale.query.model import Model
from ehrscale.report.content import Bar, Item, ReportTable
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.leading import leading_features
from ehrscale.report.panels import as_item
from ehrscale.report.pathways import pathways
from ehrscale.report.support import Support
from ehrscale.stages.examples import Labelled

_EXPLAINED_ROWS = 3000


def reliance(model: Model, matrix: StoredMatrix, support: Support) -> Iterator[Item]:
    if model.manifest.held_out and beats_chance(model.manifest.held_out) is False:
        text = "This is not shown. A model that may do no better than chance would show only noise."
        yield Item(text=text)
        return
    yield from _rules(model, support)
    yield from _weights(model, support)
    if model.predictor.explanation() is not None:
        yield from pathways(model, support)
        return
    # Features are picked on training rows, so that held-out ones can check them.
    training = Labelled(support.parts, support.cohort.parts).sample("train", _EXPLAINED_ROWS)
    sample = next(matrix.batches(training, _EXPLAINED_ROWS))
    yield from leading_features(model, sample, Disclosure(support.least))


def _rules(model: Model, support: Support) -> Iterator[Item]:
    manifest = model.manifest
    if not (manifest.model and (learned := manifest.model.rules)):
        return
    counts = Disclosure(support.least_rows)
    is_vague = counts.is_small(*(n for r in learned for n in (r.rows, r.cases, r.rows - r.cases)))
    common = support.common(model.columns)
    families = {name: family_of(block.spec) for name, block in manifest.features.items()}
    named = [f"[{families[own['block']].in_words(own)}]" for own in common.to_dicts()]
    rows: list[list[str | Bar]] = [
        [
            " and ".join(
                test if any(words in test for words in named) else "a test of a rare feature"
                for test in rule.conditions
            )
            or "otherwise",
            (counts.rounded if is_vague else counts.count)(rule.rows),
            share_in_words(rule.cases, rule.rows, counts.least),
        ]
        for rule in learned
    ]
    text = "The first that applies gives the risk."
    yield Item("Rules", text, ReportTable(["If", "Training rows", "Risk"], rows))


def _weights(model: Model, support: Support) -> Iterator[Item]:
    if (weights := model.predictor.weights()) is None:
        return
    columns = model.columns.with_columns(weight=weights)
    columns = support.common(columns).with_columns(
        words=pl.coalesce("description", "code"), edge=pl.col("window").str.split("-").list.last()
    )
    ages = {e: durations.microseconds(e) for e in columns["edge"].unique() if e[0].isdigit()}
    if ages:
        edges = sorted(ages, key=ages.__getitem__)
        grid = columns.pivot("edge", index="words", values="weight", aggregate_function="mean")
        text = "How likely each is to be tried at a split, for the weightiest."
        yield as_item(weights_panel(grid["words"].to_list(), edges, grid[edges].to_numpy(), text))
