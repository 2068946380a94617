"""The options under `model.tune`."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ehrscale.core.spec import Count, Spec


class Range(Spec):
    """The interval from which tuning draws the values of one setting."""

    low: int | float
    """The lowest value to try."""
    high: int | float
    """The highest value to try."""
    log: bool = False
    """Draw evenly on the log scale. Use it where values span orders of magnitude, as penalties and
    learning rates do."""

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.low > self.high or (self.log and self.low <= 0):
            raise ValueError("`low` must lie below `high`, and with `log` above 0.")
        return self


# The values that one setting may take: an interval, or a list of choices.
Domain = Range | tuple[Any, ...]


def _as_domain(given: Any) -> Any:
    """A mapping is read as a range outright, so that its faults are not listed for a list too."""
    return Range.model_validate(given) if isinstance(given, dict) else given


class Tuning(Spec):
    """A search for better settings with Optuna, which needs the `tune` extra. A number is short for
    `trials`."""

    trials: Count = 20
    """How many combinations of settings to train and compare. The first is the model as given."""
    folds: Annotated[int, Field(ge=2, le=20)] | None = None
    """Judge each trial by cross-validation in this many folds of the training rows, which is slower
    but steadier for a small cohort. By default, trials are judged on the tuning rows."""
    space: dict[str, Annotated[Domain, BeforeValidator(_as_domain)]] = Field(default={})
    """The settings to vary, each with a list of choices or a range, as in `{max_depth: {low: 2,
    high: 8}}`. By default, those of the learner's main settings that you have not set."""
