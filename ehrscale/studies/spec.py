"""The spec of a study, and the pipelines that it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, product
from math import prod
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from ehrscale.core.errors import SpecError, unknown
from ehrscale.core.spec import Location, Name, plain_key
from ehrscale.evaluation.folds import Folds
from ehrscale.evaluation.metrics import TITLES
from ehrscale.pipeline.file import load_pipeline, overridden
from ehrscale.pipeline.spec import Pipeline

_MOST_PIPELINES = 2000
# The columns of a study's tables.
_RESERVED = {"dataset", "candidate", "repeat", "fold", "rows", "block", "score", *TITLES}
Overrides = dict[str, Any]


def _metric(name: str) -> str:
    if name.lower() not in TITLES:
        raise ValueError(unknown("metric", name, TITLES))
    return name.lower()


Grid = dict[str, Annotated[list[Any] | dict[Any, Any], Field(min_length=1)]]


@dataclass(frozen=True)
class Candidate:
    dataset: str
    levels: dict[str, str]  # By factor.
    pipeline: Pipeline

    @property
    def name(self) -> str:
        return ", ".join(self.levels.values()) or self.pipeline.name


class Study(Folds):
    """A grid of pipelines, compared under the same folds."""

    name: Name
    """Its results are versions under this name."""
    path: Location | None = None
    """A pipeline file."""
    pipeline: Pipeline | dict[str, Any] = Field(default={}, union_mode="left_to_right")
    """A pipeline's keys, which replace those of that file."""
    grid: Grid = Field(default={})
    """Factors. Every combination of their levels is a candidate."""
    across: Grid = Field(default={})
    """Factors that make data sets, such as `cohort.target`. Each candidate is tried on each."""
    metric: Annotated[str, AfterValidator(_metric)] | None = None
    """What ranks and is tested. By default `auroc`, or `rmse` for numbers."""

    @model_validator(mode="after")
    def _check_grids(self) -> Self:
        if not (self.path or self.pipeline):
            raise ValueError("give `path`, a pipeline file, or its keys under `pipeline`.")
        if (
            count := prod(map(len, [*self.grid.values(), *self.across.values()]))
        ) > _MOST_PIPELINES:
            raise ValueError(f"this is {count:,} pipelines, and the limit is {_MOST_PIPELINES:,}.")
        for name in _RESERVED & set(self.grid):
            raise ValueError(f"a study's tables have a column '{name}'. Rename that factor.")
        for factor, given in (*self.grid.items(), *self.across.items()):
            _levels(factor, given)
        return self

    def candidates(self) -> list[Candidate]:
        base = self.pipeline
        if isinstance(base, Pipeline):
            base = base.model_dump(exclude_unset=True)
        if self.path:
            base = load_pipeline(self.path).model_dump(exclude_unset=True) | base
        found = []
        for datasets, changes in _combinations(self.across):
            for levels, more in _combinations(self.grid):
                _check_overlaps([*changes, *more])
                fields = overridden(base | {"name": self.name}, [*changes, *more])
                named = ", ".join(f"{f}: {level}" for f, level in (datasets | levels).items())
                pipeline = load_pipeline(
                    fields, place=f"The pipeline with {named}" if named else None
                )
                if not pipeline.model or pipeline.fitted:
                    raise SpecError(
                        f"{named or 'The pipeline'}: a study needs features and a model."
                    )
                found.append(Candidate(", ".join(datasets.values()), levels, pipeline))
        return found


def _check_overlaps(changes: list[tuple[str, Any]]) -> None:
    for (first, _), (later, _) in combinations(changes, 2):
        if f"{first}.".startswith(f"{later}."):
            raise SpecError(
                f"One factor sets {first}, and a later one sets {later} over it, so the first "
                "would do nothing. Let one factor set it, or put the wider key first."
            )


def _combinations(grid: Grid) -> list[tuple[dict[str, str], list[tuple[str, Any]]]]:
    each = [_levels(factor, given).items() for factor, given in grid.items()]
    return [
        (
            {factor: name for factor, (name, _) in zip(grid, chosen, strict=True)},
            [change for _, changes in chosen for change in changes.items()],
        )
        for chosen in product(*each)
    ]


def _levels(factor: str, given: list[Any] | Mapping[Any, Any]) -> dict[str, Overrides]:
    """A factor is a key of the pipeline with its values, or a name with several keys to a level."""
    if plain_key(factor.partition(".")[0]) not in Pipeline.model_fields:
        if not (
            isinstance(given, dict) and all(isinstance(v, dict | None) for v in given.values())
        ):
            raise ValueError(
                f"'{factor}' is no key of a pipeline, such as model.kind, so each of its levels "
                "needs a name and the keys that it sets, as in {short: {features.a.windows: 1d}}."
            )
        return {str(name): changes or {} for name, changes in given.items()}
    if factor.endswith("path") and isinstance(given, list):  # File names stay out of reports.
        given = {f"file {number}": path for number, path in enumerate(given, 1)}
    named = given if isinstance(given, Mapping) else {_name(value): value for value in given}
    if len(named) < len(given):
        raise ValueError(
            f"two values of '{factor}' look alike. Name them, as in {{a: ..., b: ...}}."
        )
    return {str(name): {factor: value} for name, value in named.items()}


def _name(value: Any) -> str:
    if hasattr(value, "kind"):
        return str(value.kind)
    if isinstance(value, dict):
        return " ".join(_name(v) if k == "kind" else f"{k}={_name(v)}" for k, v in value.items())
    return "+".join(map(_name, value)) if isinstance(value, list | tuple) else str(value)
