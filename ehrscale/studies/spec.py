"""The spec of a study, and the pipelines that it stands for.

A factor is something that the study varies, and a level is one of its choices. Each level sets
some keys of the pipeline.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, product
from math import prod
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from ehrscale.core.errors import SpecError, unknown_name_message
from ehrscale.core.spec import Location, Name, plain_key
from ehrscale.evaluation.folds import Folds
from ehrscale.evaluation.titles import TITLES
from ehrscale.pipeline.file import load_pipeline, with_overrides
from ehrscale.pipeline.spec import Pipeline

_MOST_PIPELINES = 2000
# A factor becomes a column of the study's tables, so it cannot take these names.
_TABLE_COLUMNS = {"dataset", "candidate", "repeat", "fold", "rows", "block", "score", *TITLES}

Overrides = dict[str, Any]  # Values by dotted key of the pipeline.
Grid = dict[str, Annotated[list[Any] | dict[Any, Any], Field(min_length=1)]]


def _known_metric(name: str) -> str:
    if name.lower() not in TITLES:
        raise ValueError(unknown_name_message("metric", name, TITLES))
    return name.lower()


@dataclass(frozen=True)
class Candidate:
    """One pipeline of a study, on one data set.

    Attributes:
        dataset: Its levels of `across`, in words. Empty if the study has no such factors.
        levels: The name of its level of each factor of `grid`.
        pipeline: With the keys of all those levels set.
    """

    dataset: str
    levels: dict[str, str]
    pipeline: Pipeline

    @property
    def name(self) -> str:
        """Its levels in words, or the study's name if there is no grid."""
        return ", ".join(self.levels.values()) or self.pipeline.name


class Study(Folds):
    """A grid of pipelines, compared under the same folds."""

    name: Name
    """The name under which the store keeps the study's results, as numbered versions."""
    path: Location | None = None
    """The pipeline file that every candidate starts from. Give this, `pipeline`, or both."""
    pipeline: Pipeline | dict[str, Any] = Field(default={}, union_mode="left_to_right")
    """The pipeline that every candidate starts from. With `path`, each top-level key given here
    replaces that of the file."""
    grid: Grid = Field(default={})
    """The factors to compare. Each is a key of the pipeline with its values, as in
    `model.kind: [xgboost, logistic]`, or a name whose named levels each set several keys. Every
    combination of levels is a candidate."""
    across: Grid = Field(default={})
    """Factors that choose the data, such as `cohort.target`, written as those of `grid` are. Every
    combination of levels is a data set, and each candidate is tried on each."""
    metric: Annotated[str, AfterValidator(_known_metric)] | None = None
    """The metric by which candidates are ranked and tested, such as `auprc` or `brier`. By default
    it is `auroc`, or `rmse` if the labels are numbers."""

    @model_validator(mode="after")
    def _check_grids(self) -> Self:
        if not (self.path or self.pipeline):
            raise ValueError("give `path`, a pipeline file, or its keys under `pipeline`.")
        factors = [*self.grid.items(), *self.across.items()]
        count = prod(len(levels) for _, levels in factors)
        if count > _MOST_PIPELINES:
            raise ValueError(f"this is {count:,} pipelines, and the limit is {_MOST_PIPELINES:,}.")
        clashes = [factor for factor in self.grid if factor in _TABLE_COLUMNS]
        if clashes:
            raise ValueError(f"a study's tables have a column '{clashes[0]}'. Rename that factor.")
        for factor, levels in factors:
            _named_levels(factor, levels)  # It raises if they are malformed.
        return self

    def candidates(self) -> list[Candidate]:
        """Make every pipeline of the study.

        Returns:
            By data set, and then in the order of the grid, whose last factor varies fastest.

        Raises:
            SpecError: If some combination of levels is no valid pipeline with a model.
        """
        base = self._base_fields()
        return [
            _candidate(base, dataset, choice)
            for dataset in _combinations(self.across)
            for choice in _combinations(self.grid)
        ]

    def _base_fields(self) -> dict[str, Any]:
        fields = self.pipeline
        if isinstance(fields, Pipeline):
            fields = fields.model_dump(exclude_unset=True)
        if self.path:
            fields = load_pipeline(self.path).model_dump(exclude_unset=True) | fields
        return fields | {"name": self.name}


@dataclass(frozen=True)
class _Combination:
    """One level of each factor of a grid."""

    levels: dict[str, str]  # The name of each factor's level.
    overrides: list[tuple[str, Any]]  # The keys that they set, in order.


def _combinations(grid: Grid) -> Iterator[_Combination]:
    """Every combination of levels. An empty grid has one, which sets nothing."""
    factors = {factor: _named_levels(factor, levels) for factor, levels in grid.items()}
    for names in product(*factors.values()):
        levels = dict(zip(factors, names, strict=True))
        overrides: list[tuple[str, Any]] = []
        for factor, name in levels.items():
            overrides += factors[factor][name].items()
        yield _Combination(levels, overrides)


def _candidate(base: dict[str, Any], dataset: _Combination, choice: _Combination) -> Candidate:
    overrides = [*dataset.overrides, *choice.overrides]
    _refuse_undone_keys([key for key, _ in overrides])
    levels = dataset.levels | choice.levels
    in_words = ", ".join(f"{factor}: {level}" for factor, level in levels.items())
    place = f"The pipeline with {in_words}" if in_words else None
    pipeline = load_pipeline(with_overrides(base, overrides), place=place)
    if not (pipeline.model and pipeline.features):
        raise SpecError(f"{in_words or 'The pipeline'}: a study needs features and a model.")
    return Candidate(", ".join(dataset.levels.values()), choice.levels, pipeline)


def _refuse_undone_keys(keys: list[str]) -> None:
    for first, later in combinations(keys, 2):
        if first == later or first.startswith(f"{later}."):
            raise SpecError(
                f"One factor sets {first}, and a later one sets {later} over it, so the first "
                "would do nothing. Let one factor set it, or put the wider key first."
            )


def _named_levels(factor: str, levels: list[Any] | Mapping[Any, Any]) -> dict[str, Overrides]:
    """The keys that each of a factor's levels sets, by the level's name."""
    is_pipeline_key = plain_key(factor.partition(".")[0]) in Pipeline.model_fields
    if is_pipeline_key:
        values = levels if isinstance(levels, Mapping) else _with_names(factor, levels)
        return {str(name): {factor: value} for name, value in values.items()}
    if isinstance(levels, dict) and all(isinstance(keys, dict | None) for keys in levels.values()):
        return {str(name): keys or {} for name, keys in levels.items()}
    raise ValueError(
        f"'{factor}' is no key of a pipeline, such as model.kind, so each of its levels "
        "needs a name and the keys that it sets, as in {short: {features.a.windows: 1d}}."
    )


def _with_names(factor: str, values: list[Any]) -> dict[str, Any]:
    if factor.endswith("path"):  # A file's name may identify people, so it stays out of reports.
        return {f"file {number}": path for number, path in enumerate(values, 1)}
    named = {_name_of(value): value for value in values}
    if len(named) < len(values):
        raise ValueError(
            f"two values of '{factor}' look alike. Name them, as in {{a: ..., b: ...}}."
        )
    return named


def _name_of(value: Any) -> str:
    """A value in a few words, such as `xgboost rounds=10` or `1d+30d`."""
    if hasattr(value, "kind"):
        return str(value.kind)
    if isinstance(value, dict):
        return " ".join(
            _name_of(setting) if key == "kind" else f"{key}={_name_of(setting)}"
            for key, setting in value.items()
        )
    if isinstance(value, list | tuple):
        return "+".join(map(_name_of, value))
    return str(value)
