"""Numbers as files spell them: `1.5`, `1,5`, `1.234,5`, `(1.5)`."""

from dataclasses import dataclass

import polars as pl

from ehrscale.errors import DataError
from ehrscale.sources.spelling import Spelling
from ehrscale.sources.values import MIXED, Locate, texts_of
from ehrscale.store.manifest import Reading, Votes

# Each can only be a number whose decimal mark is the key.
_ONLY_WITH = {
    mark: (
        rf"^[+-]?(?:\d*{own}(?:\d{{1,2}}|\d{{4,}}|\d+[eE][+-]?\d+)|(?:0\d*|\d{{4,}})?{own}\d{{3}}"
        rf"|\d{{1,3}}(?:{other}\d{{3}})+{own}\d+|[1-9]\d{{0,2}}(?:{other}\d{{3}}){{2,}})$"
    )
    for mark, own, other in ((".", r"\.", ","), (",", ",", r"\."))
}
_EITHER_WAY = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_NUMBER = r"^[+-]?[\d.,]*\d(?:[eE][+-]?\d+)?$"
_SPACED = r"^[+-]?[1-9]\d{0,2}(?:[\s'\u2019]\d{3})+(?:[.,]\d+)?$"
_ACCOUNTING = r"^\((\d[\d.,]*)\)$|^(\d[\d.,]*)-$"
# The minus of typesetting, and the wide characters of East Asian keyboards.
_PLAIN_CHARACTERS = {"\u2212": "-"} | {chr(ord(c) + 0xFEE0): c for c in "0123456789+-.,"}
_OPERATORS = {
    "less than or equal to": "<=",
    "<=": "<=",
    "=<": "<=",
    "≤": "<=",
    "less than": "<",
    "<": "<",
    "greater than or equal to": ">=",
    ">=": ">=",
    "=>": ">=",
    "≥": ">=",
    "greater than": ">",
    ">": ">",
}
_BOUND = rf"(?i)^({'|'.join(_OPERATORS)})\s*(-?\d*[.,]?\d+(?:[.,]\d+)*)?"


def split_bound(texts: pl.Series) -> pl.DataFrame:
    """The `operator` (<, <=, > or >=) and any `number` with which a text such as `>10` starts."""
    written, number = texts.str.extract_groups(_BOUND).struct.unnest()
    operator = written.str.to_lowercase().replace(_OPERATORS)
    return pl.DataFrame({"operator": operator, "number": number})


def count_marks(cells: pl.Series) -> Votes:
    """How many cells fit only a decimal point, only a comma, or either. Typed ones have no say."""
    if cells.dtype == MIXED:
        cells = cells.struct["text"].filter(cells.struct["number"].is_null())
    if cells.dtype != pl.String:
        return Votes()
    texts = _tidied(cells.drop_nulls()).str.replace(_ACCOUNTING, "$1$2")
    return Votes(
        only={mark: int(texts.str.contains(only).sum()) for mark, only in _ONLY_WITH.items()},
        either=int(texts.str.contains(_EITHER_WAY).sum()),
        cells=int(texts.str.contains(_NUMBER).sum()),
    )


