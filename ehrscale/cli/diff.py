"""The command that compares two versions."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

import ehrscale
from ehrscale.cli.options import AsJson, StoreUrl
from ehrscale.cli.output import headed, print_json

if TYPE_CHECKING:
    from ehrscale.query.diff import Difference


def diff(
    a: Annotated[str, Argument(metavar="NAME@VERSION")],
    b: Annotated[str, Argument(metavar="NAME@VERSION")],
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Compare two versions: spec, inputs, rows, columns, and which features drifted."""
    from ehrscale.pipeline.summary import as_text

    found = ehrscale.Store(store).diff(a, b)
    if as_json:
        print_json(vars(found) | {"drift": found.drift.to_dicts()})
    else:
        print(as_text(list(_lines(found))))


def _lines(found: "Difference") -> Iterator[tuple[str, str]]:
    def each(changes: dict[str, list[str]]) -> list[str]:
        return [f"{change} {name}" for change, names in changes.items() for name in names]

    def counts(changes: dict[str, int]) -> list[str]:
        return [", ".join(f"{count:,} {change}" for change, count in changes.items())]

    columns = {change: len(names) for change, names in found.columns.items()}
    sections = {
        "versions": [f"{found.a} -> {found.b}"],
        "spec": [f"{key}: {_value(a)} -> {_value(b)}" for key, (a, b) in found.spec.items()],
        "inputs": each(found.inputs),
        "identical": [", ".join(step for step, same in found.identical.items() if same) or "none"],
        "events": ["{:,} -> {:,}".format(*found.events)],
        "rows": counts(found.rows),
        "columns": counts(columns) + each(found.columns),
        "drift": [
            f"{row['name']}: {row['drift']:.2f} (mean {_number(row['mean_a'])} -> "
            f"{_number(row['mean_b'])}, filled {row['filled_a']:.0%} -> {row['filled_b']:.0%})"
            for row in found.drift.iter_rows(named=True)
        ],
        "held out": [f"{k} {_number(a)} -> {_number(b)}" for k, (a, b) in found.metrics.items()],
    }
    for heading, texts in sections.items():
        yield from headed(heading, texts or ["no change"], most=12)


def _value(value: Any) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _number(number: float | None) -> str:
    return "none" if number is None else f"{number:.4g}"
