"""Commands that bring records in, and take them out again."""

import sys
from typing import Annotated

from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import Reference, StoreUrl


def init(
    files: Annotated[list[str], Argument(metavar="FILE...", help="Files, folders or a .zip.")],
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="A new file. Default: print it.")
    ] = None,
    expand: Annotated[
        bool, Option("--expand", help="Write out MIMIC's or OMOP's tables, to adapt them.")
    ] = False,
) -> None:
    """Draft a commented pipeline from your files."""
    text = ehrscale.init(*files, output=output, expand=expand)
    if output:
        print(f"Wrote {output}. Read it through, then: ehrscale run {output}", file=sys.stderr)
    else:
        print(text, end="")


def export(
    reference: Reference,
    meds: Annotated[str, Option(metavar="FOLDER", help="A new folder for the MEDS data set.")],
    store: StoreUrl = None,
) -> None:
    """Export a version's events, codes, splits and labels as MEDS."""
    count = ehrscale.Store(store).events(reference).to_meds(meds)
    print(f"Wrote {count:,} events to {meds}", file=sys.stderr)
