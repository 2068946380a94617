"""The contract between a feature family and the stages that run it."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import polars as pl
from pydantic import SerializeAsAny, model_validator

from ehrscale.core.cells import Cells, PackedCells
from ehrscale.core.globs import require_matches
from ehrscale.core.spec import STORED, is_built_in, one_of, stored_kind
from ehrscale.features.history import History
from ehrscale.features.selection import CodeOptions
from ehrscale.features.training import Training

# The tables that a block needs besides the events, by name.
State = Mapping[str, pl.DataFrame]


@dataclass(frozen=True)
class Measure:
    """One value per row, code and window.

    Attributes:
        name: The last part of its columns' names.
        empty: What an empty cell stands for: 0, or None for a missing value.
        group: A code gets a group's columns only if some training row fills one of them. That
            spares a diagnosis its mean and its slope.
    """

    name: str
    empty: float | None = None
    group: str = ""


class Family(CodeOptions):
    """Any block of features. `kind` names its family."""

    # A family is its settings, its columns, `extract`, and perhaps `fit`. The wording of its
    # columns is in `wording.py` and its plots are in `report/families`. A plugin may give its own,
    # with the methods `in_words(column)` and `panels(block)`.

    kind: str

    # Whether it reads `history.text`.
    needs_text: ClassVar[bool] = False
    # Whether static facts are the only values that it reads.
    reads_only_facts: ClassVar[bool] = False
    # Whether the option `levels` applies to it.
    takes_levels: ClassVar[bool] = False
    # False if its columns are patterns of codes. Its `fit` then applies `min_prevalence` and
    # `max_codes` to the codes, and they are not applied again to the patterns.
    columns_are_codes: ClassVar[bool] = True
    # The modules that a plugin loads with no import statement. Keys find all others themselves.
    depends_on: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="after")
    def _check_declarations(self) -> Self:
        if is_built_in(type(self)):
            return self
        measures = self.measures
        if callable(self.window_names) or callable(measures):
            raise ValueError("put @property above the class's `measures` and `window_names`.")
        names = {measure.name for measure in measures if isinstance(measure, Measure)}
        if not names or len(names) < len(measures) or names & {"row", "code", "window"}:
            raise ValueError(
                "the class's `measures` must be a list of Measure(name), with names that differ "
                "and are not row, code or window."
            )
        return self

    def check_codes(self, codes: pl.Series, place: str) -> None:
        """Refuse a glob in its settings that matches nothing, since it is most likely a slip.

        Args:
            codes: The events' codes, and their ancestors.
            place: The block's place in the pipeline, for the message.
        """
        require_matches(codes, self.codes, f"{place}.codes", "codes")
        require_matches(codes, self.exclude, f"{place}.exclude", "codes")
        for name, globs in self.groups.items():
            require_matches(codes, globs, f"{place}.groups.{name}", "codes")

    # What every family gives.

    @property
    @abstractmethod
    def window_names(self) -> Sequence[str]:
        """The `window` parts of its columns' names, in order."""

    @property
    @abstractmethod
    def measures(self) -> Sequence[Measure]:
        """The values that it gives for each row, code and window."""

    @abstractmethod
    def extract(self, history: History, state: State) -> Iterator[Cells]:
        """Compute cells.

        Args:
            history: Prediction rows, and their subjects' events.
            state: The tables that `fit` returned.

        Yields:
            Batches of whole rows, in order. Each is valid only until the next is asked for.
        """

    def extract_packed(self, history: History) -> Iterator[PackedCells] | None:
        """Compute the cells of `extract` already packed, if a built-in family has a way to.

        Args:
            history: As for `extract`.

        Returns:
            Batches that together have every row, or None.
        """
        return None

    # What a family that learns adds.

    def fit(self, training: Training) -> State:
        """Learn from the training rows alone. It runs again in each fold.

        Args:
            training: Passes over those rows.

        Returns:
            Tables by name, which `extract` gets as `state`.
        """
        return {}

    @property
    def learns(self) -> bool:
        """Whether its cells depend on training rows, through `fit`."""
        return type(self).fit is not Family.fit

    @property
    def needs_labels(self) -> bool:
        """Whether `fit` reads labels, which must then be true or false."""
        return self.learns

    def facts(self, state: State) -> dict[str, float]:
        """Sum up its fit, for summaries and studies.

        Args:
            state: The tables that `fit` returned.

        Returns:
            Numbers by name.
        """
        return {}

    def made_up_state(self) -> State:
        """Make up a fit, on which `compatibility.py` tries a built-in family's kernels.

        Returns:
            What it might have learned of the codes `value` and `event`.
        """
        return {}

    # What it reads.

    @property
    def needs_values(self) -> bool:
        """Whether it reads numeric values. If so, a code with several units is refused."""
        return True

    @property
    def needs_stays(self) -> bool:
        """Whether it reads the start of each row's stay."""
        return False

    # Its columns.

    def column_codes(self, known: pl.DataFrame, state: State) -> pl.DataFrame:
        """List the codes that its columns can have.

        Args:
            known: The `code` and `description` of the events' codes, groups and ancestors.
            state: The tables that `fit` returned.

        Returns:
            `code` and `description`. They differ from `known` if its columns are patterns.
        """
        return known

    @property
    def is_binned(self) -> bool:
        """Whether its windows are disjoint, nearest first."""
        return False

    def feature_name(self) -> pl.Expr:
        """Name its columns.

        Returns:
            An expression over `code`, `window` and `aggregation`: the name within the block.
        """
        return pl.concat_str("code", "window", "aggregation", separator="/")

    def finished(self, columns: pl.DataFrame, state: State) -> pl.DataFrame:
        """Adjust its table of columns, such as their names or their empty values.

        Args:
            columns: The columns that training rows fill.
            state: The tables that `fit` returned.

        Returns:
            The table of columns that is stored.
        """
        return columns


AnyFamily = Annotated[SerializeAsAny[Family], one_of(Family, "kind")]


def family_of(spec: dict[str, Any]) -> Family:
    """Rebuild the family of a stored block.

    Args:
        spec: Its settings, as the manifest holds them.

    Returns:
        The family. That of a plugin must have been loaded.
    """
    return stored_kind(Family, spec["kind"]).model_validate(spec, context=STORED)
