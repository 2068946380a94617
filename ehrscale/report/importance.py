"""What a model relies on: its rules or weights, and its leading features or pathways."""

from collections.abc import Iterator

import polars as pl

from ehrscale.core import durations
from ehrscale.evaluation.doubts import beats_chance
from ehrscale.features.base import family_of
from ehrscale.features.wording import column_in_words
from ehrscale.query.model import Model
from ehrscale.report.content import Item, ReportTable, TableRow
from ehrscale.report.disclosure import Disclosure, share_in_words
from ehrscale.report.heat_map import weights_panel
from ehrscale.report.leading_features import leading_feature_items
from ehrscale.report.panels import as_item
from ehrscale.report.pathways import pathway_items
from ehrscale.report.support import Support
from ehrscale.stages.examples import LabelledRows
from ehrscale.store.matrix import StoredMatrix
from ehrscale.store.results import LearnedRule
from ehrscale.store.rows import row_partitions

_EXPLAINED_ROWS = 3000


def importance_items(model: Model, support: Support) -> Iterator[Item]:
    """Explain a model in every way that its learner allows.

    Args:
        model: One that has been evaluated.
        support: Says which features may be named.

    Yields:
        The items of the section, or only a note if the model may do no better than chance.
    """
    manifest = model.manifest
    assert manifest.model
    if manifest.held_out and beats_chance(manifest.held_out) is False:
        text = "This is not shown. A model that may do no better than chance would show only noise."
        yield Item(text=text)
        return
    if manifest.origin:
        yield Item(text=f"The model was learned in {manifest.origin.reference}. See its report.")
        return
    if manifest.model.rules:
        yield _rules_item(manifest.model.rules, model, support)
    yield from _weight_items(model, support)
    if model.predictor.explanation() is not None:
        yield from pathway_items(model, support)
        return
    # Features are picked on training rows, so that held-out ones can check them.
    training = LabelledRows(support.parts, row_partitions(support.cohort)).sample(
        "train", _EXPLAINED_ROWS
    )
    matrix = StoredMatrix(support.parts, manifest.features, model.columns)
    sample = next(matrix.batches(training, _EXPLAINED_ROWS))
    yield from leading_feature_items(model, sample, Disclosure(support.min_count))


def _rules_item(rules: list[LearnedRule], model: Model, support: Support) -> Item:
    # A rule counts rows, so the minimum here is one of rows.
    disclosure = Disclosure(support.min_rows)
    must_round = any(
        disclosure.is_small(rule.rows, rule.cases, rule.rows - rule.cases) for rule in rules
    )
    count_in_words = disclosure.rounded if must_round else disclosure.count
    families = {name: family_of(block.spec) for name, block in model.manifest.features.items()}
    # A condition is stored in words, with its feature in square brackets.
    common_features = [
        f"[{column_in_words(families[column['block']], column)}]"
        for column in support.common_columns(model.columns).to_dicts()
    ]

    def disclosed(condition: str) -> str:
        is_common = any(feature in condition for feature in common_features)
        return condition if is_common else "a test of a rare feature"

    rows: list[TableRow] = [
        [
            " and ".join(map(disclosed, rule.conditions)) or "otherwise",
            count_in_words(rule.rows),
            share_in_words(rule.cases, rule.rows, disclosure.min_count),
        ]
        for rule in rules
    ]
    text = "The first that applies gives the risk."
    return Item("Rules", text, ReportTable(["If", "Training rows", "Risk"], rows))


def _weight_items(model: Model, support: Support) -> Iterator[Item]:
    """Map the weights by code and time, for a learner that draws its columns by weight."""
    weights = model.predictor.weights()
    if weights is None:
        return
    columns = support.common_columns(model.columns.with_columns(weight=weights)).with_columns(
        words=pl.coalesce("description", "code"),
        far_edge=pl.col("window").str.split("-").list.last(),
    )
    # Windows such as `all` and `stay` have no place on an axis of time.
    edges = [edge for edge in columns["far_edge"].unique() if edge[0].isdigit()]
    if not edges:
        return
    edges.sort(key=durations.microseconds)
    grid = columns.pivot("far_edge", index="words", values="weight", aggregate_function="mean")
    text = "How likely each is to be tried at a split, for the weightiest."
    yield as_item(weights_panel(grid["words"].to_list(), edges, grid[edges].to_numpy(), text))
