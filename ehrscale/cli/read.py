"""Commands that take things out of a store."""

import os
import sys
from typing import Annotated

from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, OutputOption, Reference, SplitName, StoreUrl
from ehrscale.cli.output import output_tables, print_features
from ehrscale.core.errors import SpecError

Plugins = Annotated[
    list[str] | None, Option("--plugin", metavar="FILE.py", help="A file with kinds of your own.")
]


def query(
    reference: Reference,
    # In `--subjects 3 5 8`, the parser takes 5 and 8 for arguments.
    more_subjects: Annotated[list[str] | None, Argument(hidden=True, metavar="")] = None,
    subjects: Annotated[
        list[str] | None, Option(metavar="IDS", help="Ids, separated by commas or spaces.")
    ] = None,
    features: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Names or globs, as in 'recent/*/mean'.")
    ] = None,
    blocks: Annotated[list[str] | None, Option("--block", metavar="NAME")] = None,
    split: SplitName = None,
    start: Annotated[str | None, Option(metavar="TIME", help="The first prediction time.")] = None,
    end: Annotated[str | None, Option(metavar="TIME", help="The last prediction time.")] = None,
    at: Annotated[
        str | None,
        Option(metavar="FILE", help="The latest row at or before each subject_id and time."),
    ] = None,
    sparse: Annotated[
        str | None, Option(metavar="FOLDER", help="Write Matrix Market files, for R.")
    ] = None,
    long: Annotated[bool, Option("--long", help="One line per cell that is not empty.")] = False,
    output: OutputOption = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Print or export features."""
    if more_subjects and not subjects:
        raise SpecError(
            f"Unexpected argument '{more_subjects[0]}'. Quote each glob, with its own --features."
        )
    if sum(map(bool, (at, sparse, long))) > 1 or (sparse and output):
        raise SpecError(
            "Give only one of --at, --long and --sparse, and no --output with --sparse."
        )
    subject_lists = [*(subjects or []), *(more_subjects or [])]
    ids = [subject for text in subject_lists for subject in text.split(",")]
    store = ehrscale.Store(store_url)
    if output:
        store.check_output(reference, output)
    if output and at and os.path.realpath(output) == os.path.realpath(at):
        raise SpecError(f"--output would replace {at}, which --at reads. Name another file.")
    selection = store.features(reference).select(
        subjects=ids or None, split=split, start=start, end=end, blocks=blocks, features=features
    )
    if sparse:
        print(f"Wrote {selection.write_sparse(sparse):,} rows to {sparse}", file=sys.stderr)
    elif at:
        output_tables(iter([selection.at(at)]), output, as_json)
    elif output:
        print(f"Wrote {selection.write(output, long=long):,} rows to {output}", file=sys.stderr)
    else:
        print_features(selection, long, as_json)


def predict(
    reference: Reference,
    split: SplitName = None,
    output: OutputOption = None,
    plugins: Plugins = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Print or export a model's predictions for its cohort."""
    for plugin in plugins or ():
        ehrscale.load_plugin(plugin)
    store = ehrscale.Store(store_url)
    if output:
        store.check_output(reference, output)
    output_tables(store.model(reference).prediction_tables(split=split), output, as_json)


def report(
    reference: Reference,
    output: Annotated[str, Option("--output", "-o", metavar="FILE.html")],
    min_count: Annotated[int, Option(min=1, help="Hide counts under this.")] = 11,
    plugins: Plugins = None,
    store_url: StoreUrl = None,
) -> None:
    """Write one self-contained HTML page on a run or a study."""
    for plugin in plugins or ():
        ehrscale.load_plugin(plugin)
    ehrscale.Store(store_url).report(reference, output, min_count=min_count)
    print(f"Wrote {output}", file=sys.stderr)


def export(
    reference: Reference,
    meds: Annotated[str, Option(metavar="FOLDER", help="A new folder for the MEDS data set.")],
    store_url: StoreUrl = None,
) -> None:
    """Export a version's events, codes, splits and labels as MEDS."""
    count = ehrscale.Store(store_url).events(reference).to_meds(meds)
    print(f"Wrote {count:,} events to {meds}", file=sys.stderr)
