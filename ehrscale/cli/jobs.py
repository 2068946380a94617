"""Commands for submitted jobs."""

import sys
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, StoreUrl
from ehrscale.cli.output import print_columns, print_json, report

if TYPE_CHECKING:
    from ehrscale.store.jobs import Job, Status

app = typer.Typer(help="List, follow, wait for and cancel submitted jobs.")
JobId = Annotated[str, Argument(metavar="ID")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="Give up waiting after this.")]


@app.callback(invoke_without_command=True)
def listing(context: typer.Context, store: StoreUrl = None, as_json: AsJson = False) -> None:
    context.obj = store
    if context.invoked_subcommand:
        return
    opened = ehrscale.Store(store)
    statuses = [job.status() for job in opened.jobs()]
    if as_json:
        print_json([status.model_dump(mode="json") for status in statuses])
    elif statuses:
        rows = [[s.id, s.name, s.state, textwrap.shorten(_detail(s), 70)] for s in statuses]
        print_columns([["job", "pipeline", "state", ""], *rows])
    else:
        print(f"There are no jobs in {opened.url}.", file=sys.stderr)


@app.command()
def show(
    context: typer.Context, id: JobId, store: StoreUrl = None, as_json: AsJson = False
) -> None:
    """Show a job's state, and its summary or why it failed."""
    _show(_job(context, store, id).status(), as_json)


@app.command()
def wait(
    context: typer.Context,
    id: JobId,
    timeout: Timeout = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a job. Exits with 2 unless it ends well."""
    _show(_job(context, store, id).wait(timeout), as_json)


@app.command()
def follow(
    context: typer.Context, id: JobId, store: StoreUrl = None, as_json: AsJson = False
) -> None:
    """Wait for a job, and show its progress. Ctrl-C leaves the job running."""
    job, shown = _job(context, store, id), None
    for status in job.follow():
        if not status.is_over and (line := f"{status.state}  {_detail(status)}") != shown:
            print(shown := line, file=sys.stderr)
    _show(job.wait(), as_json)


@app.command()
def cancel(
    context: typer.Context, id: JobId, store: StoreUrl = None, as_json: AsJson = False
) -> None:
    """Stop a job. A later run resumes from its finished parts."""
    _show(_job(context, store, id).cancel(), as_json)


def _job(context: typer.Context, store: str | None, id: str) -> "Job":
    return ehrscale.Store(store or context.obj).job(id)


def _detail(status: "Status") -> str:
    if status.version:
        return f"{status.name}@{status.version}"
    if status.error or not (step := status.step) or status.is_over:
        return status.error or ""
    return f"{step.label} {step.done}/{step.total}" if step.total else step.label


def _show(status: "Status", as_json: bool) -> None:
    text = f"job       {status.id} of {status.name}: {status.state}\n"
    text += status.summary or _detail(status)
    report(status.model_dump(mode="json"), text.strip(), as_json)
