"""The contract between a feature family and the engine."""

import inspect
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, ClassVar

import polars as pl
from pydantic import Field, SerializeAsAny, TypeAdapter

from ehrscale.cells import Cells
from ehrscale.features.history import History
from ehrscale.globs import matches, require_matches
from ehrscale.spec import OneOrMore, Spec, fingerprint, one_of


@dataclass(frozen=True)
class Measure:
    """One value per row, code and window."""

    name: str
    empty: float | None  # What an empty cell stands for: 0, or missing.
    # A code gets a group's columns only if some training row fills one of them. That spares
    # a diagnosis its mean and its slope.
    group: str


class Family(Spec):
    """A subclass with a default for `kind` can be named in a pipeline."""

    kind: str
    codes: Annotated[OneOrMore[str], Field(min_length=1)] = ("*",)
    exclude: OneOrMore[str] = ()
    min_prevalence: Annotated[float, Field(ge=0, le=1)] = 0
    max_codes: Annotated[int, Field(ge=1)] | None = None

    needs_text: ClassVar[bool] = False
    # Modules, besides the family's own, whose code decides its values.
    depends_on: ClassVar[tuple[str, ...]] = ()

    @property
    @abstractmethod
    def window_names(self) -> Sequence[str]: ...

    @property
    @abstractmethod
    def measures(self) -> Sequence[Measure]: ...

    @abstractmethod
    def extract(self, history: History) -> Iterator[Cells]:
        """Compute cells, learning nothing. A batch is valid only until the next is asked for."""

    def feature_name(self) -> pl.Expr:
        """A column's name within its block."""
        return pl.concat_str("code", "window", "aggregation", separator="/")

    @property
    def is_binned(self) -> bool:
        """Whether its windows are disjoint, nearest first."""
        return False

    @property
    def needs_stays(self) -> bool:
        return False

    def chosen(self, codes: pl.Series) -> pl.Series:
        named = matches(codes, self.codes)
        return named & ~matches(codes, self.exclude) if self.exclude else named

    def check_codes(self, codes: pl.Series, place: str) -> None:
        require_matches(codes, self.codes, f"{place}.codes", "codes")
        require_matches(codes, self.exclude, f"{place}.exclude", "codes")

    @property
    def extraction(self) -> str:
        """A fingerprint of all that decides the cells, the source of the kernels included."""
        settings = self.model_dump(mode="json", exclude={"min_prevalence", "max_codes"})
        modules = (History.__module__, type(self).__module__, *self.depends_on)
        return fingerprint(settings, [_source_fingerprint(module) for module in modules])


AnyFamily = Annotated[SerializeAsAny[Family], one_of(Family, "kind")]
_FAMILIES: TypeAdapter[Family] = TypeAdapter(AnyFamily)


def family_of(spec: dict[str, Any]) -> Family:
    """The family of a stored block."""
    return _FAMILIES.validate_python(spec)


@cache
def _source_fingerprint(module: str) -> str:
    return fingerprint(inspect.getsource(sys.modules[module]))
