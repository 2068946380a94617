"""The command line. Commands import the API when they run, so that `--help` is quick."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from ehrscale.cli import browse, diff, jobs, read, run, start, upkeep
from ehrscale.cli.logs import show_logs
from ehrscale.core.errors import EhrscaleError
from ehrscale.core.limits import cpu_limit

app = typer.Typer(
    help="Versioned, leak-free features and models from health records.",
    no_args_is_help=True,
    add_completion=False,
    # A pretty traceback can show local variables, and those hold patient data.
    pretty_exceptions_enable=False,
)
# The help lists them in this order.
_COMMANDS = (
    start.demo,
    start.init,
    run.run,
    run.submit,
    run.compare,
    read.query,
    read.predict,
    read.report,
    read.export,
    browse.ls,
    browse.search,
    browse.describe,
    diff.diff,
    upkeep.tag,
    upkeep.verify,
    upkeep.drop,
    upkeep.gc,
    run.certificates,
    start.schema,
)
for command in _COMMANDS:
    app.command()(command)
app.add_typer(jobs.app, name="jobs")


@app.callback()
def _apply_global_options(
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log each step on standard error.")
    ] = False,
) -> None:
    show_logs(verbose=verbose)


def main() -> None:
    """Run the command that the process was started with. A user's mistake exits with 2."""
    # Imports make a million objects that stay. Searching those for garbage, as they come and
    # again on exit, would take a fifth of a small job.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # These libraries size their pools as they load.
    os.environ.setdefault("POLARS_MAX_THREADS", str(cpu_limit()))
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # Its idle threads spin too.
    try:
        app(prog_name="ehrscale")
    except EhrscaleError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
