"""In-hospital mortality from synthetic stays, against ACES on the same MEDS files.

python benchmarks/cohort.py --subjects 100000
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import polars as pl
import yaml
from common import machine, measure
from environments import HAS_PEERS, program

import ehrscale

COHORT = {
    "kind": "outcome",
    "index": "HOSPITAL_ADMISSION*",
    "offset": "24h",
    "outcome": "MEDS_DEATH",
    "until": "HOSPITAL_DISCHARGE*",
}
TASK = """
predicates:
  admission: {code: {regex: "^HOSPITAL_ADMISSION"}}
  discharge: {code: {regex: "^HOSPITAL_DISCHARGE"}}
  death: {code: MEDS_DEATH}
  end: {expr: "or(discharge, death)"}
trigger: admission
windows:
  input:
    start: trigger
    end: start + 24h
    start_inclusive: false
    end_inclusive: true
    has: {end: "(None, 0)"}
    index_timestamp: end
  target:
    start: input.end
    end: start -> end
    start_inclusive: false
    end_inclusive: true
    label: death
"""
KEYS = ["subject_id", "prediction_time"]


def run_aces(command: Path, meds: Path, folder: Path) -> tuple[float, pl.DataFrame]:
    (folder / "task.yaml").write_text(TASK)
    shards = [str(p.relative_to(meds / "data"))[:-8] for p in (meds / "data").rglob("*.parquet")]
    arguments = ["-m", f"cohort_dir={folder}", "cohort_name=task", "data=sharded"]
    arguments += ["data.standard=meds", f"data.root={meds}/data", f"data.shard={','.join(shards)}"]
    started = time.perf_counter()
    subprocess.run([command, *arguments], check=True, capture_output=True, cwd=folder)
    seconds = time.perf_counter() - started
    labels = pl.concat(map(pl.read_parquet, (folder / "task").rglob("*.parquet")))
    return seconds, labels.select(*KEYS, aces="boolean_value")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=100_000)
    parser.add_argument("--meds", type=Path, help="A MEDS data set to use instead.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        meds = options.meds.resolve() if options.meds else folder / "meds"
        if not options.meds:
            source = {"format": "synthetic", "scenario": "hospital", "subjects": options.subjects}
            made = ehrscale.run({"name": "s", "events": source}, store=folder / "s", progress=False)
            made.events.to_meds(meds)
        pipeline = {"name": "p", "events": {"format": "meds", "path": str(meds)}, "cohort": COHORT}
        (folder / "p.yaml").write_text(yaml.safe_dump(pipeline))
        command = "-m", "ehrscale", "run", folder / "p.yaml", "--store", folder / "store"
        measure(*command[:-1], folder / "warm-up", quiet=True)  # Compiles.
        from_files = measure(*command[:-1], folder / "fresh", quiet=True).seconds
        measure(*command, "--until", "events", quiet=True)
        cohort = measure(*command, quiet=True)
        print(machine(), cohort.output, sep="\n")
        print(f"ehrscale: {from_files:.1f} s from the files, {cohort.seconds:.1f} s from stored")
        if not HAS_PEERS:
            return
        seconds, theirs = run_aces(program("aces", "aces-cli"), meds, folder)
        record = ehrscale.Store(folder / "store").manifest("p").cohort
        ours = pl.read_parquet([folder / "store" / part.path for part in record.parts])
    print(
        f"ACES: {seconds:.1f} s, {seconds / from_files:.1f} times ours from the MEDS files "
        f"and {seconds / cohort.seconds:.1f} times ours from stored events"
    )
    print(ours.join(theirs, on=KEYS, how="full").group_by("label", "aces").len().sort(pl.all()))


if __name__ == "__main__":
    main()
