"""Aggregations of each code over nested windows or disjoint bins."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import AfterValidator, Field, WithJsonSchema, model_validator

from ehrscale.core import durations
from ehrscale.core.cells import Cells
from ehrscale.core.errors import unknown
from ehrscale.core.spec import Duration, OneOrMore
from ehrscale.features.base import Family, Measure, State
from ehrscale.features.families import aggregation
from ehrscale.features.history import History
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.kernels import windows as kernel

MAX_WINDOWS = 2000
_DEFAULT_WINDOWS = ("1d", "7d", "30d", "365d", "all")
_CODES_SHOWN = 8
_WHEN = {"all": "so far", "stay": "in this stay"}
_WHAT = {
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
OPEN_ENDED = {"all": kernel.ALL, "stay": kernel.STAY}


def _window(text: str) -> str:
    return text.lower() if text.lower() in OPEN_ENDED else durations.normalised(text)


def check_steps(lookback: str, step: str, most: int) -> None:
    steps, rest = divmod(durations.microseconds(lookback), durations.microseconds(step))
    if rest or steps > most:
        raise ValueError(
            f"lookback {lookback} must be a whole number of steps of {step}, "
            f"and at most {most:,} of them."
        )


def _aggregation(name: str) -> str:
    if name not in aggregation.AGGREGATIONS:
        raise ValueError(unknown("aggregation", name, aggregation.AGGREGATIONS))
    return name


def _distinct(items: tuple[str, ...]) -> tuple[str, ...]:
    if not items:
        raise ValueError("the list is empty. Give at least one, or leave the key out.")
    return tuple(dict.fromkeys(items))


Window = Annotated[str, AfterValidator(_window)]
Windows = Annotated[
    OneOrMore[Window],
    Field(max_length=MAX_WINDOWS),
    AfterValidator(_distinct),
]
Aggregations = Annotated[
    OneOrMore[
        Annotated[
            str, AfterValidator(_aggregation), WithJsonSchema({"enum": [*aggregation.AGGREGATIONS]})
        ]
    ],
    AfterValidator(_distinct),
]


class Windowed(Family):
    """Nested `windows`; or disjoint bins, by their far edges or by `lookback` and `step`."""

    kind: Literal["windowed"] = "windowed"
    windows: Windows | None = None
    """Durations, `all` and `stay`. By default, `[1d, 7d, 30d, 365d, all]`."""
    bins: Windows | None = None
    """The far edges of disjoint bins."""
    lookback: Duration | None = None
    """With `step`: how far back equal bins go."""
    step: Duration | None = None
    """Their length."""
    aggregations: Aggregations = ("count", "mean", "min", "max", "last")
    """Of `count`, `present`, `value_count`, `sum`, `sum_squares`, `mean`, `std`, `min`, `max`,
    `median`, `first`, `last`, `slope` and `recency`."""

    takes_levels = True

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        if sum(map(bool, (self.windows, self.bins, self.lookback or self.step))) > 1:
            raise ValueError("give only one of `windows`, `bins`, or `lookback` with `step`.")
        if bool(self.lookback) != bool(self.step):
            raise ValueError("`lookback` and `step` go together. For one window, use `windows`.")
        if self.bins and "stay" in self.bins:
            raise ValueError("`stay` cannot be the edge of a bin. Use it under `windows`.")
        if self.lookback and self.step:
            check_steps(self.lookback, self.step, MAX_WINDOWS)
        return self

    @cached_property
    def lengths(self) -> dict[str, int]:
        """Each window's name and the age of its far edge, nearest first."""
        edges: Sequence[str] = self.windows or self.bins or _DEFAULT_WINDOWS
        if self.lookback and self.step:
            steps = durations.microseconds(self.lookback) // durations.microseconds(self.step)
            edges = [durations.multiple(self.step, times + 1) for times in range(steps)]
        ages = {edge: OPEN_ENDED.get(edge) or durations.microseconds(edge) for edge in edges}
        edges = sorted(ages, key=lambda edge: (ages[edge] < 0, abs(ages[edge])))
        if self.is_binned:
            return {
                f"{near}-{far}": ages[far] for near, far in zip(["0", *edges], edges, strict=False)
            }
        return {edge: ages[edge] for edge in edges}

    @property
    def is_binned(self) -> bool:
        return bool(self.bins or self.step)

    @property
    def window_names(self) -> Sequence[str]:
        return list(self.lengths)

    @property
    def measures(self) -> Sequence[Measure]:
        return [aggregation.AGGREGATIONS[name] for name in self.aggregations]

    @property
    def needs_values(self) -> bool:
        return any(measure.group == "values" for measure in self.measures)

    @property
    def needs_stays(self) -> bool:
        return "stay" in self.lengths

    def in_words(self, column: Mapping[str, Any]) -> str:
        window, (near, _, far) = column["window"], column["window"].partition("-")
        if self.is_binned and near != "0":
            when = f"over {near} before" if far == "all" else f"{near} to {far} before"
        else:
            when = _WHEN.get(far or window, f"in the last {far or window}")
        if window == "all" and column["aggregation"] in ("first", "last", "recency"):
            when = ""
        what = _WHAT.get(column["aggregation"], column["aggregation"])
        return f"{column['description'] or column['code']}: {what} {when}".strip()

    def panels(self, block: ReportedBlock) -> Iterator[Panel]:
        seen = block.columns.group_by("code").agg(pl.col("prevalence").max())
        top = seen.sort("prevalence", "code", descending=[True, False]).head(_CODES_SHOWN)
        rows = [(block.in_words(code), f"{share:.0%}") for code, share in top.rows()]
        table = pl.DataFrame(rows, ["Code", "Training rows that see it"], orient="row")
        yield Panel("What is recorded most", f"Of {len(seen):,} common codes.", table)

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        return aggregation.aggregate(
            history, self.lengths, self.aggregations, disjoint=self.is_binned
        )
