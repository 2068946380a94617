"""The contract of a cohort, and the settings that every kind has: splits and attributes.

A kind is a subclass of `Cohort` with a default for `kind`. It must implement `set_up` and
`find_rows`. A run calls, in this order:

1. `tables` and `withheld`, to list the files that it reads;
2. `check_codes`, once the events are stored;
3. `set_up`, to settle what holds for all partitions;
4. `find_rows`, for each partition. The stage then adds attributes and splits;
5. `revise`, which may ask for step 4 once more;
6. `check_counts`.

A kind that finds its rows in the events starts from `derived.Derived`, which does most of this.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import AfterValidator, Field, SerializeAsAny, model_validator

from ehrscale.cohorts.attributes import Attribute, AttributeTable, ColumnAttribute
from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.inputs import CohortPartition, CohortSetup, WholeSource
from ehrscale.cohorts.selectors import Selector
from ehrscale.core.spec import STORED, Name, OneOrMore, Seed, Spec, Text, one_of, stored_kind
from ehrscale.core.terms import Split
from ehrscale.sources.base import Source, SourceTable, Withheld
from ehrscale.sources.mapping.labels import LabelReader
from ehrscale.store.records import AttritionStep

# The columns of `Cohort.find_rows` that the stage goes on with.
ROW_COLUMNS = ("subject_id", "prediction_time", "label", "label_end", "stay_start", "outcome_time")
_RESERVED_NAMES = {*ROW_COLUMNS, "split", "row"}
LaterSplit = Literal["tuning", "held_out"]


def _adds_up(shares: dict[Split, float]) -> dict[Split, float]:
    if not (abs(sum(shares.values()) - 1) < 1e-6 and min(shares.values()) >= 0):
        raise ValueError("the shares must add up to 1, as in {train: 0.8, held_out: 0.2}.")
    return shares


def _in_order(cuts: dict[LaterSplit, datetime]) -> dict[LaterSplit, datetime]:
    if any(cut.tzinfo for cut in cuts.values()):
        raise ValueError("give the cuts without an offset, in the zone of the stored times.")
    if len(cuts) == 2 and cuts["tuning"] >= cuts["held_out"]:
        raise ValueError("the tuning period must start before the held_out one.")
    return cuts


class Cohort(Spec):
    """Who is predicted when. Each of `splits`, `split_at` and `split_values` replaces any splits
    that the labels or the source give."""

    kind: str
    outcome_name: str | None = None
    """What a report calls the outcome, as in `sepsis within six hours`. By default it is put
    together from the cohort's settings."""
    attributes: dict[Name, Attribute] = Field(default={})
    """By name, what is known of a row and is never a feature, such as its hospital or an existing
    score. Each is a column of the label table, `{path: ..., value: ...}` for another table, or
    `{codes: ...}` for the latest known event."""
    splits: Annotated[dict[Split, float], AfterValidator(_adds_up)] | None = None
    """Draw subjects into splits at random, in these shares: `{train: 0.8, held_out: 0.2}`. Subjects
    that nothing gives a split are drawn 70% train, 15% tuning and 15% held_out."""
    split_at: Annotated[dict[LaterSplit, datetime], AfterValidator(_in_order)] | None = None
    """Split by time, with the start of each later period: `{tuning: 2022-01-01, held_out:
    2023-01-01}`. A subject belongs to the period of its first row."""
    split_values: dict[LaterSplit, OneOrMore[Text]] | None = None
    """Split by the attribute that `group_by` names, with its values in each split:
    `{held_out: [North, East]}`. Rows with any other value train."""
    split_names: dict[Text, Split | None] = Field(default={})
    """What unusual names of splits in the labels or the source mean, as in `{external: held_out,
    trial: null}`. `null` leaves those subjects out."""
    group_by: str | None = None
    """An attribute, such as the hospital, whose rows stay together in splits and in folds."""
    seed: Seed = 0
    """The seed of splits that are drawn at random. Another seed gives other splits."""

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
        if taken := _RESERVED_NAMES & set(self.attributes):
            raise ValueError(
                f"a cohort has a column '{min(taken)}' already. Rename that attribute."
            )
        return self

    # Building the rows.

    @property
    def reads_events(self) -> bool:
        """Whether its rows may depend on events. If not, it outlasts a change to them."""
        return True

    def check_codes(self, codes: pl.Series) -> None:
        """Refuse settings that do not fit the events. Its `selectors` are known to match some.

        Args:
            codes: Every code that some event has.
        """

    @abstractmethod
    def set_up(self, source: WholeSource) -> CohortSetup:
        """Settle what must be the same in all partitions.

        Args:
            source: The codes, the files that were read, and a way to scan all events.

        Returns:
            What `find_rows` is then given.
        """

    @abstractmethod
    def find_rows(self, partition: CohortPartition, setup: CohortSetup) -> Candidates:
        """Find one partition's rows. This runs on a worker.

        Args:
            partition: Its labels, subjects and events.
            setup: What `set_up` or `revise` gave.

        Returns:
            Rows, in any order, of `subject_id`, `prediction_time`, `label` and `label_end`, the
            time by which the label is settled. They have `stay_start` if the setup says so, and
            may have `outcome_time`, the outcome's onset.
        """

    def revise(
        self, setup: CohortSetup, attrition: Sequence[AttritionStep], source: WholeSource
    ) -> CohortSetup:
        """Change the setup, if the counts of the first attempt call for it.

        Args:
            setup: What `set_up` gave.
            attrition: What each rule left of the whole cohort.
            source: As for `set_up`.

        Returns:
            The same setup to keep the rows, or another to have them found once more.
        """
        return setup

    def check_counts(self, attrition: Sequence[AttritionStep], positives: int) -> None:
        """Refuse a finished cohort whose counts show a mistake. It has at least one row.

        Args:
            attrition: What each rule left of it.
            positives: How many labels are true.
        """

    # The files that it reads.

    def tables(
        self, source: Source, *, needs_label: bool
    ) -> tuple[list[SourceTable], list[SourceTable]]:
        """List the tables of labels and of splits, and check their headers.

        Args:
            source: The source of the events, which may have labels and splits of its own.
            needs_label: Whether a model is to be trained, so that rows without labels are useless.

        Returns:
            The tables of labels, and those that only give splits.
        """
        return [], [] if self.makes_splits else source.split_tables()

    def with_split_names(self, tables: list[SourceTable]) -> list[SourceTable]:
        """Apply `split_names`.

        Args:
            tables: Tables of labels or splits, the source's own included.

        Returns:
            The same tables, with readers that know those names.
        """
        return [
            replace(table, reader=replace(table.reader, split_names=self.split_names))
            if isinstance(table.reader, LabelReader)
            else table
            for table in tables
        ]

    def attribute_tables(self, timezone: str | None) -> list[SourceTable]:
        """List the tables that attributes come from.

        Args:
            timezone: The zone of times that have no offset.

        Returns:
            A table for each attribute that has a `path`.
        """
        return [
            attribute.source_table(name, timezone, self.missing_markers)
            for name, attribute in self.attributes.items()
            if isinstance(attribute, AttributeTable)
        ]

    def withheld(self) -> Withheld:
        """Name the columns that must give no events.

        Returns:
            The files that the cohort reads, and the columns that it takes from them.
        """
        return Withheld()

    @property
    def makes_splits(self) -> bool:
        """Whether its own settings decide the splits, whatever the labels or the source say."""
        return bool(self.splits or self.split_at or self.split_values)

    @property
    def missing_markers(self) -> tuple[str, ...]:
        """What stands for an empty cell in all of its attributes."""
        return ()

    @property
    def column_attributes(self) -> dict[str, ColumnAttribute]:
        """The attributes that come from the label table, by name."""
        return {
            name: attribute
            for name, attribute in self.attributes.items()
            if isinstance(attribute, ColumnAttribute)
        }

    # The codes that it depends on.

    def selectors(self) -> dict[str, Selector]:
        """List each choice of events that decides a row.

        Returns:
            The selectors, by their key under `cohort`, such as `include.0`.
        """
        return {
            f"attributes.{name}": attribute
            for name, attribute in self.attributes.items()
            if isinstance(attribute, Selector)
        }

    def value_selectors(self) -> dict[str, Selector]:
        """List the selectors whose values are compared, and so must be in one unit.

        Returns:
            Some of `selectors`.
        """
        return {key: selector for key, selector in self.selectors().items() if selector.has_limits}

    def defining_globs(self, codes: pl.Series) -> list[str]:
        """Name the codes whose loss would change a row. None of their rows may be set aside.

        Args:
            codes: Every code that some event has.

        Returns:
            Globs of those codes.
        """
        selectors = self.selectors().values()
        return [glob for selector in selectors for glob in selector.codes if glob != "*"]

    def barred_globs(self, codes: pl.Series) -> list[str]:
        """Name the codes that would give the label away, and so become no features.

        Args:
            codes: Every code that some event has.

        Returns:
            Globs of those codes.
        """
        return []

    def outcome_in_words(self, describe: Callable[[str], str]) -> str:
        """Say what is predicted, for a report that is given no `outcome_name`.

        Args:
            describe: Gives the words for a code or a glob.

        Returns:
            A phrase such as `death within 30d`, or nothing if the settings do not tell.
        """
        return ""


AnyCohort = Annotated[SerializeAsAny[Cohort], one_of(Cohort, "kind")]


def stored_cohort(spec: dict[str, Any]) -> Cohort:
    """Read the cohort of a stored version.

    Args:
        spec: What its manifest holds under `cohort`.

    Returns:
        A cohort of the stored kind.

    Raises:
        StoreError: If that kind comes from a plugin that is not loaded.
    """
    return stored_kind(Cohort, spec["kind"]).model_validate(spec, context=STORED)
