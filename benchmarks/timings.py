"""Time every part of ehrscale through the CLI and through Python, and print the table.

Each job runs on 1,000 synthetic subjects, on its full size, and on a tenth of that. The earlier
stages are stored beforehand. Results are kept in FOLDER, so a second call resumes.
"""

import argparse
import json
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from fnmatch import fnmatch
from multiprocessing import get_context
from pathlib import Path

import shapes
from common import machine, measure
from timed_jobs import JOBS, MILLION, Job

import ehrscale

STAGES = ["events", "cohort", "features", "model"]
SMALLEST = 1000


def pipeline_of(job: Job) -> dict:
    return {"name": "p", "events": {"format": "meds", "path": "data"}} | job.pipeline


def data_of(folder: Path, job: Job, subjects: int) -> Path:
    return folder / f"{job.shape}-{job.form}-{subjects}".replace(" ", "_")


def prepare(folder: Path, title: str, subjects: int) -> None:
    """Leave the data, and a store of their own with all that the job builds on."""
    job = JOBS[title]
    data, pipeline = data_of(folder, job, subjects), pipeline_of(job)
    if not data.exists():
        shapes.write(data, job.shape, job.form, subjects)
    stages = [stage for stage in STAGES if stage in pipeline]
    before = stages if job.call else stages[:-1]
    if stages[-1] == "features" and not job.call:
        before = ["events"]  # The cohort is part of the job, as in the windowed benchmark.
    shutil.rmtree(scratch := folder / "scratch", ignore_errors=True)
    scratch.mkdir()
    if before:
        with chdir(data):
            kept = ehrscale.run(pipeline, store="store", until=before[-1], progress=False).version
        shutil.copytree(data / "store", scratch / "store", copy_function=os.link)
        store = ehrscale.Store(scratch / "store")  # Other jobs' results must not be reused.
        store.drop(*(f"p@{own['version']}" for own in store.ls() if own["version"] != kept))
        store.gc()
    if job.command:
        with chdir(data):
            (scratch / "p.yaml").write_text(
                ehrscale.Pipeline(**pipeline).model_dump_json(exclude_unset=True)
            )
    (scratch / "labels").symlink_to(data / "labels")


def in_python(folder: Path, title: str, subjects: int) -> float:
    prepare(folder, title, subjects)
    job, store = JOBS[title], ehrscale.Store(folder / "scratch/store")
    os.sync()
    with chdir(data_of(folder, job, subjects)):
        started = time.perf_counter()
        if job.call:
            job.call(store, folder / "scratch")
        else:
            ehrscale.run(pipeline_of(job), store=store, progress=False)
        return time.perf_counter() - started


def timed(
    folder: Path, job: Job, subjects: int, worker: ProcessPoolExecutor, quick: bool
) -> dict[str, float]:
    """Python's time is that of a call in a process that has made the same call before."""
    found = {}
    if not (quick and job.command and subjects == MILLION):
        worker.submit(in_python, folder, job.title, SMALLEST).result()
        found["python"] = worker.submit(in_python, folder, job.title, subjects).result()
    if job.command:
        worker.submit(prepare, folder, job.title, subjects).result()
        arguments = [word.format(scratch=folder / "scratch") for word in job.command.split()]
        run = measure("-m", "ehrscale", *arguments, "--store", folder / "scratch/store", quiet=True)
        found |= {"cli": run.seconds, "gb": run.peak_gb}
    return found


def growth(small: dict[str, float], tenth: dict[str, float], full: dict[str, float]) -> list[str]:
    """Of time without start-up, and of memory."""
    seconds = full.get("python") or full["cli"] - (small["cli"] - small["python"])
    memory = f"{full['gb'] / tenth['gb']:.1f}" if "gb" in full else ""
    return [f"{seconds / tenth['python']:.1f}", memory]


def table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    lines = [
        "| Job | 1,000: CLI | Python | Subjects | CLI | Python | Peak GB | Time x | Memory x |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for title in filter(results.get, JOBS):
        own = {int(size): figures for size, figures in results[title].items()}
        most = max(own)
        small, tenth, full = own[SMALLEST], own.get(most // 10), own[most]
        cells = [
            *(f"{small[key]:.2f}" if key in small else "" for key in ("cli", "python")),
            f"{most:,}",
            *(f"{full[key]:.1f}" if key in full else "" for key in ("cli", "python", "gb")),
            *(growth(small, tenth, full) if tenth else ["", ""]),
        ]
        lines.append(f"| {' | '.join([title, *cells])} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For about 40 GB of data and stores.")
    parser.add_argument("--again", nargs="*", default=[], metavar="GLOB", help="Jobs to redo.")
    parser.add_argument("--only", nargs="*", default=["*"], metavar="GLOB", help="Jobs to run.")
    parser.add_argument("--sizes", nargs="*", type=int, help="Of those up to each job's own.")
    parser.add_argument("--quick", action="store_true", help="At 1M subjects, only the CLI.")
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(exist_ok=True)
    kept = folder / "timings.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    results = {t: r for t, r in results.items() if not any(fnmatch(t, g) for g in options.again)}
    # The work is done in another process, whose memory the CLI's processes do not inherit.
    with ProcessPoolExecutor(1, get_context("spawn")) as worker:
        for title in (title for glob in options.only for title in JOBS if fnmatch(title, glob)):
            job, own = JOBS[title], results.setdefault(title, {})
            sizes = options.sizes or [job.subjects // 10, job.subjects]
            for subjects in sorted({SMALLEST, *sizes}):
                if subjects <= job.subjects and str(subjects) not in own:
                    own[str(subjects)] = found = timed(folder, job, subjects, worker, options.quick)
                    kept.write_text(json.dumps(results))
                    figures = {key: round(figure, 2) for key, figure in found.items()}
                    print(title, subjects, figures, file=sys.stderr, flush=True)
    print(machine(), table(results), sep="\n\n")


if __name__ == "__main__":
    main()
