"""The features that a model leans on most, in words and with their direction."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from scipy.stats import spearmanr

from ehrscale.evaluation.leakage import single_areas
from ehrscale.features.base import family_of
from ehrscale.features.matrix import FeatureBatch
from ehrscale.kernels.jit import Array
from ehrscale.query.model import Model
from ehrscale.report.content import Bar, Item, ReportTable
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.pathways import risk_items

SHOWN = 15
_CLEAR_TREND = 0.3


def leading_features(model: Model, sample: FeatureBatch, rules: Disclosure) -> Iterator[Item]:
    """One line for each code, by its weightiest column, so that near twins do not fill the list."""
    columns, cells = model.columns, sample.values.tocsc()
    effects, label = model.predictor.contributions(sample.values), sample.rows["label"]
    if effects is not None and effects.ndim == 2:
        weight = np.abs(effects).mean(axis=0)
        text = (
            "By each feature's mean share in a prediction (XGBoost's SHAP values). A direction is "
            "the model's, given all other features, and may differ from that of the feature alone."
        )
    elif label.dtype == pl.Boolean:
        effects, areas = None, single_areas(sample.values, columns, label.to_numpy())
        weight = np.abs(areas - 0.5)
        text = (
            "By how well each alone separates the training outcomes: this model has no SHAP values."
        )
    else:
        return
    subjects = sample.rows["subject_id"].rle_id().to_numpy()
    seen = [len(set(subjects[own])) for own in np.split(cells.indices, cells.indptr[1:-1])]
    ranked = columns.with_columns(weight=weight).with_row_index("place")
    ranked = ranked.filter(pl.Series(seen) >= rules.least, pl.col("weight") > 0)
    ranked = ranked.sort("weight", descending=True, maintain_order=True)
    rows: list[list[str | Bar]] = []
    named = {}
    for column in ranked.unique("code", keep="first", maintain_order=True).head(SHOWN).to_dicts():
        own = slice(*cells.indptr[column["place"] : column["place"] + 2])
        value = np.full(len(label), np.nan if column["empty"] is None else column["empty"])
        value[cells.indices[own]] = cells.data[own]
        effect = label.to_numpy().astype(float) if effects is None else effects[:, column["place"]]
        words, tone = _direction(value, effect, 0 if effects is None else _CLEAR_TREND)
        if label.dtype != pl.Boolean:
            words = words.replace("risk", "prediction")
        family = family_of(model.manifest.features[column["block"]].spec)
        named[column["name"]] = family.in_words(column)
        rows.append(
            [named[column["name"]], words, Bar(column["weight"] / ranked["weight"][0], tone)]
        )
    text += (
        " Each code is shown once, by its weightiest feature. These are associations, not causes."
    )
    if rows:
        yield Item(
            "Leading features",
            text,
            ReportTable(["Feature", "Direction", "Weight"], rows, (0, 1, 2)),
        )
    if rows and label.dtype == pl.Boolean:
        risks = model.relative_risks(list(named)).with_columns(words=pl.col("name").replace(named))
        yield from risk_items("Their relative risks", risks, rules)


def _direction(value: Array, effect: Array, clear: float) -> tuple[str, str]:
    has = ~np.isnan(value)
    gap = effect[has].mean() - effect[~has].mean() if not has.all() else 0
    by_presence = abs(gap) * np.sqrt(has.mean() * (1 - has.mean()))
    varies = np.ptp(value[has]) > 0 and np.ptp(effect[has]) > 0
    trend = spearmanr(value[has], effect[has]).statistic if varies else 0
    if by_presence > abs(trend) * effect[has].std() * np.sqrt(has.mean()):
        return (
            ("when recorded, higher risk", "up")
            if gap > 0
            else ("when recorded, lower risk", "down")
        )
    if abs(trend) <= clear:
        return "no single direction", "flat"
    more = "if so" if set(value[has]) == {0, 1} else "when higher"
    return (f"{more}, higher risk", "up") if trend > 0 else (f"{more}, lower risk", "down")
