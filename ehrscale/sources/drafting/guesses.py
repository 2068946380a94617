"""What a table's columns seem to be, by their names and their first rows."""

import re
from dataclasses import dataclass, field

import polars as pl

from ehrscale.sources.base import Piece
from ehrscale.sources.batches import WIDE
from ehrscale.sources.mapping.labels import are_booleans
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.parsing.dates import count_orders, parse_times
from ehrscale.sources.parsing.values import as_text
from ehrscale.sources.parsing.votes import is_settled, leader
from ehrscale.sources.readers.headers import plain_name

_SAMPLE_ROWS = 5000
# For each role, patterns of a column's plain name, the most telling first.
_ROLE_PATTERNS = {
    "subject": [
        r"(subject|patient|person|member|pat|pt|record|case|bene)_?(id|no|nr|num|number|key)",
        r"subject|patient|person|mrn|pid|ptid|usubjid|patient(en)?_?(nr|nummer)|ipp",
        r".*(patient|subject|person).*id|id",
    ],
    "known_time": [
        r".*(revised|entry)offset",  # In eICU, `labresultoffset` is when the sample was drawn.
        LOOKALIKES["known_time"].pattern,
        r"(reported|resulted|recorded|verified).*",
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
    "split": [r".*split.*|(sub)?set"],
}
_IDENTIFIER = re.compile(r"(.*_)?(id|no|nr|key|name|ssn|mrn|phone|email|address|zip)|.*[a-z]{4}id")
_KNOWN_AT_THE_END = re.compile(
    r"disch|dispos|(^|_)los($|_)|length_of|death|died|expire|outcome|readm"
)
_UNCHANGING = re.compile(r"sex|gender|race|ethnicity")
_MOST_CLASSES = 10


@dataclass
class Guess:
    """A table's first rows, and what its columns seem to be.

    Attributes:
        cells: The rows as text, under the file's own column names.
        roles: By role, such as `subject` or `time`, the column that seems to have it. No column
            has two.
    """

    cells: pl.DataFrame
    roles: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, url: str) -> Guess:
        """Read the start of a file, and guess its columns' roles.

        Args:
            url: A table in any format that is read.

        Returns:
            The guess. Its `cells` are empty if the file has no rows.
        """
        every_column = Layout({}, wide=("*",))
        batch = next(every_column.read(Piece.file(url)), None)
        rows = batch.rows.head(_SAMPLE_ROWS) if batch else pl.DataFrame()
        texts = [
            as_text(name, dtype).alias(name.removeprefix(WIDE))
            for name, dtype in rows.schema.items()
            if name.startswith(WIDE)
        ]
        guess = cls(rows.select(texts))
        guess._assign_roles()
        return guess

    @property
    def spare_columns(self) -> list[str]:
        """The columns that have no role, and do not look as if they identify someone."""
        return [name for name in self._unassigned() if not _IDENTIFIER.fullmatch(plain_name(name))]

    def may_be_later(self, column: str) -> bool:
        """Say whether a column may have been known only after its row's time.

        Args:
            column: One of `cells`.

        Returns:
            True if it holds times, or its name suggests the end of a stay.
        """
        return self._holds_times(column) or bool(_KNOWN_AT_THE_END.search(plain_name(column)))

    def has_ambiguous_dates(self, column: str) -> bool:
        """Say whether the user must tell if the day or the month comes first.

        Args:
            column: One of `cells` that holds times.

        Returns:
            True unless the sample settles it.
        """
        orders = count_orders(self.cells[column])
        return not is_settled(orders, leader(orders))

    def holds_numbers(self, column: str) -> bool:
        """Say whether a column is numeric.

        Args:
            column: One of `cells`.

        Returns:
            True if most of its filled cells look like numbers, with any decimal mark.
        """
        cells = self.cells[column].drop_nulls()
        return cells.str.contains(r"^[+-]?[\d.,]+(e[+-]?\d+)?$").sum() > len(cells) / 2

    def holds_booleans(self, column: str) -> bool:
        """Say whether a column can be a boolean label as it is.

        Args:
            column: One of `cells`.

        Returns:
            True if its cells are words for true and false, such as `yes` or `0`.
        """
        return are_booleans(self.cells[column].unique())

    def separator_in(self, column: str) -> str | None:
        """Find what parts several codes in a cell, as in `I10;E11.9`.

        Args:
            column: One of `cells` that holds codes.

        Returns:
            `;`, `|` or `,`, or None if no cell has several codes.
        """
        code = r"[\w.]*\d[\w.]*"
        for separator in ";|,":
            if self.cells[column].str.contains(rf"^{code}(?:[{separator}] ?{code})+$").any():
                return separator
        return None

    def _holds_times(self, column: str) -> bool:
        cells = self.cells[column].drop_nulls()
        # Bare years do not count, since any number from 1800 to 2299 could be one.
        times = parse_times(cells, None).filter(pl.col("period").ne_missing("1y"))
        return times["wall"].count() > len(cells) / 2

    def _unassigned(self) -> list[str]:
        return [name for name in self.cells.columns if name not in self.roles.values()]

    def _assign_roles(self) -> None:
        """The order matters: a column goes to the first role that it suits."""
        for role in ("subject", "birth", "death", "known_time", "time"):
            self._assign(role)
        if "time" not in self.roles:
            self._assign("elapsed")
        if "known_time" in self.roles and self.roles.keys().isdisjoint({"time", "elapsed"}):
            only_time = self.roles.pop("known_time")
            self.roles["time" if self._holds_times(only_time) else "elapsed"] = only_time
        if "time" in self.roles:
            has_bare_dates = parse_times(self.cells[self.roles["time"]], None)["period"].count()
            if has_bare_dates:  # Another column may have their time of day.
                self._assign("clock")
        for role in ("label", "split", "code", "value", "unit"):
            self._assign(role)

    def _assign(self, role: str) -> None:
        for pattern in _ROLE_PATTERNS[role]:
            for column in self._unassigned():
                if re.fullmatch(pattern, plain_name(column)) and self._suits(role, column):
                    self.roles[role] = column
                    return

    def _suits(self, role: str, column: str) -> bool:
        """Whether a column whose name fits a role can have it."""
        name = plain_name(column)
        cells = self.cells[column]
        if role == "known_time" and "offset" in name:
            return self.holds_numbers(column)
        if role in ("time", "known_time", "birth", "death"):
            return not _IDENTIFIER.fullmatch(name) and self._holds_times(column)
        if role == "elapsed":
            return bool(cells.str.contains(r"^-?[\d.,:]+$").any())
        if role == "clock":
            return bool(cells.str.contains(r"^\d\d?:\d\d").any())
        if role == "code":  # `last_name` and `zip_code` are not.
            return not re.search("first|last|family|given|sur|post|zip", name)
        if role == "label":
            is_called_so = bool(re.fullmatch(r".*_value|label|outcome|target|y", name))
            has_few_values = cells.n_unique() <= _MOST_CLASSES
            return self.holds_booleans(column) or (is_called_so and has_few_values)
        return True


def is_unchanging(column: str) -> bool:
    """Say whether a fact about a subject was already true at any prediction time.

    Args:
        column: The name of the column that holds it.

    Returns:
        True for sex, race and the like.
    """
    return bool(_UNCHANGING.fullmatch(plain_name(column)))
