"""Which events a cohort means, and the rules that its rows must meet."""

from collections.abc import Callable
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from ehrscale.core import durations
from ehrscale.core.spec import Count, Duration, OneOrMore, Spec, Text, short_for
from ehrscale.kernels.jit import Array


class Bounds(Spec):
    """Limits on a value. They hold as typed. A result such as `>10` meets them only if every value
    that it allows does."""

    min: float | None = None
    """At least."""
    max: float | None = None
    """At most."""
    above: float | None = None
    """More than."""
    below: float | None = None
    """Less than."""

    @property
    def has_limits(self) -> bool:
        return any(limit is not None for limit in (self.min, self.max, self.above, self.below))

    def may_hold(self, least: Array, greatest: Array) -> Array:
        """Whether some value from `least` to `greatest` meets the limits."""
        return self.must_hold(greatest, least)

    def must_hold(self, least: Array, greatest: Array) -> Array:
        """Whether every value from `least` to `greatest` meets the limits.

        Limits are rounded as the values were, so that they hold as typed.
        """
        holds = np.ones(len(least), np.bool_)
        for limit, test, values in (
            (self.min, np.greater_equal, least),
            (self.above, np.greater, least),
            (self.max, np.less_equal, greatest),
            (self.below, np.less, greatest),
        ):
            if limit is not None:
                holds &= test(values, values.dtype.type(limit))
        return holds

    @property
    def in_words(self) -> str:
        words = {"min": "at least", "max": "at most", "above": "above", "below": "below"}
        limits = ((word, getattr(self, name)) for name, word in words.items())
        return " and ".join(f"{word} {limit:g}" for word, limit in limits if limit is not None)


class Selector(Bounds):
    """Some events. A glob or a list of globs is short for `codes`."""

    codes: Annotated[OneOrMore[Text], Field(min_length=1)]
    """Codes or globs."""
    text: OneOrMore[Text] = ()
    """Globs for the text value, in any letter case."""
    descendants: bool = False
    """Also the codes below these in the source's hierarchy."""

    @property
    def in_words(self) -> str:
        return self.described(str)

    def described(self, describe: Callable[[str], str]) -> str:
        """In words, with each code or glob as `describe` gives it."""
        names = [describe(glob) for glob in self.codes[:3]]
        if len(self.codes) > 3:
            names.append("...")
        parts = " or ".join(names), " or ".join(self.text), super().in_words
        return " ".join(filter(None, parts))


Events = Annotated[Selector, short_for("codes", OneOrMore[Text])]


def _reach(text: str) -> str:
    if text not in ("all", "stay"):
        durations.microseconds(text)
    return text


class Rule(Selector):
    """One of `codes`, `events`, `age` and `history`, judged by what is known at a row's prediction
    time."""

    codes: OneOrMore[Text] = ()
    within: Annotated[str, AfterValidator(_reach)] = "all"
    """A duration, `stay`, or `all`, which sees static facts too."""
    count: Count = 1
    """There are at least so many events of `codes`."""
    events: Count | None = None
    """There are at least so many clinical events. Static facts and the birth are none."""
    age: Bounds | None = None
    """The age in whole years is known, and within these limits."""
    history: Duration | None = None
    """The observation period, or else the first clinical event, began so long before, and not
    before the birth."""

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        kinds = self.model_fields_set & {"codes", "events", "age", "history"}
        allowed = {"codes": self.model_fields_set, "events": {"events", "within"}}
        if len(kinds) != 1 or not self.model_fields_set <= allowed.get(min(kinds), kinds):
            raise ValueError(
                "a rule is one of {codes: ...}, {events: 3}, {age: {min: 18}} and {history: 365d}. "
                "Write several as a list."
            )
        return self

    @property
    def in_words(self) -> str:
        within = {"all": "", "stay": " in the stay"}.get(self.within, f" within {self.within}")
        if self.age:
            return f"age {self.age.in_words}"
        if self.history:
            return f"{self.history} of history"
        if self.events:
            return f"{self.events} clinical events{within}"
        return f"{f'{self.count} times ' * (self.count > 1)}{super().in_words}{within}"


RuleList = OneOrMore[Annotated[Rule, short_for("codes", OneOrMore[Text])]]
