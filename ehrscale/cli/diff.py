"""The command that compares two versions."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Argument

import ehrscale
from ehrscale.cli.options import AsJson, StoreUrl
from ehrscale.cli.output import print_json, under_heading
lazy from ehrscale.pipeline.summary import as_text
lazy from ehrscale.query.diff import Difference

_MAX_LINES = 12


def diff(
    a: Annotated[str, Argument(metavar="NAME@VERSION")],
    b: Annotated[str, Argument(metavar="NAME@VERSION")],
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Compare two versions: spec, inputs, rows, columns, and which features drifted."""
    difference = ehrscale.Store(store_url).diff(a, b)
    if as_json:
        print_json(vars(difference) | {"drift": difference.drift.to_dicts()})
    else:
        print(as_text(_difference_lines(difference)))


def _difference_lines(difference: Difference) -> Iterator[tuple[str, str]]:
    identical = [step for step, is_same in difference.identical.items() if is_same]
    column_counts = {change: len(names) for change, names in difference.columns.items()}
    events_before, events_after = difference.events
    sections = {
        "versions": [f"{difference.a} -> {difference.b}"],
        "spec": [
            f"{key}: {_setting(before)} -> {_setting(after)}"
            for key, (before, after) in difference.spec.items()
        ],
        "inputs": _name_lines(difference.inputs),
        "identical": [", ".join(identical) or "none"],
        "events": [f"{events_before:,} -> {events_after:,}"],
        "rows": [_counts_line(difference.rows)],
        "columns": [_counts_line(column_counts), *_name_lines(difference.columns)],
        "drift": [_drift_line(column) for column in difference.drift.to_dicts()],
        "held out": [
            f"{metric} {_number(before)} -> {_number(after)}"
            for metric, (before, after) in difference.metrics.items()
        ],
    }
    for heading, texts in sections.items():
        yield from under_heading(heading, texts or ["no change"], _MAX_LINES)


def _name_lines(names_by_change: dict[str, list[str]]) -> list[str]:
    return [f"{change} {name}" for change, names in names_by_change.items() for name in names]


def _counts_line(counts_by_change: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {change}" for change, count in counts_by_change.items())


def _drift_line(column: dict[str, Any]) -> str:
    means = f"{_number(column['mean_a'])} -> {_number(column['mean_b'])}"
    filled = f"{column['filled_a']:.0%} -> {column['filled_b']:.0%}"
    return f"{column['name']}: {column['drift']:.2f} (mean {means}, filled {filled})"


def _setting(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _number(number: float | None) -> str:
    return "none" if number is None else f"{number:.4g}"
