"""Aggregations of each code over nested windows or disjoint bins."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, WithJsonSchema, model_validator

from ehrscale.core import durations
from ehrscale.core.cells import Cells, PackedCells
from ehrscale.core.errors import unknown_name_message
from ehrscale.core.spec import Duration, OneOrMore
from ehrscale.features.base import Family, Measure, State
from ehrscale.features.families.aggregation import AGGREGATIONS, aggregate, aggregate_packed
from ehrscale.features.history import History
from ehrscale.kernels.windows import ALL, STAY

MAX_WINDOWS = 2000
_DEFAULT_WINDOWS = ("1d", "7d", "30d", "365d", "all")
_OPEN_ENDED = {"all": ALL, "stay": STAY}


def window_length(window: str) -> int:
    """Give a window's length as the kernels take it.

    Args:
        window: A duration, `all` or `stay`.

    Returns:
        Microseconds, or the negative constant `ALL` or `STAY`.
    """
    return _OPEN_ENDED[window] if window in _OPEN_ENDED else durations.microseconds(window)


def check_steps(lookback: str, step: str, most: int) -> None:
    """Check that a lookback divides into steps.

    Args:
        lookback: A duration.
        step: A duration.
        most: The most steps that the family takes.

    Raises:
        ValueError: If there are too many steps, or a part of one is left over.
    """
    steps, rest = divmod(durations.microseconds(lookback), durations.microseconds(step))
    if rest or steps > most:
        raise ValueError(
            f"lookback {lookback} must be a whole number of steps of {step}, "
            f"and at most {most:,} of them."
        )


def _normalised_window(text: str) -> str:
    return text.lower() if text.lower() in _OPEN_ENDED else durations.normalised(text)


def _known_aggregation(name: str) -> str:
    if name not in AGGREGATIONS:
        raise ValueError(unknown_name_message("aggregation", name, AGGREGATIONS))
    return name


def _distinct(items: tuple[str, ...]) -> tuple[str, ...]:
    if not items:
        raise ValueError("the list is empty. Give at least one, or leave the key out.")
    return tuple(dict.fromkeys(items))


Window = Annotated[str, AfterValidator(_normalised_window)]
Windows = Annotated[OneOrMore[Window], Field(max_length=MAX_WINDOWS), AfterValidator(_distinct)]
AggregationName = Annotated[
    str, AfterValidator(_known_aggregation), WithJsonSchema({"enum": [*AGGREGATIONS]})
]
Aggregations = Annotated[OneOrMore[AggregationName], AfterValidator(_distinct)]


class Windowed(Family):
    """Counts and statistics of each code's events before the prediction time. Give nested
    `windows`, or disjoint `bins`, or equal bins by `lookback` and `step`."""

    kind: Literal["windowed"] = "windowed"
    windows: Windows | None = None
    """Nested windows that all end at the prediction time: durations, `all` for the whole history,
    and `stay` for the current stay. By default, `[1d, 7d, 30d, 365d, all]`."""
    bins: Windows | None = None
    """The far edges of disjoint bins, in place of `windows`. `[1d, 7d, all]` gives the last day,
    the six days before it, and everything earlier."""
    lookback: Duration | None = None
    """How far back from the prediction time equal bins reach. It goes with `step`, in place of
    `windows` or `bins`."""
    step: Duration | None = None
    """The length of each equal bin. `lookback` must be a whole number of these."""
    aggregations: Aggregations = ("count", "mean", "min", "max", "last")
    """What is computed for each code and window. Of events: `count`, `present` (0 or 1) and
    `recency` (days since the last). Of numeric values: `value_count`, `sum`, `sum_squares`,
    `mean`, `std`, `min`, `max`, `median`, `first`, `last` and `slope` (per day)."""

    takes_levels = True

    @model_validator(mode="after")
    def _check_windows(self) -> Self:
        ways_given = [way for way in (self.windows, self.bins, self.lookback or self.step) if way]
        if len(ways_given) > 1:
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
        """Each window's name and the `window_length` of its far edge, nearest first."""
        edges: Sequence[str] = self.windows or self.bins or _DEFAULT_WINDOWS
        if self.lookback and self.step:
            steps = durations.microseconds(self.lookback) // durations.microseconds(self.step)
            edges = [durations.multiple(self.step, times) for times in range(1, steps + 1)]
        length_of = {edge: window_length(edge) for edge in edges}
        # Durations ascend, and then come `all` and `stay`, whose lengths are negative.
        edges = sorted(length_of, key=lambda edge: (length_of[edge] < 0, abs(length_of[edge])))
        if self.is_binned:
            return {f"{near}-{far}": length_of[far] for near, far in pairwise(["0", *edges])}
        return {edge: length_of[edge] for edge in edges}

    @property
    def is_binned(self) -> bool:
        """Whether its windows are disjoint, nearest first."""
        return bool(self.bins or self.step)

    @property
    def window_names(self) -> Sequence[str]:
        return list(self.lengths)

    @property
    def measures(self) -> Sequence[Measure]:
        return [AGGREGATIONS[name] for name in self.aggregations]

    @property
    def needs_values(self) -> bool:
        return any(measure.group == "values" for measure in self.measures)

    @property
    def needs_stays(self) -> bool:
        return "stay" in self.lengths

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        return aggregate(history, self.lengths, self.aggregations, disjoint=self.is_binned)

    def extract_packed(self, history: History) -> Iterator[PackedCells] | None:
        return aggregate_packed(history, self.lengths, self.aggregations, disjoint=self.is_binned)
