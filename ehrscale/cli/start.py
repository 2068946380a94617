"""Commands that help to start a pipeline."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, SetOption, StoreUrl
from ehrscale.cli.output import print_json
from ehrscale.cli.run import run
lazy from ehrscale.manual.options import json_schema, options_page

_NEXT_COMMANDS = (
    "query demo --features 'labs/*/last' --split held_out",
    "predict demo --split held_out --output predictions.csv",
    "report demo --output report.html",
)


def demo(
    show: Annotated[bool, Option("--show", help="Print its pipeline, to adapt it.")] = False,
    settings: SetOption = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Run the main job on synthetic records, from events to a scored model."""
    if show:
        print(Path(ehrscale.DEMO).read_text(), end="")
        return
    run(ehrscale.DEMO, settings=settings, store_url=store_url, as_json=as_json)
    store_option = f" --store {shlex.quote(store_url)}" if store_url else ""
    print("\nTry:", file=sys.stderr)
    for command in _NEXT_COMMANDS:
        print(f"  ehrscale {command}{store_option}", file=sys.stderr)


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


def schema(
    study: Annotated[bool, Option("--study", help="That of a study file.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Every key, as a page to read.")] = False,
) -> None:
    """Print the JSON Schema of a pipeline file, for editors."""
    if markdown:
        print(options_page(), end="")
    else:
        print_json(json_schema(ehrscale.Study if study else ehrscale.Pipeline))
