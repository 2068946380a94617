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
from timed_jobs import JOBS, Job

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
    shutil.rmtree(scratch := folder / "scratch", ignore_errors=True)
    scratch.mkdir()
    if before:
        with chdir(data):
            ehrscale.run(pipeline, store="store", until=before[-1], progress=False)
        shutil.copytree(data / "store", scratch / "store", copy_function=os.link)
        store = ehrscale.Store(scratch / "store")  # Other jobs' results must not be reused.
        store.drop(*(f"p@{older['version']}" for older in store.ls()[1:]))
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


def timed(folder: Path, job: Job, subjects: int, worker: ProcessPoolExecutor) -> dict[str, float]:
    """Python's time is that of a call in a process that has made the same call before."""
    if subjects == SMALLEST:
        worker.submit(in_python, folder, job.title, subjects).result()
    found = {"python": worker.submit(in_python, folder, job.title, subjects).result()}
    if job.command:
        worker.submit(prepare, folder, job.title, subjects).result()
        arguments = [word.format(scratch=folder / "scratch") for word in job.command.split()]
        run = measure("-m", "ehrscale", *arguments, "--store", folder / "scratch/store", quiet=True)
        found |= {"cli": run.seconds, "gb": run.peak_gb}
    return found


def sizes_of(job: Job) -> list[int]:
    return sorted({SMALLEST, job.subjects // 10, job.subjects})


def table(results: dict[str, dict[str, dict[str, float]]]) -> str:
    lines = [
        "| Job | 1,000: CLI | Python | Subjects | CLI | Python | Peak GB | Time x | Memory x |",
        "|---|---|---|---|---|---|---|---|---|",
    ]
    for title, job in JOBS.items():
        own = [results.get(title, {}).get(str(size), {}) for size in sizes_of(job)]
        small, tenth, full = own[0], own[-2], own[-1]
        growth = {key: full[key] / tenth[key] for key in full}
        cells = [
            *(f"{small[key]:.2f}" if key in small else "" for key in ("cli", "python")),
            f"{job.subjects:,}",
            *(f"{full[key]:.1f}" if key in full else "" for key in ("cli", "python", "gb")),
            *(f"{growth[key]:.1f}" if key in growth else "" for key in ("python", "gb")),
        ]
        lines += [f"| {' | '.join([title, *cells])} |"] if small else []
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="For about 40 GB of data and stores.")
    parser.add_argument("--again", nargs="*", default=[], metavar="GLOB", help="Jobs to redo.")
    parser.add_argument("--most", type=int, default=10**9, help="Leave out larger sizes.")
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(exist_ok=True)
    kept = folder / "timings.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}
    results = {t: r for t, r in results.items() if not any(fnmatch(t, g) for g in options.again)}
    # The work is done in another process, whose memory the CLI's processes do not inherit.
    with ProcessPoolExecutor(1, get_context("spawn")) as worker:
        for title, job in JOBS.items():
            own = results.setdefault(title, {})
            for subjects in sizes_of(job):
                if subjects <= options.most and str(subjects) not in own:
                    own[str(subjects)] = found = timed(folder, job, subjects, worker)
                    kept.write_text(json.dumps(results))
                    figures = {key: round(figure, 2) for key, figure in found.items()}
                    print(title, subjects, figures, file=sys.stderr, flush=True)
    print(machine(), table(results), sep="\n\n")


if __name__ == "__main__":
    main()
