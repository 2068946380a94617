"""Commands that say what a store holds."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, OutputOption, Reference, StoreUrl
from ehrscale.cli.output import output_tables, print_columns, print_json, shortened, under_heading
from ehrscale.core.errors import SpecError
lazy from ehrscale.core.yaml_text import dump_yaml
lazy from ehrscale.pipeline.summary import as_text, summary_lines

_MAX_LINES = 20


def ls(
    name: Annotated[str | None, Argument(help="One pipeline. Default: all.")] = None,
    subject: Annotated[str | None, Option(metavar="ID", help="Those that hold a subject.")] = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """List the versions in the store."""
    store = ehrscale.Store(store_url)
    summaries = store.ls(name, subject=subject)
    if as_json:
        print_json(summaries)
    elif summaries:
        header = ["version", "created (UTC)", "events", "rows", "columns", "held out", "tags"]
        print_columns([header, *map(_version_row, summaries)])
    else:
        which = "such versions" if subject else "versions"
        print(f"There are no {which} in {store.url}.", file=sys.stderr)


def search(
    text: Annotated[list[str], Argument(help="Words to find in names and descriptions.")],
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Find codes and features in the latest version of every pipeline."""
    store = ehrscale.Store(store_url)
    matches = store.search(" ".join(text))
    if matches.is_empty() and not as_json:
        print(f"No code or feature in {store.url} has these words.", file=sys.stderr)
        return
    output_tables(iter([matches]), None, as_json)


def describe(
    reference: Reference,
    columns: Annotated[bool, Option("--columns", help="List the feature columns.")] = False,
    codes: Annotated[bool, Option("--codes", help="Profile the events, code by code.")] = False,
    tables: Annotated[bool, Option("--tables", help="Account for each table's rows.")] = False,
    set_aside: Annotated[bool, Option("--set-aside", help="List the rows set aside.")] = False,
    output: OutputOption = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show a version: its summary, lineage and spec."""
    store = ehrscale.Store(store_url)
    if sum([columns, codes, tables, set_aside]) > 1:
        raise SpecError("Give only one of --columns, --codes, --tables and --set-aside.")
    if output:
        store.check_output(reference, output)
    if codes:
        table = store.events(reference).profile()
    elif tables:
        table = store.events(reference).tables()
    elif set_aside:
        table = store.set_aside(reference)
    elif columns or output:
        table = store.features(reference).columns
    else:
        _print_description(store, reference, as_json)
        return
    output_tables(iter([table]), output, as_json)


def _version_row(summary: dict[str, Any]) -> list[str]:
    columns = sum(block["columns"] for block in summary["features"].values())
    return [
        f"{summary['name']}@{summary['version']}",
        summary["created"][:19].replace("T", " "),
        f"{summary['events']['stored']:,}",
        f"{summary['cohort']['rows']:,}" if summary["cohort"] else "-",
        f"{columns:,}" if summary["features"] else "-",
        _first_metric(summary),
        ", ".join(summary["tags"]),
    ]


def _first_metric(summary: dict[str, Any]) -> str:
    metrics = summary["held_out"]["metrics"] if summary["held_out"] else {}
    for name, value in metrics.items():
        if value is not None:
            return f"{name.upper()} {value:.3f}"
    return "study" if summary["is_study"] else "-"


def _print_description(store: ehrscale.Store, reference: str, as_json: bool) -> None:
    summary = store.describe(reference)
    study = store.study(reference) if summary["is_study"] else None
    # People stop a run at its events in order to look at the codes.
    profile = [] if summary["cohort"] else store.events(reference).profile().to_dicts()
    if as_json:
        if profile:
            summary["profile"] = profile
        if study:
            summary["study"] = study.summary()
        print_json(summary)
        return
    libraries = ", ".join(f"{name} {version}" for name, version in summary["libraries"].items())
    lines = [
        ("version", f"{summary['name']}@{summary['version']}, made {summary['created']}"),
        *summary_lines(summary),
        *(study.lines() if study else ()),
        *under_heading("codes", [_profile_line(code) for code in profile], _MAX_LINES),
        *under_heading("tags", summary["tags"]),
        *under_heading("lineage", _lineage_lines(summary["lineage"])),
        ("libraries", libraries),
        *under_heading("spec", dump_yaml(summary["spec"]).splitlines()),
    ]
    print(as_text(lines))


def _profile_line(code: dict[str, Any]) -> str:
    name = f"{code['code']} ({code['description']})" if code["description"] else code["code"]
    values = f", values {code['min']:g} to {code['max']:g}" if code["min"] is not None else ""
    return f"{name}: {code['events']:,} events in {code['prevalence']:.0%} of subjects{values}"


def _lineage_lines(lineage: dict[str, Any]) -> list[str]:
    """List each step, with a fingerprint of its content, above what it was made from."""
    lines = []
    if model := lineage["model"]:
        lines.append(f"model {model['content']}")
    for name, block in lineage["features"].items():
        lines.append(f"block {name} {block['content']}, by kernels {block['kernels']}")
    for name in ("cohort", "events"):
        if step := lineage[name]:
            lines.append(f"{name} {step['content']}")
            if step["files"] or name == "events":  # A cohort may come from the events alone.
                lines += _file_lines(step["files"])
    if stored_by := lineage["events"]["stored_by"]:
        lines.append(f"  as stored by {stored_by}")
    if fitted := lineage["fitted"]:
        lines += [f"fitted by {fitted['version']}", *_file_lines(fitted["files"])]
    return lines


def _file_lines(files: list[dict[str, Any]]) -> list[str]:
    texts = [f"{file['url']} ({file['rows']:,} rows, xxh3 {file['checksum']})" for file in files]
    return [f"  from {text}" for text in shortened(texts or ["the synthetic source"], _MAX_LINES)]
