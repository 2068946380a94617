"""The command line. Commands import the API when they run, so that `--help` is quick."""

import atexit
import gc
import logging
import os
import sys

import typer

from ehrscale.cli import browse, diff, jobs, read, run, start, upkeep
from ehrscale.core.errors import EhrscaleError

app = typer.Typer(
    help="Versioned, leak-free features and models from health records.",
    no_args_is_help=True,
    add_completion=False,
    # A pretty traceback can show local variables, and those hold patient data.
    pretty_exceptions_enable=False,
)
for command in (
    *(start.demo, start.init, run.run, run.submit, run.compare),
    *(read.query, read.predict, read.report, read.export),
    *(browse.ls, browse.describe, diff.diff),
    *(upkeep.tag, upkeep.verify, upkeep.drop, upkeep.gc, run.certificates, start.schema),
):
    app.command()(command)
app.add_typer(jobs.app, name="jobs")


def main() -> None:
    # Imports make a million objects that stay. Searching those for garbage, as they come and
    # again on exit, would take a fifth of a small job.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    logging.disable(logging.ERROR)  # Dask logs tracebacks of what the one message below explains.
    try:
        app(prog_name="ehrscale")
    except EhrscaleError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
