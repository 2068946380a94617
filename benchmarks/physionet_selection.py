"""The cross-validation that chose `pipelines/physionet2012_mortality.yaml`.

It reads set a alone. Feature designs are compared under one model, and then model
settings on the best design.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold

import ehrscale
from ehrscale.models.boosting import load_booster
from ehrscale.models.spec import Resources, Size, Target

LEVEL = ["count", "mean", "min", "max", "last"]
SHAPE = ["std", "median", "first", "slope", "recency", "sum"]
DESIGNS: dict[str, dict[str, Any]] = {
    "whole stay": {"stay": {"windows": ["all"], "aggregations": LEVEL + SHAPE}},
    "nested": {"stay": {"windows": ["6h", "12h", "24h", "all"], "aggregations": LEVEL + SHAPE}},
    "stay and days": {
        "stay": {"windows": ["all"], "aggregations": LEVEL + SHAPE},
        "days": {"bins": ["24h", "all"], "aggregations": ["count", "mean", "min", "max", "sum"]},
    },
    "stay and recent": {
        "stay": {"windows": ["all"], "aggregations": LEVEL + SHAPE},
        "recent": {"windows": ["8h", "24h"], "aggregations": ["mean", "min", "max", "sum"]},
    },
    "stay and 12h bins": {
        "stay": {"windows": ["all"], "aggregations": LEVEL + SHAPE},
        "bins": {"lookback": "48h", "step": "12h", "aggregations": ["count", "mean"]},
    },
}
SLOW = {"rounds": 1000, "learning_rate": 0.015, "colsample_bytree": 0.15, "subsample": 0.7}
SETTINGS: dict[str, dict[str, Any]] = {
    "slow": SLOW,
    "slow, depth 3": SLOW | {"max_depth": 3, "rounds": 1400},
    "slow, depth 6": SLOW | {"max_depth": 6, "min_child_weight": 3},
    "slow, few columns": SLOW | {"colsample_bytree": 0.05, "rounds": 1200},
    "slow, few columns, depth 6": SLOW | {"colsample_bytree": 0.05, "max_depth": 6},
    "slow, 16 bins": SLOW | {"max_bin": 16},
    "slow, strong penalty": SLOW | {"reg_lambda": 50, "max_depth": 5, "rounds": 1400},
    "slow, few per node": SLOW | {"colsample_bynode": 0.2, "max_depth": 5, "rounds": 1200},
    "defaults, 200 rounds": {},
}


def cross_validate(values: Any, labels: Any, settings: dict[str, Any]) -> float:
    learner, scores = ehrscale.XGBoost(**settings), []
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=0)
    for fit, test in folds.split(labels, labels):
        trees = learner.train(
            Target("boolean", []),
            Size(len(fit), values.shape[1], values[fit].nnz),
            lambda fit=fit: iter([(values[fit], labels[fit])]),
            None,
            Resources(CPU_COUNT, MEMORY_LIMIT),
            lambda: None,
        )
        risks = load_booster(trees.content, CPU_COUNT).inplace_predict(values[test])
        scores.append(roc_auc_score(labels[test], risks))
    return float(np.mean(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="The folder with set-a and Outcomes-a.txt.")
    folder = parser.parse_args().folder
    data, scores = {}, {}
    with tempfile.TemporaryDirectory() as store:
        for name, blocks in DESIGNS.items():
            pipeline = {
                "name": "selection",
                "events": {"format": "physionet2012", "path": folder, "sets": {"a": "train"}},
                "cohort": {"kind": "labels"},
                "features": {"who": {"kind": "demographics"}}
                | {block: {"kind": "windowed", **spec} for block, spec in blocks.items()},
            }
            features = ehrscale.run(pipeline, store=store, progress=False).features
            data[name] = features.to_scipy(), features.rows()["label"].to_numpy()
            scores[name] = cross_validate(*data[name], SLOW)
            print(f"{scores[name]:.4f}  {name} ({len(features.columns)} columns)", flush=True)
    best = max(scores, key=scores.__getitem__)
    for name, settings in SETTINGS.items():
        print(f"{cross_validate(*data[best], settings):.4f}  {best}; {name}", flush=True)


if __name__ == "__main__":
    main()
