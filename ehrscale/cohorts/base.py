"""What every kind of cohort has: splits and attributes."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import AfterValidator, Field, SerializeAsAny, model_validator

from ehrscale.cohorts.selectors import Selector
from ehrscale.core.schema import Split
from ehrscale.core.spec import (
    STORED,
    Location,
    Name,
    OneOrMore,
    Seed,
    Shorthand,
    Spec,
    Text,
    one_of,
    stored_kind,
)
from ehrscale.sources.base import Source, SourceTable, Withheld
from ehrscale.sources.mapping.labels import ATTRIBUTE, LabelReader
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.rules import Rules
from ehrscale.sources.mapping.templates import Templates

_RESERVED = {
    "subject_id",
    "prediction_time",
    "label",
    "split",
    "stay_start",
    "row",
    "label_end",
    "outcome_time",
}
Later = Literal["tuning", "held_out"]


class AttributeTable(Rules):
    """From a table of its own: one value for each subject, or with `time` the latest."""

    path: Location
    """A file, folder or glob."""
    subject: Templates = ("subject_id",)
    """The subject's id."""
    time: Templates | None = None
    """From when a value holds. A date means the end of that day."""
    value: Templates
    """The attribute's column."""


class ColumnAttribute(Spec):
    """An attribute from the label table. The column's name may stand alone."""

    column: Templates
    """A column or a template."""


def _as_attribute(given: Any) -> Any:
    if isinstance(given, Spec):
        return given
    keys = {str(key).lower() for key in given} if isinstance(given, dict) else set()
    if keys & {"path", "codes", "column"}:
        kind = (
            AttributeTable if "path" in keys else Selector if "codes" in keys else ColumnAttribute
        )
        return kind.model_validate(given)
    return ColumnAttribute.model_validate({"column": given})


def _adds_up(shares: dict[Split, float]) -> dict[Split, float]:
    if not (abs(sum(shares.values()) - 1) < 1e-6 and min(shares.values()) >= 0):
        raise ValueError("the shares must add up to 1, as in {train: 0.8, held_out: 0.2}.")
    return shares


def _in_order(cuts: dict[Later, datetime]) -> dict[Later, datetime]:
    if any(cut.tzinfo for cut in cuts.values()):
        raise ValueError("give the cuts without an offset, in the zone of the stored times.")
    if len(cuts) == 2 and cuts["tuning"] >= cuts["held_out"]:
        raise ValueError("the tuning period must start before the held_out one.")
    return cuts


Attribute = Annotated[
    ColumnAttribute | AttributeTable | Selector, Shorthand(_as_attribute, Templates)
]


class Cohort(Spec):
    """Who is predicted when. Each of `splits`, `split_at` and `split_values` replaces any splits
    that are given."""

    kind: str
    outcome_name: str | None = None
    """What a report calls the outcome, as in `sepsis within six hours`. By default it is put
    together from the cohort's settings."""
    attributes: dict[Name, Attribute] = Field(default={})
    """By name, what is known of a row and is never a feature."""
    splits: Annotated[dict[Split, float], AfterValidator(_adds_up)] | None = None
    """Shares to draw, such as `{train: 0.8, held_out: 0.2}`."""
    split_at: Annotated[dict[Later, datetime], AfterValidator(_in_order)] | None = None
    """Where periods begin: `{tuning: 2022-01-01, held_out: 2023-01-01}`."""
    split_values: dict[Later, OneOrMore[Text]] | None = None
    """Values of `group_by`, such as `{held_out: [North, East]}`. All others train."""
    split_names: dict[Text, Split | None] = Field(default={})
    """What other names of given splits mean, as in `{external: held_out, pilot: null}`. `null`
    leaves those subjects out."""
    group_by: str | None = None
    """An attribute whose rows stay together, in splits and in folds."""
    seed: Seed = 0
    """Of drawn splits."""

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        if sum(map(bool, (self.splits, self.split_at, self.split_values))) > 1:
            raise ValueError("give only one of `splits`, `split_at` and `split_values`.")
        if self.split_names and self.makes_splits:
            raise ValueError("`split_names` is for given splits, and this cohort makes its own.")
        if self.group_by and self.group_by not in self.attributes:
            raise ValueError(f"`group_by` names '{self.group_by}', which `attributes` does not.")
        if self.split_values and not self.group_by:
            raise ValueError("`split_values` lists values of the attribute that `group_by` names.")
        for name in _RESERVED & set(self.attributes):
            raise ValueError(f"a cohort has a column '{name}' already. Rename that attribute.")
        return self

    @property
    def makes_splits(self) -> bool:
        return bool(self.splits or self.split_at or self.split_values)

    @property
    def missing_markers(self) -> tuple[str, ...]:
        """What stands for an empty cell in all of its attributes."""
        return ()

    def tables(
        self, source: Source, *, needs_label: bool
    ) -> tuple[list[SourceTable], list[SourceTable]]:
        """The tables of labels, and of splits if the source has to supply those."""
        return [], [] if self.makes_splits else source.split_tables()

    def with_split_names(self, tables: list[SourceTable]) -> list[SourceTable]:
        return [
            replace(table, reader=replace(table.reader, split_names=self.split_names))
            if isinstance(table.reader, LabelReader)
            else table
            for table in tables
        ]

    def attribute_tables(self, timezone: str | None) -> list[SourceTable]:
        tables = []
        for name, spec in self.attributes.items():
            if isinstance(spec, AttributeTable):
                place = f"cohort.attributes.{name}"
                missing = (*spec.missing, *self.missing_markers)
                layout = Layout(
                    spec.roles(["subject"], ["time"]) | {ATTRIBUTE + name: spec.value},
                    spec.part(Rules).model_copy(update={"missing": missing}),
                )
                pieces = layout.pieces(spec.path, f"{place}.path")
                layout.header(pieces[0].url)
                tables.append(
                    SourceTable(place, pieces, LabelReader(layout, timezone, leaning="latest"))
                )
        return tables

    def withheld(self) -> Withheld:
        return Withheld()

    def selectors(self) -> dict[str, Selector]:
        """By its key, each choice of events that decides a row."""
        own = self.attributes.items()
        return {f"attributes.{name}": each for name, each in own if isinstance(each, Selector)}

    def measured(self) -> dict[str, Selector]:
        """Those of its selectors that compare values."""
        return {key: each for key, each in self.selectors().items() if each.has_limits}

    def outcome_in_words(self, describe: Callable[[str], str]) -> str:
        """What its settings say is predicted. `describe` gives the words for a code or a glob."""
        return ""

    def defining(self, codes: pl.Series) -> list[str]:
        """The globs of the codes whose loss would change a row."""
        return [glob for each in self.selectors().values() for glob in each.codes if glob != "*"]

    def barred(self, codes: pl.Series) -> list[str]:
        """The globs of the codes that would give the label away."""
        return []


AnyCohort = Annotated[SerializeAsAny[Cohort], one_of(Cohort, "kind")]


def cohort_of(spec: dict[str, Any]) -> Cohort:
    """The cohort of a stored version."""
    return stored_kind(Cohort, spec["kind"]).model_validate(spec, context=STORED)
