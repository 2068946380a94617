"""Which events a cohort means, and the rules that its rows must meet."""

from collections.abc import Callable
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from ehrscale.core import durations
from ehrscale.core.spec import Count, Duration, OneOrMore, Spec, Text, short_for
from ehrscale.kernels.jit import Array


class Bounds(Spec):
    """Limits on a value. A stored 5.1 meets `max: 5.1`, despite rounding. A result such as `>10`
    meets them only if every value that it allows does."""

    min: float | None = None
    """The value must be at least this."""
    max: float | None = None
    """The value must be at most this."""
    above: float | None = None
    """The value must be more than this."""
    below: float | None = None
    """The value must be less than this."""

    @property
    def has_limits(self) -> bool:
        """Whether any of the four limits is set."""
        return any(limit is not None for limit in (self.min, self.max, self.above, self.below))

    def must_hold(self, least: Array, greatest: Array) -> Array:
        """Test whether every value in a range meets the limits.

        Args:
            least: The lower end of each range. NaN meets no limit.
            greatest: The upper end of each range.

        Returns:
            A boolean for each range.
        """
        holds = np.ones(len(least), np.bool_)
        for limit, compare, values in (
            (self.min, np.greater_equal, least),
            (self.above, np.greater, least),
            (self.max, np.less_equal, greatest),
            (self.below, np.less, greatest),
        ):
            if limit is not None:
                # The limit is rounded as the values were, so that it holds as typed.
                holds &= compare(values, values.dtype.type(limit))
        return holds

    def may_hold(self, least: Array, greatest: Array) -> Array:
        """Test whether some value in a range meets the limits.

        Args:
            least: The lower end of each range. NaN meets no limit.
            greatest: The upper end of each range.

        Returns:
            A boolean for each range.
        """
        # With the ends swapped, each limit is tested against the end that suits it best.
        return self.must_hold(greatest, least)

    @property
    def in_words(self) -> str:
        """A phrase for summaries, such as `at least 18 and below 65`."""
        limits = {
            "at least": self.min,
            "at most": self.max,
            "above": self.above,
            "below": self.below,
        }
        phrases = [f"{words} {limit:g}" for words, limit in limits.items() if limit is not None]
        return " and ".join(phrases)


class Selector(Bounds):
    """Some events, chosen by code, and perhaps by text or value. A glob or a list of globs is short
    for `codes`."""

    codes: Annotated[OneOrMore[Text], Field(min_length=1)]
    """The codes of the events, or globs such as `DX//I50*`."""
    text: OneOrMore[Text] = ()
    """Take only events whose text value matches one of these globs, in any letter case."""
    descendants: bool = False
    """Also take the codes that lie below `codes` in the source's hierarchy."""

    @property
    def in_words(self) -> str:
        return self.described(str)

    def described(self, describe: Callable[[str], str]) -> str:
        """Put the selector into words.

        Args:
            describe: Gives the words for a code or a glob.

        Returns:
            A phrase such as `Potassium above 5.5`, with at most three of the codes.
        """
        names = [describe(glob) for glob in self.codes[:3]]
        if len(self.codes) > 3:
            names.append("...")
        parts = " or ".join(names), " or ".join(self.text), super().in_words
        return " ".join(filter(None, parts))


Events = Annotated[Selector, short_for("codes", OneOrMore[Text])]


def _check_window(text: str) -> str:
    if text not in ("all", "stay"):
        durations.microseconds(text)
    return text


class Rule(Selector):
    """A condition on a row, judged by what is known at its prediction time. It has one of `codes`,
    `events`, `age` and `history`."""

    codes: OneOrMore[Text] = ()
    """The rule holds if the subject has events with these codes or globs."""
    within: Annotated[str, AfterValidator(_check_window)] = "all"
    """How far back `codes` or `events` looks from the prediction: a duration such as `30d`, the
    row's `stay`, or `all`, which sees static facts too."""
    count: Count = 1
    """With `codes`, the rule holds only with at least so many such events."""
    events: Count | None = None
    """The rule holds with at least so many clinical events of any code. Static facts and the birth
    do not count."""
    age: Bounds | None = None
    """The rule holds if the age in whole years is known and within these limits, as in
    `{min: 18}`."""
    history: Duration | None = None
    """The rule holds if the subject has been observed for so long: since the start of the
    observation period, or else the first clinical event, and not from before the birth."""

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        given = self.model_fields_set
        if "codes" in given:
            is_valid = given.isdisjoint({"events", "age", "history"})
        else:
            is_valid = given in ({"events"}, {"events", "within"}, {"age"}, {"history"})
        if not is_valid:
            raise ValueError(
                "a rule is one of {codes: ...}, {events: 3}, {age: {min: 18}} and {history: 365d}. "
                "Write several as a list."
            )
        return self

    @property
    def counts_any_event(self) -> bool:
        """Whether it counts clinical events of any code, as `events` and a bare `*` do."""
        is_bare = self.model_fields_set <= {"codes", "count", "within"}
        return bool(self.events) or (self.codes == ("*",) and is_bare)

    @property
    def in_words(self) -> str:
        if self.age:
            return f"age {self.age.in_words}"
        if self.history:
            return f"{self.history} of history"
        if self.events:
            words = f"{self.events} clinical events"
        elif self.count > 1:
            words = f"{self.count} times {super().in_words}"
        else:
            words = super().in_words
        if self.within == "all":
            return words
        return f"{words} in the stay" if self.within == "stay" else f"{words} within {self.within}"


RuleList = OneOrMore[Annotated[Rule, short_for("codes", OneOrMore[Text])]]
