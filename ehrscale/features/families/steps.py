"""A lookback that is divided into equal steps."""

from functools import cached_property
from typing import ClassVar, Self

from pydantic import model_validator

from ehrscale.core.spec import Duration
from ehrscale.features.base import Family
from ehrscale.features.families.windowed import MAX_WINDOWS, Windowed, check_steps


class Stepped(Family):
    """A family that looks back in equal steps."""

    lookback: Duration
    """How far back from the prediction time the steps reach."""
    step: Duration
    """The length of each step. `lookback` must be a whole number of these."""

    most_steps: ClassVar[int] = MAX_WINDOWS

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        check_steps(self.lookback, self.step, self.most_steps)
        return self

    @cached_property
    def bins(self) -> dict[str, int]:
        """Each step's name and the age of its far edge in microseconds, nearest first."""
        return Windowed(lookback=self.lookback, step=self.step).lengths
