"""From each fold's predictions to a study's results."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from ehrscale.core.schema import LabelType
from ehrscale.evaluation.alerts import count_alerts, is_monitoring
from ehrscale.evaluation.metrics import (
    OF_RISKS,
    Replicates,
    goodness,
    replicate,
    resamples_for,
    summarised,
)
from ehrscale.models.targets import target_for
from ehrscale.stages.context import Context
from ehrscale.store.manifest import Alerts, Part, StudyResult
from ehrscale.store.parts import Parts


@dataclass(frozen=True)
class Entry:
    """A candidate or a comparator on one data set."""

    dataset: str
    label_type: LabelType
    name: str
    levels: dict[str, str]
    # Each fold's repeat and number, predictions, classes, and facts about its model.
    folds: list[tuple[int, int, Part, list[str], dict[str, float]]]
    giveaways: dict[str, float]
    is_partial: bool = False


@dataclass(frozen=True)
class _Scored:
    means: Replicates
    by_fold: list[dict[str, Any]]
    alerts: Alerts | None


def score_entries(
    context: Context, entries: Sequence[Entry], metric: str
) -> tuple[list[StudyResult], Part]:
    """A metric is the mean over folds. All share their resamples, so differences have intervals."""
    rows = [sum(fold[2].rows for fold in entry.folds) for entry in entries]
    score = partial(_score, context.backend.parts, resamples_for(max(rows)))
    scored, results = context.cluster.map("scoring", score, entries), []
    for entry, own in zip(entries, scored, strict=True):
        rivals = [
            (e, s)
            for e, s in zip(entries, scored, strict=True)
            if e.dataset == entry.dataset and not e.is_partial
        ]
        leader, best = max(
            rivals,
            key=lambda r: np.nan_to_num(goodness(metric, r[1].means[metric]), nan=-np.inf)[0],
        )
        if entry.is_partial:
            best = context.cluster.call("", partial(score, leader, entry))
        found = own.means | {"behind_best": own.means[metric] - best.means[metric]}
        evaluation = summarised(found, sum(f[2].rows for f in entry.folds if not f[0]), {})
        results.append(
            StudyResult(
                dataset=entry.dataset,
                candidate=entry.name,
                levels=entry.levels,
                evaluation=evaluation.model_copy(
                    update={"alerts": own.alerts, "giveaways": entry.giveaways}
                ),
                facts={
                    name: float(
                        np.mean([facts[name] for *_, facts in entry.folds if name in facts])
                    )
                    for name in entry.folds[0][4]
                },
                predictions=[fold[2] for fold in entry.folds],
                is_partial=entry.is_partial,
            )
        )
    table = pl.DataFrame([row for own in scored for row in own.by_fold], infer_schema_length=None)
    return results, context.backend.parts.write_frame("scores", table.fill_nan(None))


def _score(parts: Parts, resamples: int, entry: Entry, within: Entry | None = None) -> _Scored:
    """On all its rows, or on those that it shares with `within`."""
    each, by_fold, first_repeat = [], [], []
    for position, (repeat, number, part, classes, _) in enumerate(entry.folds):
        rows = parts.read_frame(part)
        if within:
            shared, key = (
                parts.read_frame(within.folds[position][2]),
                ["subject_id", "prediction_time"],
            )
            rows = rows.join(shared, on=key, how="semi", maintain_order="left")
        scores = np.array(rows["score"].to_list()) if classes else rows["score"].to_numpy()
        threshold = rows["threshold"][0] if len(rows) else 0
        found = replicate(target_for(entry.label_type, classes), rows, scores, threshold, resamples)
        if not rows["is_risk"].all():
            found |= {name: found[name] * np.nan for name in OF_RISKS}
        each.append(found)
        place = {
            "dataset": entry.dataset,
            "candidate": entry.name,
            "repeat": repeat,
            "fold": number,
        }
        by_fold.append(place | {"rows": len(rows)} | {n: float(v[0]) for n, v in found.items()})
        first_repeat += [] if repeat else [rows]
    with warnings.catch_warnings(action="ignore"):  # NumPy's, of a metric that no fold has.
        means = {name: np.nanmean([found[name] for found in each], axis=0) for name in each[0]}
    rows, alerts = pl.concat(first_repeat), None
    if entry.label_type == "boolean" and is_monitoring(rows):
        alerts = count_alerts(rows, (rows["score"] >= rows["threshold"]).to_numpy())
    return _Scored(means, by_fold, alerts)
