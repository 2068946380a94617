"""Default XGBoost from stored features, as whole processes, against release 0.1.0 and a script.

    python benchmarks/training.py --subjects 200000
    python benchmarks/training.py --subjects 2000000 --workers 2 --no-script
    python benchmarks/training.py --physionet2019 data/physionet2019/training_setA.zip

Without `--physionet2019` the pipeline is the demo, whose records are synthetic.
"""

import argparse
import json
import statistics
import sys
import tempfile
import zipfile
from contextlib import ExitStack
from pathlib import Path

import polars as pl
import yaml
from common import Measured, in_a_child, machine, measure
from environments import program
from sklearn.metrics import roc_auc_score
from watch import cluster_processes

import ehrscale

HOURLY = {"subject": "stay", "time": "ICULOS", "elapsed": "h", "path": "hours.parquet"}
SEPSIS = {
    "name": "p",
    "events": {"format": "table", "tables": [HOURLY | {"columns": "*"}]},
    "cohort": {"kind": "labels", "label": "SepsisLabel", **HOURLY},
    "features": {"w": {"kind": "windowed"}},
    "model": {"kind": "xgboost"},
}


def write_hours(archive: Path, folder: Path) -> None:
    """One Parquet table, since the release would take minutes over the small files."""
    with zipfile.ZipFile(archive) as stays:
        names = sorted(name for name in stays.namelist() if name.endswith(".psv"))
        lines = [
            f"{Path(name).stem}|{line}"
            for name in names
            for line in stays.read(name).decode().splitlines()[1:]
        ]
        header = f"stay|{stays.read(names[0]).decode().splitlines()[0]}"
    text = "\n".join([header, *lines]).encode()
    hours = pl.read_csv(text, separator="|", null_values="NaN", infer_schema_length=None)
    hours.write_parquet(folder / "hours.parquet")


def train(python: Path, folder: Path, store: str, options: argparse.Namespace) -> dict:
    """Store the features, and then time one process for each seed."""
    with ExitStack() as stack:
        command = ["-m", "ehrscale", "run", folder / "p.yaml", "--store", folder / store, "--json"]
        if options.workers:
            scheduler = stack.enter_context(cluster_processes(options.workers, "6GB", python))
            command += ["--scheduler", scheduler]

        def run(*more: str) -> Measured:
            return measure(*command, *more, python=python, quiet=True)

        measure(
            "-m", "ehrscale", "demo", "--store", folder / "demo" / store, python=python, quiet=True
        )
        first = run("--until", "features")
        runs = [run("--set", f"model.seed={seed}") for seed in range(options.seeds)]
    summaries = [json.loads(each.output[each.output.index("{") :]) for each in runs]
    figures = {
        "seconds": round(statistics.mean(each.seconds for each in runs), 1),
        "auroc": round(statistics.mean(s["held_out"]["metrics"]["auroc"] for s in summaries), 4),
        "peak_gb": round(max(each.peak_gb for each in (first, *runs)), 2),
    }
    print(store, figures, flush=True)
    return figures


def export_and_train(folder: Path, our_auroc: float) -> dict:
    """Time the script as it stops by itself, and when it is told how many rounds match ours."""
    import xgboost

    script = Path(__file__).parent / "peers/train_xgboost.py"
    command = script, folder / "ours", "p", folder / "model.ubj"
    run = measure(*command)
    held_out = ehrscale.Store(folder / "ours").features("p").select(split="held_out")
    matrix, labels = xgboost.DMatrix(held_out.to_scipy()), held_out.rows()["label"]
    booster = xgboost.Booster(model_file=folder / "model.ubj")
    aurocs = [
        roc_auc_score(labels, booster.predict(matrix, iteration_range=(0, rounds + 1)))
        for rounds in range(booster.num_boosted_rounds())
    ]
    enough = next((i + 1 for i, auroc in enumerate(aurocs) if auroc >= our_auroc), len(aurocs))
    told = measure(*command, enough)
    return {
        name: {
            "seconds": round(each.seconds, 1),
            "auroc": round(aurocs[rounds - 1], 4),
            "peak_gb": round(each.peak_gb, 2),
            "rounds": rounds,
        }
        for name, each, rounds in (("script", run, len(aurocs)), ("told_script", told, enough))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--physionet2019", type=Path, metavar="ZIP")
    parser.add_argument("--subjects", type=int, default=200_000)
    parser.add_argument("--workers", type=int, help="Use so many worker processes.")
    parser.add_argument("--seeds", type=int, default=1, help="Figures are means over so many.")
    parser.add_argument("--no-script", action="store_true", help="Leave out the export.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if options.physionet2019:
            in_a_child(write_hours, options.physionet2019, folder)
            pipeline = SEPSIS
        else:
            pipeline = yaml.safe_load(Path(ehrscale.DEMO).read_text()) | {"name": "p"}
            pipeline["events"]["subjects"] = options.subjects
        (folder / "p.yaml").write_text(json.dumps(pipeline))
        report = {"ours": train(Path(sys.executable), folder, "ours", options)}
        report["release"] = train(program("release"), folder, "release", options)
        if not options.no_script:
            report |= export_and_train(folder, report["ours"]["auroc"])
    for peer in report.keys() - {"ours"}:
        report[peer]["times_as_long"] = round(
            report[peer]["seconds"] / report["ours"]["seconds"], 2
        )
    print(machine(), json.dumps(report), sep="\n")


if __name__ == "__main__":
    main()
