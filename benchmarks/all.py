"""Rerun every published comparison, each peer in an environment of its own.

It takes about two hours on two cores. Each result goes to the screen, and to OUTPUT/NAME.txt.
"""

import argparse
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PHYSIONET = "data/physionet2012"
SMALL = "--repeats 1 --subjects {} --shard-subjects {}"
SCRIPTS = {
    "windowed-polars": "windowed.py polars",
    "windowed-polars-visits": "windowed.py polars --predictions visit "
    + SMALL.format(50000, 12500),
    "windowed-duckdb": "windowed.py duckdb --subjects 100000",
    "windowed-femr": "windowed.py femr " + SMALL.format(20000, 10000),
    "windowed-temporian": "windowed.py temporian " + SMALL.format(4000, 500),
    "windowed-meds-tab": "windowed.py meds_tab " + SMALL.format(500, 250),
    "ingest-csv": "ingest.py csv",
    "ingest-meds": "ingest.py meds",
    "cohort": "cohort.py",
    "study": "study.py pipelines/physionet2012_mortality.yaml",
    "forest": "weights.py forest",
    "weighting": "weights.py weighting",
    "shapelets": f"shapelets.py {PHYSIONET}",
    "trends": f"trends.py {PHYSIONET}",
    "mining": f"patterns.py mining {PHYSIONET}",
    "rules": f"patterns.py rules {PHYSIONET}",
    "autoencoder": "autoencoder.py epoch",
    "lookup": "lookup.py",
    "training-demo": "training.py",
    "training-physionet": "training.py --physionet2019 data/physionet2019/training_setA.zip",
    "start-up": "waits.py start-up",
}


def commands(output: Path) -> dict[str, list[str]]:
    found = {name: f"benchmarks/{line}".split() for name, line in SCRIPTS.items()}
    for file in sorted((ROOT / "pipelines").glob("*.yaml")):
        if file.stem.startswith(("study_", "physionet")):
            verb = "compare" if file.stem.startswith("study_") else "run"
            found[file.stem] = ["-m", "ehrscale", verb, str(file), "--store", str(output / "store")]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], metavar="GLOB", help="Default: all.")
    parser.add_argument("--output", type=Path, default=ROOT / ".tools/results")
    parser.add_argument("--list", action="store_true", help="Show the commands, and run none.")
    options = parser.parse_args()
    output, failed = options.output.resolve(), []
    output.mkdir(parents=True, exist_ok=True)
    every = commands(output)
    chosen = [name for name in every if any(fnmatch(name, glob) for glob in options.names)]
    if not chosen:
        sys.exit(f"No comparison has that name. Choose from: {', '.join(every)}.")
    for name in chosen:
        print(f"== {name}: python {' '.join(every[name])}", flush=True)
        if not options.list:
            command = [sys.executable, *every[name]]
            done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
            (output / f"{name}.txt").write_text(done.stdout)
            print(done.stdout, flush=True)
            if done.returncode:
                failed.append(name)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
