"""Which events a cohort means, and the rules that its rows must meet."""

from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ehrscale import durations
from ehrscale.kernels.jit import Array
from ehrscale.spec import Duration, OneOrMore, Spec, Text


class Bounds(Spec):
    min: float | None = None
    max: float | None = None
    above: float | None = None
    below: float | None = None

    def hold(self, values: Array) -> Array:
        """Limits are rounded as the values were, so that they hold as typed."""
        tests = {"min": np.greater_equal, "max": np.less_equal, "above": np.greater}
        holds = np.ones(len(values), np.bool_)
        for name, test in (tests | {"below": np.less}).items():
            if (limit := getattr(self, name)) is not None:
                holds &= test(values, values.dtype.type(limit))
        return holds

    @property
    def in_words(self) -> str:
        words = {"min": "at least", "max": "at most", "above": "above", "below": "below"}
        limits = ((word, getattr(self, name)) for name, word in words.items())
        return " and ".join(f"{word} {limit:g}" for word, limit in limits if limit is not None)


class Selector(Bounds):
    """Events by their code, and optionally by their number or their text."""

    codes: Annotated[OneOrMore[Text], Field(min_length=1)]
    text: OneOrMore[Text] = ()
    descendants: bool = False

    @property
    def in_words(self) -> str:
        named = " or ".join([*self.codes[:3], *["..."] * (len(self.codes) > 3)])
        return " ".join(filter(None, [named, " or ".join(self.text), super().in_words]))


def _as_selector(given: Any) -> Any:
    return given if isinstance(given, dict | Selector | None) else {"codes": given}


Events = Annotated[Selector, BeforeValidator(_as_selector)]


def _reach(text: str) -> str:
    if text not in ("all", "stay"):
        durations.microseconds(text)
    return text


class Rule(Selector):
    """Something that is true of a row, judged by what is known at its prediction time."""

    codes: OneOrMore[Text] = ()
    within: Annotated[str, AfterValidator(_reach)] = "all"
    count: Annotated[int, Field(ge=1)] = 1
    events: Annotated[int, Field(ge=1)] | None = None
    age: Bounds | None = None
    history: Duration | None = None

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


RuleList = OneOrMore[Annotated[Rule, BeforeValidator(_as_selector)]]