@dataclass(frozen=True)
class Notation:
    """A table has one decimal mark, so that no value depends on which file it is in."""

    mark: str = "."
    is_declared: bool = False
    # Whether enough cells show the mark to say what `1,234` is.
    is_certain: bool = False
    accounting: bool | None = None

    @classmethod
    def of(cls, spelling: Spelling, reading: Reading) -> "Notation":
        """By what the pipeline says, and otherwise by what the table's survey found."""
        if spelling.decimal:
            return cls(spelling.decimal, True, True, spelling.accounting)
        mark, votes = reading.decimal or ".", reading.marks
        # A wrong guess is out by a thousand, so the cells that show the mark must be the most.
        is_certain = (
            votes.beyond_typos(mark) > max(votes.either, 1) if votes else bool(reading.decimal)
        )
        return cls(mark, False, is_certain, spelling.accounting)

    @classmethod
    def of_column(cls, spelling: Spelling, cells: pl.Series) -> "Notation":
        """For a column that the survey does not cover, by its own cells."""
        votes = count_marks(cells)
        return cls.of(spelling, Reading(decimal=votes.leader, marks=votes))

    def read(self, cells: pl.Series, dtype: type[pl.DataType], locate: Locate) -> pl.Series:
        """Numbers that are finite in float32, and null for all else. Doubt stops the run."""
        if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
            return _finite(cells.cast(dtype))
        if cells.dtype == MIXED:
            typed = cells.struct["number"]
            texts = cells.struct["text"].set(typed.is_not_null(), None)
            return _finite(typed.cast(dtype)).fill_null(self.read(texts, dtype, locate))
        texts = texts_of(cells)
        numbers = texts.cast(dtype, strict=False)
        if self.mark == "," or numbers.null_count() > texts.null_count():
            is_odd = texts.is_not_null() & (numbers.is_null() | (self.mark == ","))
            places = is_odd.arg_true()

            def locate_odd(mask: pl.Series) -> str:
                return locate(is_odd.clone().scatter(places, mask.fill_null(False)))

            numbers = numbers.scatter(places, self._parse(texts.gather(places), dtype, locate_odd))
        return _finite(numbers)

    def read_plain(self, cells: pl.Series, dtype: type[pl.DataType]) -> pl.Series:
        """For free text, in which only a plain number is one and nothing stops the run."""
        texts = texts_of(cells)
        if self.mark == "," and cells.dtype == pl.String:
            is_doubtful = texts.str.contains(_EITHER_WAY)
            if self.is_certain:
                is_doubtful &= texts.str.contains(".", literal=True)
            texts = texts.set(is_doubtful.fill_null(False), None).str.replace(",", ".")
        return _finite(texts.cast(dtype, strict=False))

    def _parse(self, cells: pl.Series, dtype: type[pl.DataType], locate: Locate) -> pl.Series:
        texts = self._signed(_tidied(cells), locate)
        if not self.is_declared:
            self._refuse_doubt(texts, locate)
        other = "," if self.mark == "." else "."
        grouped = rf"^[+-]?[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+(?:[{self.mark}]\d+)?$"
        text = pl.lit(texts)
        digits = (
            pl.when(text.str.contains(grouped))
            .then(text.str.replace_all(other, "", literal=True))
            .when(~text.str.contains(other, literal=True))
            .then(text)
        )
        return pl.select(digits.str.replace(",", ".").cast(dtype, strict=False)).to_series()

    def _signed(self, texts: pl.Series, locate: Locate) -> pl.Series:
        if self.accounting:
            return texts.str.replace(_ACCOUNTING, "-$1$2")
        if self.accounting is None and (is_doubtful := texts.str.contains(_ACCOUNTING)).any():
            raise DataError(
                f"{locate(is_doubtful)}: a number is written like (2.25) or 2.25-. Set "
                "`accounting: true` if that means a negative one, or `accounting: false` to keep "
                "it as text."
            )
        return texts

    def _refuse_doubt(self, texts: pl.Series, locate: Locate) -> None:
        is_doubtful = texts.str.contains(_ONLY_WITH["," if self.mark == "." else "."])
        if not self.is_certain:
            is_doubtful |= texts.str.contains(_EITHER_WAY)
        if is_doubtful.any():
            raise DataError(
                f"{locate(is_doubtful)}: the table's numbers do not show one decimal mark, so "
                """1,234 could be about one or over a thousand. Set `decimal: ","` or """
                """`decimal: "."`. Cells that do not fit it are then text."""
            )


def _tidied(texts: pl.Series) -> pl.Series:
    """In plain characters, and without the spaces or apostrophes that group digits."""
    text = pl.lit(texts.str.replace_many(_PLAIN_CHARACTERS))
    is_spaced = text.str.contains(_SPACED)
    joined = pl.when(is_spaced).then(text.str.replace_all(r"[\s'\u2019]", "")).otherwise(text)
    return pl.select(joined).to_series()


def _finite(numbers: pl.Series) -> pl.Series:
    is_finite = numbers.cast(pl.Float32).is_finite()
    # Adding zero turns -0.0 into 0.0, so that equal numbers have equal bits.
    return pl.select(pl.when(is_finite).then(numbers + 0.0)).to_series()
