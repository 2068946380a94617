"""Commands that say what a store holds."""

import sys
from typing import Annotated, Any

from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, Output, Reference, StoreUrl
from ehrscale.cli.output import emit, headed, print_columns, print_json
from ehrscale.core.errors import SpecError


def ls(
    name: Annotated[str | None, Argument(help="One pipeline. Default: all.")] = None,
    subject: Annotated[str | None, Option(metavar="ID", help="Those that hold a subject.")] = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """List the versions in the store."""
    opened = ehrscale.Store(store)
    summaries = opened.ls(name, subject=subject)
    if as_json:
        print_json(summaries)
    elif summaries:
        header = ["version", "created (UTC)", "events", "rows", "columns", "held out", "tags"]
        print_columns([header, *map(_listed, summaries)])
    else:
        print(
            f"There are no {'such ' if subject else ''}versions in {opened.url}.", file=sys.stderr
        )


def describe(
    reference: Reference,
    columns: Annotated[bool, Option("--columns", help="List the feature columns.")] = False,
    codes: Annotated[bool, Option("--codes", help="Profile the events, code by code.")] = False,
    tables: Annotated[bool, Option("--tables", help="Account for each table's rows.")] = False,
    set_aside: Annotated[bool, Option("--set-aside", help="List the rows set aside.")] = False,
    output: Output = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show a version: its summary, lineage and spec."""
    from ehrscale.core.yaml_text import dump_yaml
    from ehrscale.pipeline.summary import as_text, summary_lines

    opened = ehrscale.Store(store)
    if columns + codes + tables + set_aside > 1:
        raise SpecError("Give only one of --columns, --codes, --tables and --set-aside.")
    if output:
        opened.check_output(reference, output)
    if columns or codes or tables or set_aside or output:
        events = opened.events(reference)
        if codes or tables:
            table = events.profile() if codes else events.tables()
        else:
            table = opened.set_aside(reference) if set_aside else opened.features(reference).columns
        emit(iter([table]), output, as_json)
        return
    described = opened.describe(reference)
    study = opened.study(reference) if described["is_study"] else None
    # A version that ends at its events is there to be looked at.
    profile = [] if described["cohort"] else opened.events(reference).profile().to_dicts()
    if as_json:
        more = {"profile": profile} if profile else {"study": study.summary()} if study else {}
        print_json(described | more)
        return
    libraries = ", ".join(f"{name} {version}" for name, version in described["libraries"].items())
    spec = dump_yaml(described["spec"])
    lines = [
        ("version", f"{described['name']}@{described['version']}, made {described['created']}"),
        *summary_lines(described),
        *(study.lines() if study else ()),
        *headed("codes", list(map(_profile_line, profile)), 20),
        *headed("tags", described["tags"]),
        *headed("lineage", _lineage_lines(described["lineage"])),
        ("libraries", libraries),
        *headed("spec", spec.splitlines()),
    ]
    print(as_text(lines))


def _profile_line(code: dict[str, Any]) -> str:
    name = f"{code['code']} ({code['description']})" if code["description"] else code["code"]
    values = f", values {code['min']:g} to {code['max']:g}" if code["min"] is not None else ""
    return f"{name}: {code['events']:,} events in {code['prevalence']:.0%} of subjects{values}"


def _lineage_lines(lineage: dict[str, Any]) -> list[str]:
    """Each step, with a fingerprint of its content, above what it was made from."""

    def files(step: dict[str, Any]) -> list[str]:
        each = [f"{f['url']} ({f['rows']:,} rows, xxh3 {f['checksum']})" for f in step["files"]]
        return [f"  from {text}" for _, text in headed("", each or ["the synthetic source"], 20)]

    lines = [f"model {lineage['model']['content']}"] if lineage["model"] else []
    for name, block in lineage["features"].items():
        lines.append(f"block {name} {block['content']}, by kernels {block['kernels']}")
    for step in filter(lineage.get, ("cohort", "events")):
        lines += [f"{step} {lineage[step]['content']}", *files(lineage[step])]
    if fitted := lineage["fitted"]:
        lines += [f"fitted by {fitted['version']}", *files(fitted)]
    return lines


def _listed(summary: dict[str, Any]) -> list[str]:
    metrics = summary["held_out"]["metrics"] if summary["held_out"] else {}
    scores = [f"{name.upper()} {value:.3f}" for name, value in metrics.items() if value is not None]
    columns = sum(block["columns"] for block in summary["features"].values())
    return [
        f"{summary['name']}@{summary['version']}",
        summary["created"][:19].replace("T", " "),
        f"{summary['events']['stored']:,}",
        f"{summary['cohort']['rows']:,}" if summary["cohort"] else "-",
        f"{columns:,}" if summary["features"] else "-",
        scores[0] if scores else "study" if summary["is_study"] else "-",
        ", ".join(summary["tags"]),
    ]
