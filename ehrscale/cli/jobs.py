"""Commands for submitted jobs."""

import sys
import textwrap
from typing import Annotated

import typer
from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, StoreUrl
from ehrscale.cli.output import print_columns, print_json, print_result
lazy from ehrscale.store.jobs import Job, JobStatus

app = typer.Typer(help="List, follow, wait for and cancel submitted jobs.")
JobId = Annotated[str, Argument(metavar="ID")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="Give up waiting after this.")]


@app.callback(invoke_without_command=True)
def list_jobs(context: typer.Context, store_url: StoreUrl = None, as_json: AsJson = False) -> None:
    """List the store's jobs, unless a subcommand follows."""
    context.obj = store_url  # A subcommand falls back on a `--store` that stands before it.
    if context.invoked_subcommand:
        return
    store = ehrscale.Store(store_url)
    statuses = [job.status() for job in store.jobs()]
    if as_json:
        print_json([status.model_dump(mode="json") for status in statuses])
    elif statuses:
        rows = [
            [status.id, status.name, status.state, textwrap.shorten(_detail(status), 70)]
            for status in statuses
        ]
        print_columns([["job", "pipeline", "state", ""], *rows])
    else:
        print(f"There are no jobs in {store.url}.", file=sys.stderr)


@app.command()
def show(
    context: typer.Context, id: JobId, store_url: StoreUrl = None, as_json: AsJson = False
) -> None:
    """Show a job's state, and its summary or why it failed."""
    _print_status(_find_job(context, store_url, id).status(), as_json)


@app.command()
def wait(
    context: typer.Context,
    id: JobId,
    timeout: Timeout = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a job. Exits with 2 unless it ends well."""
    _print_status(_find_job(context, store_url, id).wait(timeout), as_json)


@app.command()
def follow(
    context: typer.Context, id: JobId, store_url: StoreUrl = None, as_json: AsJson = False
) -> None:
    """Wait for a job, and show its progress. Ctrl-C leaves the job running."""
    job = _find_job(context, store_url, id)
    last_line = None
    for status in job.follow():
        line = f"{status.state}  {_detail(status)}"
        if line != last_line and not status.is_over:
            print(line, file=sys.stderr)
            last_line = line
    _print_status(job.wait(), as_json)


@app.command()
def cancel(
    context: typer.Context, id: JobId, store_url: StoreUrl = None, as_json: AsJson = False
) -> None:
    """Stop a job. A later run resumes from its finished parts."""
    _print_status(_find_job(context, store_url, id).cancel(), as_json)


def _find_job(context: typer.Context, store_url: str | None, id: str) -> Job:
    return ehrscale.Store(store_url or context.obj).job(id)


def _detail(status: JobStatus) -> str:
    """Say what a job made, why it failed, or how far it is."""
    if status.version:
        return f"{status.name}@{status.version}"
    if status.error:
        return status.error
    step = status.step
    if not step or status.is_over:
        return ""
    return f"{step.label} {step.done}/{step.total}" if step.total else step.label


def _print_status(status: JobStatus, as_json: bool) -> None:
    text = f"job       {status.id} of {status.name}: {status.state}\n"
    text += status.summary or _detail(status)
    print_result(status.model_dump(mode="json"), text.strip(), as_json)
