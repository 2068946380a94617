"""The contract between a feature family and the engine."""

import inspect
import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import polars as pl
from pydantic import Field, SerializeAsAny, model_validator

from ehrscale.core.cells import Cells
from ehrscale.core.errors import SpecError
from ehrscale.core.globs import matches, require_matches
from ehrscale.core.plugins import SOURCES
from ehrscale.core.spec import (
    STORED,
    Count,
    OneOrMore,
    Spec,
    fingerprint,
    is_built_in,
    one_of,
    stored_kind,
)
from ehrscale.core.vocabularies import fits_both_versions
from ehrscale.features.hierarchy import Hierarchy, expanded
from ehrscale.features.history import History
from ehrscale.features.panels import FittedBlock, Panel
from ehrscale.features.plugin_validation import explained, guarded_cells
from ehrscale.features.training import Training
from ehrscale.sources.mapping.dictionaries import Dictionary
from ehrscale.sources.readers.files import stamp

# The tables that a block needs besides the events.
State = Mapping[str, pl.DataFrame]


@dataclass(frozen=True)
class Measure:
    """One value per row, code and window."""

    name: str
    empty: float | None = None  # What an empty cell stands for: 0, or missing.
    # A code gets a group's columns only if some training row fills one of them. That spares
    # a diagnosis its mean and its slope.
    group: str = ""


