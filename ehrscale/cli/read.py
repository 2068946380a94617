"""Commands that take things out of a store."""

import os
import sys
from typing import Annotated

from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, Output, Reference, SplitName, StoreUrl
from ehrscale.cli.output import emit
from ehrscale.core.errors import SpecError


def query(
    reference: Reference,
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
    output: Output = None,
    store: StoreUrl = None,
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
    ids = [one for some in (subjects or []) + (more_subjects or []) for one in some.split(",")]
    opened = ehrscale.Store(store)
    if output:
        opened.check_output(reference, output)
    if output and at and os.path.realpath(output) == os.path.realpath(at):
        raise SpecError(f"--output would replace {at}, which --at reads. Name another file.")
    chosen = opened.features(reference)
    chosen = chosen.select(
        subjects=ids or None, split=split, start=start, end=end, blocks=blocks, features=features
    )
    if sparse:
        print(f"Wrote {chosen.write_sparse(sparse):,} rows to {sparse}", file=sys.stderr)
    else:
        emit(iter([chosen.at(at)]) if at else chosen.tables(long=long), output, as_json)


def predict(
    reference: Reference,
    split: SplitName = None,
    output: Output = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Print or export a model's predictions for its cohort."""
    opened = ehrscale.Store(store)
    if output:
        opened.check_output(reference, output)
    emit(opened.model(reference).prediction_tables(split=split), output, as_json)


def report(
    reference: Reference,
    output: Annotated[str, Option("--output", "-o", metavar="FILE.html")],
    min_count: Annotated[int, Option(min=1, help="Hide counts under this.")] = 11,
    plugins: Annotated[
        list[str] | None, Option("--plugin", metavar="FILE.py", help="A family of your own.")
    ] = None,
    store: StoreUrl = None,
) -> None:
    """Write one self-contained HTML page on a run or a study."""
    for plugin in plugins or ():
        ehrscale.load_plugin(plugin)
    ehrscale.Store(store).report(reference, output, min_count=min_count)
    print(f"Wrote {output}", file=sys.stderr)


def export(
    reference: Reference,
    meds: Annotated[str, Option(metavar="FOLDER", help="A new folder for the MEDS data set.")],
    store: StoreUrl = None,
) -> None:
    """Export a version's events, codes, splits and labels as MEDS."""
    count = ehrscale.Store(store).events(reference).to_meds(meds)
    print(f"Wrote {count:,} events to {meds}", file=sys.stderr)
