"""Metrics of held-out predictions. One that the labels leave undefined is None."""

import numpy as np

from ehrscale.kernels.jit import Array
from ehrscale.models.spec import Target
from ehrscale.store.manifest import Evaluation


def evaluate(target: Target, labels: Array, scores: Array) -> Evaluation:
    """`labels` are as `Target.encode` gives them."""
    if target.label_type == "number":
        return Evaluation(rows=len(labels), class_counts={}, metrics=_errors(labels, scores))
    if target.label_type == "boolean":
        names, metrics = ["false", "true"], _ranking(labels == 1, scores)
    else:
        names, scores = target.classes, scores.reshape(-1, len(target.classes))
        each = [_ranking(labels == i, scores[:, i]) for i in range(len(names))]
        metrics = {name: _mean([m[name] for m in each if m[name] is not None]) for name in each[0]}
        metrics["accuracy"] = _mean(scores.argmax(axis=1) == labels)
    counts = {name: int((labels == i).sum()) for i, name in enumerate(names)}
    return Evaluation(rows=len(labels), class_counts=counts, metrics=metrics)


def _ranking(positive: Array, scores: Array) -> dict[str, float | None]:
    from sklearn.metrics import average_precision_score, roc_auc_score

    if positive.all() or not positive.any():
        return {"auroc": None, "auprc": None}
    return {
        "auroc": float(roc_auc_score(positive, scores)),
        "auprc": float(average_precision_score(positive, scores)),
    }


def _errors(labels: Array, scores: Array) -> dict[str, float | None]:
    squared = _mean((labels - scores) ** 2)
    if squared is None:
        return {"rmse": None, "mae": None, "r2": None}
    spread = float(labels.var())
    return {
        "rmse": squared**0.5,
        "mae": _mean(np.abs(labels - scores)),
        "r2": 1 - squared / spread if spread else None,
    }


def _mean(numbers: Array | list[float | None]) -> float | None:
    return float(np.mean(np.asarray(numbers))) if len(numbers) else None
