"""What a table's columns seem to be, by their names and their first rows."""

import re
from dataclasses import dataclass, field

import polars as pl

from ehrscale.sources.base import Piece
from ehrscale.sources.mapping.labels import are_booleans
from ehrscale.sources.mapping.layout import WIDE, Layout
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.parsing.dates import count_orders, parse_times
from ehrscale.sources.parsing.values import as_text
from ehrscale.sources.parsing.votes import is_settled, leader
from ehrscale.sources.readers.headers import plain

_SAMPLE_ROWS = 5000
# For each role, patterns of a column's plain name, the most telling first.
_NAMES = {
    "subject": [
        r"(subject|patient|person|member|pat|pt|record|case|bene)_?(id|no|nr|num|number|key)",
        r"subject|patient|person|mrn|pid|ptid|usubjid|patient(en)?_?(nr|nummer)|ipp",
        r".*(patient|subject|person).*id|id",
    ],
    "known_time": [
        LOOKALIKES["known_time"].pattern,
        r"(reported|resulted|recorded|verified).*|.*(revised|entry)offset",
    ],
    "time": [r"(prediction|index|chart|event)?_?(time|date|datetime|timestamp)", r".*"],
    "elapsed": [r".*(offset|elapsed).*|(time_?)?(hours?|minutes?|days?)|iculos|time"],
    "label": [
        r"(boolean|categorical|float|integer)_value|label|outcome|target|y",
        r".*(label|outcome|died|death|mortality|expire|readmi).*",
    ],
    "clock": [r"(clock|time|hour)(_of_day)?|.*_time|uhrzeit|zeit|heure"],
    "code": [
        r"code|item_?id|concept_?id|parameter|variable|loinc|icd_?\d*(_?code)?|atc(_?code)?",
        r"(lab|test|drug|med|medication|diagnosis|dx|procedure|item|analyte?)_?(name|code)?",
        r"(lab|test|drug|med|medication|diagnosis|dx|procedure)_?id",
        r".*_?code|.*_name|event(_?type)?|name|description",
    ],
    "value": [
        r"value_?num|numeric_value|value_as_number",
        LOOKALIKES["value"].pattern,
        r"wert|ergebnis|valeur",
    ],
    "unit": [LOOKALIKES["unit"].pattern, r"einheit|unit[eé]|.*measurename.*"],
    "birth": [r"dob|(date_?of_?)?birth_?(date|day|time|datetime)?|born"],
    "death": [r"dod|(date_?of_?)?death_?(date|time|datetime)?|died(_at|_on)?"],
    "sex": [r"sex|gender|race|ethnicity"],
    "split": [r".*split.*|(sub)?set"],
}
_IDENTIFIES = re.compile(r"(.*_)?(id|no|nr|key|name|ssn|mrn|phone|email|address|zip)|.*[a-z]{4}id")


@dataclass
class Guess:
    cells: pl.DataFrame  # As text, under the file's own names.
    roles: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, url: str) -> "Guess":
        batch = next(Layout({}, wide=("*",)).read(Piece.file(url)), None)
        rows = batch.rows.head(_SAMPLE_ROWS) if batch else pl.DataFrame()
        texts = {c.name.removeprefix(WIDE): as_text(c.name, c.dtype) for c in rows}
        guess = cls(rows.select(**{n: t for n, t in texts.items() if WIDE + n in rows}))
        guess._assign()
        return guess

    @property
    def rest(self) -> list[str]:
        """The columns that have no role, and do not look as if they identify someone."""
        unused = [name for name in self.cells.columns if name not in self.roles.values()]
        return [name for name in unused if not _IDENTIFIES.fullmatch(plain(name))]

    def holds_times(self, name: str) -> bool:
        cells = self.cells[name].drop_nulls()
        parts = parse_times(cells, None)
        # Any number from 1800 to 2299 could be a year.
        return parts.filter(pl.col("period").ne_missing("1y"))["wall"].count() > len(cells) / 2

    def needs_order(self, name: str) -> bool:
        orders = count_orders(self.cells[name])
        return not is_settled(orders, leader(orders))

    def holds_numbers(self, name: str) -> bool:
        cells = self.cells[name].drop_nulls()
        return cells.str.contains(r"^[+-]?[\d.,]+(e[+-]?\d+)?$").sum() > len(cells) / 2

    def separator_in(self, name: str) -> str | None:
        """What parts several codes in a cell, if some cells have several."""
        patterns = {mark: rf"^[\w.]*\d[\w.]*(?:[{mark}] ?[\w.]*\d[\w.]*)+$" for mark in ";|,"}
        return next(
            (m for m, p in patterns.items() if self.cells[name].str.contains(p).any()), None
        )

    def holds_booleans(self, name: str) -> bool:
        return are_booleans(self.cells[name].unique())

    def _assign(self) -> None:
        for role in ("subject", "birth", "death", "known_time", "time", "elapsed"):
            self._find(role)
        if "known_time" in self.roles and not {"time", "elapsed"} & set(self.roles):
            only = self.roles.pop("known_time")
            self.roles["time" if self.holds_times(only) else "elapsed"] = only
        if (
            "time" in self.roles
            and parse_times(self.cells[self.roles["time"]], None)["period"].count()
        ):
            self._find("clock")
        for role in ("label", "split", "code", "value", "unit"):
            self._find(role)

    def _find(self, role: str) -> None:
        if role == "elapsed" and "time" in self.roles:
            return
        for pattern in _NAMES[role]:
            for name in (n for n in self.cells.columns if n not in self.roles.values()):
                if re.fullmatch(pattern, plain(name)) and self._suits(role, name):
                    self.roles[role] = name
                    return

    def _suits(self, role: str, name: str) -> bool:
        if role == "known_time" and "offset" in plain(name):
            return self.holds_numbers(name)
        if role in ("time", "known_time", "birth", "death"):
            return not _IDENTIFIES.fullmatch(plain(name)) and self.holds_times(name)
        if role == "clock":
            return bool(self.cells[name].str.contains(r"^\d\d?:\d\d").any())
        if role == "code":
            return not re.search("first|last|family|given|sur|post|zip", plain(name))
        if role == "label":
            is_named = re.fullmatch(r".*_value|label|outcome|target|y", plain(name))
            return self.holds_booleans(name) or bool(is_named and self.cells[name].n_unique() < 11)
        return role != "elapsed" or bool(self.cells[name].str.contains(r"^-?[\d.,:]+$").any())


def tells_of_the_end(name: str) -> bool:
    """Whether its name suggests that it was known only after the row's time."""
    return bool(
        re.search(
            r"disch|dispos|(^|_)los($|_)|length_of|death|died|expire|outcome|readm", plain(name)
        )
    )


def is_unchanging(name: str) -> bool:
    """Whether a fact of this name was already true at any prediction time."""
    return bool(re.fullmatch(_NAMES["sex"][0], plain(name)))
