"""What a 10-fold study adds to the bare fits of its models.

    python benchmarks/study.py PIPELINE [--set KEY=VALUE]...

The bare fits get each fold's matrix ready in memory, and run as many at a time as the study does.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import xgboost
from common import machine

import ehrscale
from ehrscale.models.targets import BooleanTarget
from ehrscale.models.training import Size
from ehrscale.pipeline.file import load_pipeline, parse_overrides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pipeline")
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    fixed = {"model.early_stopping": None, "model.threshold": 0.5}
    pipeline = load_pipeline(options.pipeline, fixed | parse_overrides(options.set))
    with tempfile.TemporaryDirectory() as store:
        started = time.perf_counter()
        ehrscale.run(pipeline, store=store, until="cohort", progress=False)
        print(f"Ingest and the cohort: {time.perf_counter() - started:.1f} s")
        started = time.perf_counter()
        study = ehrscale.compare({"name": "s", "pipeline": pipeline}, store=store, progress=False)
        whole = time.perf_counter() - started
        print(machine(), study, sep="\n")

        features = ehrscale.run(pipeline, store=store, until="features", progress=False).features
        features = features.with_columns(pipeline.model.choose_columns(features.columns))
        folds = study.predictions("s").select("subject_id", "prediction_time", "fold")
        keys = ["subject_id", "prediction_time"]
        rows = features.rows().join(folds, keys, "left", maintain_order="left")
        fold, labels = rows["fold"].fill_null(-1).to_numpy(), rows["label"].to_numpy()
        values = features.to_scipy()
    masks = [(fold >= 0) & (fold != number) for number in range(10)]
    ready = [(values[mask], labels[mask]) for mask in masks]

    def fit(job: tuple) -> None:
        size = Size(*job[0].shape, job[0].nnz)
        settings = pipeline.model._parameters(BooleanTarget(), size, size.columns) | {"nthread": 1}
        matrix = xgboost.QuantileDMatrix(*job, max_bin=settings["max_bin"], nthread=1)
        xgboost.train(settings, matrix, pipeline.model.rounds or 200)

    started = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(fit, ready))
    bare = time.perf_counter() - started
    print(f"The study, with its features: {whole:.1f} s. Bare fits: {bare:.1f} s.")
    print(f"It adds {whole / bare - 1:.0%}.")


if __name__ == "__main__":
    main()
