"""What a column means, as a clinician would say it. Reports and learned rules use these words."""

from collections.abc import Mapping
from functools import singledispatch
from typing import Any

from ehrscale.features.base import Family
from ehrscale.features.families.demographics import Demographics
from ehrscale.features.families.intervals import Intervals
from ehrscale.features.families.patterns import Patterns
from ehrscale.features.families.symbolic import Symbolic
from ehrscale.features.families.trend import Trend
from ehrscale.features.families.weighted import Weighted
from ehrscale.features.families.windowed import Windowed

_ColumnRow = Mapping[str, Any]

_OPEN_ENDED_WINDOWS = {"all": "so far", "stay": "in this stay"}
_AGGREGATIONS = {
    "count": "times recorded",
    "present": "recorded",
    "value_count": "times measured",
    "sum": "total",
    "sum_squares": "sum of squares",
    "std": "variability",
    "min": "lowest",
    "max": "highest",
    "first": "first value",
    "last": "latest value",
    "slope": "rate of change",
    "recency": "days since last recorded",
}


def column_in_words(family: Family, column: Mapping[str, Any]) -> str:
    """Say what a column means. A plugin may do so itself, with a method `in_words(column)`.

    Args:
        family: The family of the column's block.
        column: A row of the table of columns, with `code`, `description`, `window` and
            `aggregation`.

    Returns:
        A phrase such as "Creatinine: highest in the last 7d".
    """
    plugin_method = getattr(family, "in_words", None)
    if plugin_method is not None:
        words: str = plugin_method(column)
        return words
    return _built_in_words(family, column)


@singledispatch
def _built_in_words(family: Family, column: _ColumnRow) -> str:
    return f"{_code_in_words(column)}: {column['aggregation']}, {column['window']}"


@_built_in_words.register
def _windowed(family: Windowed, column: _ColumnRow) -> str:
    aggregation, window = column["aggregation"], column["window"]
    what = f"{_code_in_words(column)}: {_AGGREGATIONS.get(aggregation, aggregation)}"
    if window == "all" and aggregation in ("first", "last", "recency"):
        return what.strip()
    return f"{what} {_window_in_words(window, is_bin=family.is_binned)}".strip()


@_built_in_words.register
def _demographics(family: Demographics, column: _ColumnRow) -> str:
    if column["aggregation"] == "age":
        return "Age"
    return str(column["description"] or column["code"].replace("//", ": "))


@_built_in_words.register
def _weighted(family: Weighted, column: _ColumnRow) -> str:
    window = column["window"]
    return f"{_code_in_words(column)}: times recorded in the last {window}, weighted by when"


@_built_in_words.register
def _symbolic(family: Symbolic, column: _ColumnRow) -> str:
    measure, _, word = column["aggregation"].partition("_")
    if measure == "length":
        what = "number of measurements"
    elif measure == "word":
        what = f"runs shaped '{word}' (a is low)"
    else:
        what = "distance from its telling shape"
    return f"{_code_in_words(column)}: {what}"


@_built_in_words.register
def _trend(family: Trend, column: _ColumnRow) -> str:
    measure, window = column["aggregation"], column["window"]
    what = "kind of shape" if measure == "shape" else f"parameter {measure} of its shape"
    when = f"over the last {family.lookback}" if window == "global" else f"{window} before"
    return f"{_code_in_words(column)}: {what} {when}"


@_built_in_words.register
def _intervals(family: Intervals, column: _ColumnRow) -> str:
    return f"Steps of {family.step} spanned by: {column['description']}"


@_built_in_words.register
def _patterns(family: Patterns, column: _ColumnRow) -> str:
    return str(column["description"])


def _code_in_words(column: _ColumnRow) -> str:
    return str(column["description"] or column["code"])


def _window_in_words(window: str, *, is_bin: bool) -> str:
    """A bin is named by its two edges, as `1d-7d`, and a nested window by its length."""
    near, _, far = window.partition("-")
    if is_bin and near != "0":
        return f"over {near} before" if far == "all" else f"{near} to {far} before"
    length = far or window
    return _OPEN_ENDED_WINDOWS.get(length, f"in the last {length}")
