"""The scale study: time and peak memory of each stage, on synthetic records of several sizes.

It starts a local cluster unless you name yours. It writes OUTPUT.json and OUTPUT.png.
"""

import argparse
import json
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from common import WINDOWED, machine
from distributed import Client
from watch import local_cluster, watched

import ehrscale
from ehrscale.cluster.connection import connect
from ehrscale.core.locations import resolve


def study(client: Client, store: str, subjects: int, model: bool) -> dict[str, Any]:
    pipeline = {
        "name": "scale",
        "events": {"format": "synthetic", "subjects": subjects},
        "cohort": {"kind": "labels"},
        "features": {"all": WINDOWED},
        "model": {"kind": "xgboost"},
    }
    url, stages = f"{store}/scale-{uuid.uuid4().hex}", {}
    try:
        # Each run finds the earlier stages done.
        for stage in ("events", "cohort", "features", *(["model"] if model else [])):
            with watched(client) as stages[stage]:
                result = ehrscale.run(pipeline, store=url, client=client, until=stage)
        manifest, columns = result.manifest, result.features.columns
        block, training_rows = manifest.features["all"], manifest.cohort.splits["train"].rows
        report = {
            "subjects": subjects,
            "events": manifest.events.rows,
            "partitions": len(manifest.cohort.parts),
            "columns": len(columns),
            "training_cells": round(columns["prevalence"].sum() * training_rows),
            "events_gb": round(sum(p.size for p in manifest.events.stored_parts()) / 1e9, 2),
            "features_gb": round(sum(p.size for p in block.stored_parts()) / 1e9, 2),
            "stages": stages,
        }
        seconds = sum(stages[stage]["seconds"] for stage in ("events", "cohort", "features"))
        report["nanoseconds_per_event"] = round(seconds / manifest.events.rows * 1e9)
        if model:
            used = round(result.model.columns["prevalence"].sum() * training_rows)
            report["model"] = result.summary()["model"] | {"training_cells": used} | result.metrics
        return report
    finally:
        filesystem, path = resolve(url)
        if filesystem.exists(path):
            filesystem.rm(path, recursive=True)


def plot(runs: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    times, memory = figure.subplots(1, 2)
    subjects = [run["subjects"] for run in runs]
    for stage in runs[0]["stages"]:
        for axes, name in ((times, "seconds"), (memory, "worker_peak_gb")):
            axes.plot(subjects, [run["stages"][stage][name] for run in runs], "o-", label=stage)
    client = [max(stage["client_peak_gb"] for stage in run["stages"].values()) for run in runs]
    memory.plot(subjects, client, "o--", color="grey", label="the client")
    times.set(xscale="log", yscale="log", xlabel="subjects", ylabel="seconds")
    memory.set(xscale="log", xlabel="subjects", ylabel="peak GB per process", ylim=0)
    figure.legend(*memory.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", action="store_true", help="Train XGBoost as well.")
    parser.add_argument("--workers", type=int, default=2, help="Of the local cluster.")
    parser.add_argument("--memory", default="3GB", help="Per worker of the local cluster.")
    parser.add_argument("--scheduler", help="Your cluster's address or scheduler file.")
    parser.add_argument("--tls", help="Its certificates.")
    parser.add_argument("--store", help="Where to put a scratch store that workers can reach.")
    parser.add_argument("--output", type=Path, default=Path("scale"))
    options = parser.parse_args()
    with ExitStack() as stack:
        store = ehrscale.Store(options.store or stack.enter_context(tempfile.TemporaryDirectory()))
        client = stack.enter_context(
            connect(options.scheduler, options.tls)
            if options.scheduler
            else local_cluster(options.workers, options.memory)
        )
        threads = client.nthreads()
        study(client, store.url, 2000 * len(threads), model=False)  # Loads the compiled kernels.
        report = {"data": "synthetic", "client": machine(), "workers": len(threads)}
        report |= {"threads": sum(threads.values()), "runs": []}
        for subjects in options.subjects:
            report["runs"].append(study(client, store.url, subjects, options.model))
            options.output.with_suffix(".json").write_text(json.dumps(report, indent=2) + "\n")
    title = f"Synthetic records on {report['workers']} workers"
    plot(report["runs"], title, options.output.with_suffix(".png"))
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
