"""Other things that users wait for, each as whole processes.

python benchmarks/waits.py start-up       # compiling and read-only commands, against 0.1.0
python benchmarks/waits.py busy           # two demos at once against one
python benchmarks/waits.py workers        # two worker processes against one
python benchmarks/waits.py files FOLDER   # PhysioNet 2019, unpacked, against a bare loop
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import WINDOWED, machine, measure
from environments import program
from watch import cluster_processes

READ_ONLY = ("ls", "describe demo", "query demo --subjects 3")


def seconds_of(*arguments: object, store: Path, python: object = sys.executable) -> float:
    return measure(
        "-m", "ehrscale", *arguments, "--store", store, python=python, quiet=True
    ).seconds


def start_up(folder: Path, options: argparse.Namespace) -> None:
    for who, python in {"ours": sys.executable, "release": program("release")}.items():
        os.environ["NUMBA_CACHE_DIR"] = str(folder / f"{who}-kernels")
        store = folder / who
        cold = seconds_of("demo", store=folder / f"{who}-cold", python=python)
        warm = seconds_of("demo", store=store, python=python)
        print(f"{who}: the first demo {cold:.1f} s, a later one {warm:.1f} s")
        for command in READ_ONLY:
            runs = [
                seconds_of(*command.split(), store=store, python=python)
                for _ in range(options.repeats)
            ]
            print(f"  {command}: {statistics.median(runs):.2f} s", flush=True)


def busy(folder: Path, options: argparse.Namespace) -> None:
    def demos(count: int) -> float:
        started = time.perf_counter()
        stores = [folder / uuid.uuid4().hex for _ in range(count)]
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda store: seconds_of("demo", store=store), stores))
        return time.perf_counter() - started

    demos(1)
    runs = [(demos(1), demos(2)) for _ in range(options.repeats)]
    one, two = map(statistics.median, zip(*runs, strict=True))
    print(f"one demo {one:.1f} s, two at once {two:.1f} s: {two / one:.2f} times as long")


def workers(folder: Path, options: argparse.Namespace) -> None:
    pipeline = {
        "name": "p",
        "events": {"format": "synthetic", "subjects": options.subjects},
        "cohort": {"kind": "labels"},
        "features": {"all": WINDOWED},
    }
    (folder / "p.yaml").write_text(json.dumps(pipeline))
    seconds = []
    for count in (1, 2):
        with cluster_processes(count, "3GB", sys.executable) as scheduler:
            command = "run", folder / "p.yaml", "--scheduler", scheduler
            seconds_of(*command, "--set", "events.subjects=10000", store=folder / f"warm-{count}")
            seconds.append(seconds_of(*command, store=folder / f"store-{count}"))
    one, two = seconds
    print(f"one worker {one:.1f} s, two {two:.1f} s: {one / two:.2f} times as fast")


def files(folder: Path, options: argparse.Namespace) -> None:
    hourly = {"path": str(options.folder.resolve()), "subject": "{file}", "time": "ICULOS"}
    hourly["elapsed"] = "h"
    pipeline = {
        "name": "p",
        "events": {"format": "table", "tables": [hourly | {"columns": "*"}]},
        "cohort": {"kind": "labels", "label": "SepsisLabel", **hourly},
    }
    (folder / "p.yaml").write_text(json.dumps(pipeline))
    loop = Path(__file__).parent / "peers/small_files_polars.py"
    runs = [
        (
            seconds_of("run", folder / "p.yaml", store=folder / str(number)),
            measure(loop, options.folder).seconds,
        )
        for number in range(options.repeats)
    ]
    ours, bare = map(statistics.median, zip(*runs, strict=True))
    print(f"ehrscale {ours:.1f} s, the bare loop {bare:.2f} s: {ours / bare:.1f} times as long")


def main() -> None:
    jobs = {"start-up": start_up, "busy": busy, "workers": workers, "files": files}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--subjects", type=int, default=500_000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        jobs[options.job](Path(scratch), options)


if __name__ == "__main__":
    main()