class Family(Spec):
    """Any block of features. `kind` names its family."""

    kind: str
    codes: Annotated[OneOrMore[str], Field(min_length=1)] = ("*",)
    """Codes or globs. Only `*` and `?` are special, and case matters."""
    exclude: OneOrMore[str] = ()
    """Codes or globs to leave out."""
    groups: dict[str, Annotated[OneOrMore[str], Field(min_length=1)]] = Field(default={})
    """Named lists of globs, each of which counts as one code."""
    hierarchy: OneOrMore[Hierarchy] = ()
    """An event also counts under its ancestors in these: `icd`, `icd9`, `icd10`, `atc`, `source`,
    or a table."""
    descendants: bool | None = None
    """With `hierarchy`, an ancestor that `codes` or a group names takes in the codes below it. On
    by default."""
    concept_ids: bool | None = None
    """Whether a code that ends in a plain number, as `CONDITION//80180` does, is a concept of OMOP
    and so has no ICD ancestors. By default, the source and its codes show that."""
    levels: bool | None = None
    """A short text value also counts under `code//text`. On by default, except for MEDS."""
    min_prevalence: Annotated[float, Field(ge=0, le=1)] = 0
    """Keep the codes that at least this share of training rows sees."""
    max_codes: Count | None = None
    """Keep this many, the most prevalent first."""

    needs_text: ClassVar[bool] = False
    reads_only_facts: ClassVar[bool] = False  # Whether it sees no value that has a time.
    takes_levels: ClassVar[bool] = False
    columns_are_codes: ClassVar[bool] = True  # Else it makes its own, of the codes that it keeps.
    # Modules, besides the family's own, whose code decides its values.
    depends_on: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="after")
    def _check_declarations(self) -> Self:
        if self.is_built_in:
            return self
        windows, measures = self.window_names, self.measures
        if callable(windows) or callable(measures):
            raise ValueError("put @property above the class's `measures` and `window_names`.")
        names = {each.name for each in measures if isinstance(each, Measure)}
        if not names or len(names) < len(measures) or names & {"row", "code", "window"}:
            raise ValueError(
                "the class's `measures` must be a list of Measure(name), with names that differ "
                "and are not row, code or window."
            )
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if not self.hierarchy:
            idle["descendants"] = idle["concept_ids"] = "`hierarchy`"
        return idle

    @property
    def is_built_in(self) -> bool:
        return is_built_in(type(self))

    @property
    @abstractmethod
    def window_names(self) -> Sequence[str]: ...

    @property
    @abstractmethod
    def measures(self) -> Sequence[Measure]: ...

    @abstractmethod
    def extract(self, history: History, state: State) -> Iterator[Cells]:
        """Compute cells. A batch is valid only until the next is asked for."""

    @property
    def learns(self) -> bool:
        """Whether its cells depend on training rows, through `fit`."""
        return type(self).fit is not Family.fit

    @property
    def needs_labels(self) -> bool:
        return self.learns

    def fit(self, training: Training) -> State:
        """Tables for `extract`, learned from training rows alone and again in each fold."""
        return {}

    def fitted(self, training: Training) -> State:
        with explained(self):
            state = self.fit(training)
        if isinstance(state, Mapping) and all(isinstance(t, pl.DataFrame) for t in state.values()):
            return state
        raise SpecError(f"The family '{self.kind}' must return a dict of Polars tables from `fit`.")

    def finished(self, columns: pl.DataFrame, state: State) -> pl.DataFrame:
        """Its table of columns, with whatever it has learned about them."""
        return columns

    def facts(self, state: State) -> dict[str, float]:
        """Numbers about its fit, for summaries and studies."""
        return {}

    def panels(self, block: FittedBlock) -> Iterator[Panel]:
        """What it adds to a report. A panel shows no count under `block.min_count`."""
        return iter(())

    def in_words(self, column: Mapping[str, Any]) -> str:
        """A row of its table of columns, as a clinician would say it."""
        what = column["description"] or column["code"]
        return f"{what}: {column['aggregation']}, {column['window']}"

    @property
    def event_columns(self) -> list[str]:
        values = ["numeric_value"] * bool(self.needs_values or self.levels)
        texts = ["text_value"] * bool(self.needs_text or self.levels)
        return ["time", "code", "known_time", *values, *texts]

    def cells(self, history: History, state: State) -> Iterator[Cells]:
        for first, seen in expanded(self, history, state.get("ancestry")):
            extract = self.extract if self.is_built_in else partial(guarded_cells, self)
            for cells in extract(seen, state):
                yield replace(cells, row=cells.row + np.int32(first)) if first else cells

    def probe_state(self) -> State:
        """What it might have learned of the codes `value` and `event`, to check its kernels by."""
        return {}

    def known_codes(self, stored: pl.DataFrame, state: State) -> pl.DataFrame:
        """The `code` and `description` of all that the block can give, levels apart."""
        groups = pl.DataFrame({"code": list(self.groups), "description": None}, stored.schema)
        known = [stored, groups]
        if "ancestry" in state:
            known.append(state["ancestry"].select(code="parent", description="description"))
        return pl.concat(known).sort("description", nulls_last=True).unique("code", keep="first")

    def hierarchy_stamp(self) -> str:
        tables = [each for each in self.hierarchy if isinstance(each, Dictionary)]
        return stamp([url for table in tables for url in table.files()])

    def feature_name(self) -> pl.Expr:
        """A column's name within its block."""
        return pl.concat_str("code", "window", "aggregation", separator="/")

    @property
    def is_binned(self) -> bool:
        """Whether its windows are disjoint, nearest first."""
        return False

    @property
    def needs_values(self) -> bool:
        """If not, it may be shown events with none, which are quicker to read."""
        return True

    @property
    def needs_stays(self) -> bool:
        return False

    def chosen(self, codes: pl.Series) -> pl.Series:
        """With `groups`, a code has columns of its own only if `codes` names it."""
        named = matches(codes, () if self.groups and self.codes == ("*",) else self.codes)
        return named & ~matches(codes, self.exclude) if self.exclude else named

    def common(self, counts: pl.DataFrame, rows: int) -> pl.DataFrame:
        """Of codes with their `rows`, those that the block keeps."""
        # The slack keeps a limit as typed: 0.07 * 100 is a little over 7.
        kept = counts.filter(
            pl.col("rows") >= self.min_prevalence * rows - 1e-6, pl.col("rows") > 0
        )
        return (
            kept.sort("rows", "code", descending=[True, False])
            .head(self.max_codes or len(kept))
            .sort("code")
        )

    def check_codes(self, codes: pl.Series, place: str) -> None:
        require_matches(codes, self.codes, f"{place}.codes", "codes")
        require_matches(codes, self.exclude, f"{place}.exclude", "codes")
        for name, globs in self.groups.items():
            require_matches(codes, globs, f"{place}.groups.{name}", "codes")

    def check_icd_versions(self, codes: pl.Series, place: str) -> None:
        chosen = codes.filter(self.chosen(codes) & ("icd" in self.hierarchy))
        for code in filter(fits_both_versions, chosen):
            raise SpecError(
                f"{place}.hierarchy: '{code}' could be ICD-9 or ICD-10. Name `icd9` or `icd10`, "
                "or put the version into the codes, as in DX//ICD//9//V58."
            )

    @property
    def extraction(self) -> str:
        """A fingerprint of all that decides the cells, the source of the kernels included."""
        settings = self.model_dump(mode="json", exclude={"min_prevalence", "max_codes"})
        shared = [_source_fingerprint(own.__module__) for own in (History, expanded)]
        return fingerprint(settings, shared, self.sources())

    def sources(self, *, own: bool = False) -> list[str]:
        """Fingerprints of its modules, or of just the user's `own`."""
        modules = type(self).__module__, *self.depends_on
        return [_source_fingerprint(m) for m in modules if not (own and m.startswith("ehrscale."))]


AnyFamily = Annotated[SerializeAsAny[Family], one_of(Family, "kind")]


def family_of(spec: dict[str, Any]) -> Family:
    """The family of a stored block."""
    return stored_kind(Family, spec["kind"]).model_validate(spec, context=STORED)


@cache
def _source_fingerprint(module: str) -> str:
    try:
        return fingerprint(SOURCES.get(module, b"").hex() or inspect.getsource(sys.modules[module]))
    except (OSError, TypeError):
        raise SpecError(
            "A family has no source file, so a change to it could go unnoticed and stale features "
            "be reused. Move it to a .py file, and list that under `plugins`."
        ) from None
