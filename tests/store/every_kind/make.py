"""Writes `store.zip`: a store with every family and learner, and what its versions gave.

It was run with release 0.1.0 (commit 971342c) on the path, in an empty folder. Later releases must
give the same values, so never run it with one of those. All of the records are synthetic.
"""

import shutil
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import ExtraTreesClassifier

import ehrscale

HERE = Path(__file__).parent
EVENTS = {"format": "synthetic", "subjects": 700}
STEPS = {"lookback": "360d", "step": "90d", "max_codes": 4}
FAMILIES = {
    "demographics": {},
    "windowed": {
        "windows": ["30d", "1y"],
        "aggregations": ["count", "slope"],
        "hierarchy": ["icd10", "atc"],
        "max_codes": 10,
    },
    "weighted": {"weights": "learned", "trees": 10, "codes": "VISIT//*"},
    "symbolic": {"candidates": 10, "max_codes": 3},
    "trend": STEPS | {"codes": "LAB//*"},
    "patterns": STEPS | {"selection": "frequent", "max_length": 2},
    "intervals": STEPS | {"support": 0.1, "max_length": 2},
    "jumps": {"codes": "LAB//*", "max_codes": 3},
}
SMALL = {
    "kind": "windowed",
    "codes": ["LAB//P00//*", "VISIT//*"],
    "windows": "all",
    "aggregations": ["count", "last"],
    "max_codes": 6,
}
BINNED = {
    "kind": "windowed",
    "codes": "VISIT//*",
    "bins": ["90d", "180d", "270d", "360d"],
    "aggregations": "count",
}
FOREST = {"kind": "random_forest", "trees": 5}
LEARNERS = {
    "xgboost": {"rounds": 10, "calibrate": "isotonic", "threshold": "f1"},
    "logistic": {"calibrate": "sigmoid"},
    "random_forest": FOREST,
    "weighted_forest": {"trees": 5},
    "decision_tree": {},
    "svm": {},
    "naive_bayes": {},
    "nearest_neighbours": {},
    "perceptron": {"layers": [4]},
    "ripper": {},
    "c45": {},
    "estimator": {"estimator": ExtraTreesClassifier(3, min_samples_leaf=20)},
    "ensemble": {"members": [{"kind": "logistic"}, {"kind": "xgboost", "rounds": 5}]},
    "autoencoder": {"epochs": 2, "width": 4, "latent": 2},
    "network": {"epochs": 2, "width": 4},
}

store = ehrscale.Store("store")


def run(name, features, model, cohort=None, **more):
    pipeline = {"name": name, "events": EVENTS, "cohort": {"kind": "labels", **(cohort or {})}}
    pipeline |= {"features": features, "model": model, **more}
    return ehrscale.run(pipeline, store=store, progress=False)


blocks = {kind: {"kind": kind, **options} for kind, options in FAMILIES.items()}
plugin = shutil.copy(HERE / "jumps.py", ".")
first = run("families", blocks, {"kind": "xgboost", "rounds": 10}, plugins=plugin)
for kind, options in LEARNERS.items():
    block = BINNED | {"max_codes": 6} if "epochs" in options else SMALL
    run(kind, {"w": block}, {"kind": kind, **options})

rows = first.features.rows().select("subject_id", "prediction_time")
numbers = np.random.default_rng(0).normal(size=len(rows))
classes = np.array(["low", "middle", "high"])[np.digitize(numbers, [-0.5, 0.5])]
rows.with_columns(float_value=numbers).write_parquet("number.parquet")
rows.with_columns(categorical_value=classes).write_parquet("class.parquet")
for target in ("number", "class"):
    for model in (FOREST, {"kind": "xgboost", "rounds": 5}):
        run(f"{target}_{model['kind']}", {"w": SMALL}, model, {"path": f"{target}.parquet"})
names = [version["name"] for version in store.ls()]

pipeline = {"events": EVENTS, "cohort": {"kind": "labels"}, "features": {"w": SMALL}}
grid = {"model": [FOREST, {"kind": "logistic"}]}
study = {"name": "study", "pipeline": {"name": "base", **pipeline}, "folds": 2, "grid": grid}
results = ehrscale.compare(study, store=store, progress=False)

others = {"name": "others", "events": EVENTS | {"subjects": 10, "seed": 1}}
others = ehrscale.run(others | {"cohort": {"kind": "labels"}}, store="others", progress=False)
fresh = pl.concat(others.events.batches())
at = fresh["time"].max()
expected = {
    "fresh_events": fresh,
    "study": results.table(),
    "features": first.features.select(subjects=range(50)).to_polars(long=True),
    "computed": first.features.compute(fresh, at),
}
for name in names:
    expected[f"{name}.predict"] = store.model(name).predict(split="held_out")
    expected[f"{name}.score"] = store.model(name).score(fresh, at)

with zipfile.ZipFile(HERE / "store.zip", "w", zipfile.ZIP_LZMA) as archive:
    store.gc()
    for path in sorted(Path("store").rglob("*")):
        if path.is_file() and "receipts" not in path.parts:
            archive.write(path)
    for name, table in expected.items():
        with archive.open(f"expected/{name}.parquet", "w") as file:
            table.write_parquet(file)
