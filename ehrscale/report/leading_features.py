"""The features that a model leans on most, in words and with their direction."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.sparse import csc_matrix
from scipy.stats import spearmanr

from ehrscale.core.terms import has_risk_labels
from ehrscale.evaluation.leakage import column_aurocs
from ehrscale.features.base import family_of
from ehrscale.features.wording import column_in_words
from ehrscale.kernels.jit import Array
from ehrscale.query.model import Model
from ehrscale.report.content import Bar, Item, ReportTable, TableRow, Tone
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.relative_risks import relative_risk_item
from ehrscale.store.matrix import FeatureBatch

_MAX_FEATURES = 15
# The rank correlation of a feature with its SHAP values, above which it has a direction.
_CLEAR_TREND = 0.3


@dataclass(frozen=True)
class _Importance:
    """How much each column matters in a sample of rows.

    Attributes:
        weights: One for each column. Higher matters more.
        effects: Rows by columns. A feature's direction is how it goes with these.
        min_trend: The rank correlation with its effects that a feature needs for a direction.
        method: A sentence that tells the reader how the weights were found.
    """

    weights: Array
    effects: Array
    min_trend: float
    method: str


def leading_feature_items(
    model: Model, sample: FeatureBatch, disclosure: Disclosure
) -> Iterator[Item]:
    """List the features that matter most, and check them in the held-out rows.

    Args:
        model: One that has been evaluated.
        sample: Labelled training rows, with the model's columns.
        disclosure: A feature that too few subjects of the sample fill is not named.

    Yields:
        A table of features, and for a model of risks their relative risks. Nothing if the model
        has no SHAP values and predicts no risk.
    """
    assert model.manifest.model
    predicts_risk = has_risk_labels(model.manifest.model.label_type)
    importance = _shap_importance(model, sample)
    if importance is None and predicts_risk:
        importance = _auroc_importance(model, sample)
    if importance is None:
        return
    cells = sample.values.tocsc()
    is_common = _subjects_by_column(cells, sample.rows) >= disclosure.min_count
    leading = _leading_columns(model.columns, importance.weights, is_common)
    if leading.is_empty():
        return

    rows: list[TableRow] = []
    words_by_name = {}
    for column in leading.to_dicts():
        index = column["index"]
        values = _dense_column(cells, index, column["empty"])
        when, tone = _direction(values, importance.effects[:, index], importance.min_trend)
        family = family_of(model.manifest.features[column["block"]].spec)
        words = column_in_words(family, column)
        words_by_name[column["name"]] = words
        direction = _direction_in_words(when, tone, "risk" if predicts_risk else "prediction")
        rows.append([words, direction, Bar(column["weight"] / leading["weight"][0], tone)])
    text = (
        f"{importance.method} Each code is shown once, by its weightiest feature. "
        "These are associations, not causes."
    )
    table = ReportTable(["Feature", "Direction", "Weight"], rows, text_columns=(0, 1, 2))
    yield Item("Leading features", text, table)
    if predicts_risk:
        risks = model.relative_risks(list(words_by_name))
        risks = risks.with_columns(words=pl.col("name").replace(words_by_name))
        yield relative_risk_item("Their relative risks", risks, disclosure)


def _shap_importance(model: Model, sample: FeatureBatch) -> _Importance | None:
    """Weigh the columns by their SHAP values, if the model has one for each cell."""
    contributions = model.predictor.contributions(sample.values)
    if contributions is None or contributions.ndim != 2:
        return None
    method = (
        "By each feature's mean share in a prediction (XGBoost's SHAP values). A direction is "
        "the model's, given all other features, and may differ from that of the feature alone."
    )
    return _Importance(np.abs(contributions).mean(axis=0), contributions, _CLEAR_TREND, method)


def _auroc_importance(model: Model, sample: FeatureBatch) -> _Importance:
    """Weigh each column by its own AUROC, and take its direction from the labels."""
    labels = sample.rows["label"].to_numpy()
    aurocs = column_aurocs(sample.values, model.columns, labels)
    effects = np.broadcast_to(labels.astype(float)[:, np.newaxis], sample.values.shape)
    method = (
        "By how well each alone separates the training outcomes: this model has no SHAP values."
    )
    return _Importance(np.abs(aurocs - 0.5), effects, min_trend=0, method=method)


def _subjects_by_column(cells: csc_matrix, rows: pl.DataFrame) -> Array:
    # A subject's rows stand together, so the number of their run stands for the subject.
    subjects = rows["subject_id"].rle_id().to_numpy()
    filled_rows_by_column = np.split(cells.indices, cells.indptr[1:-1])
    return np.array([len(set(subjects[filled])) for filled in filled_rows_by_column])


def _leading_columns(columns: pl.DataFrame, weights: Array, is_common: Array) -> pl.DataFrame:
    """Keep each code's weightiest column, so that near twins do not fill the list."""
    return (
        columns.with_columns(weight=weights)
        .with_row_index("index")
        .filter(pl.Series(is_common), pl.col("weight") > 0)
        .sort("weight", descending=True, maintain_order=True)
        .unique("code", keep="first", maintain_order=True)
        .head(_MAX_FEATURES)
    )


def _dense_column(cells: csc_matrix, index: int, empty: float | None) -> Array:
    """Give a column's value in every row. NaN stands for an empty cell that means no value."""
    values = np.full(cells.shape[0], np.nan if empty is None else empty)
    filled = slice(cells.indptr[index], cells.indptr[index + 1])
    values[cells.indices[filled]] = cells.data[filled]
    return values


def _direction(values: Array, effects: Array, min_trend: float) -> tuple[str, Tone]:
    """Find when a feature has its effect, and which way that effect goes.

    A feature may act by being recorded at all, or by its value. The direction is that of
    whichever accounts for more of the spread of its effects.
    """
    is_recorded = ~np.isnan(values)
    recorded_share = is_recorded.mean()
    recorded_values = values[is_recorded]
    recorded_effects = effects[is_recorded]

    # Each spread is the standard deviation of the part of the effects that it explains.
    gap = 0 if is_recorded.all() else recorded_effects.mean() - effects[~is_recorded].mean()
    spread_by_presence = abs(gap) * np.sqrt(recorded_share * (1 - recorded_share))
    both_vary = np.ptp(recorded_values) > 0 and np.ptp(recorded_effects) > 0
    trend = spearmanr(recorded_values, recorded_effects).statistic if both_vary else 0
    spread_by_value = abs(trend) * recorded_effects.std() * np.sqrt(recorded_share)

    if spread_by_presence > spread_by_value:
        return "when recorded", "up" if gap > 0 else "down"
    if abs(trend) <= min_trend:
        return "", "flat"
    when = "if so" if set(recorded_values) == {0, 1} else "when higher"
    return when, "up" if trend > 0 else "down"


def _direction_in_words(when: str, tone: Tone, predicted: str) -> str:
    if tone == "flat":
        return "no single direction"
    return f"{when}, {'higher' if tone == 'up' else 'lower'} {predicted}"
