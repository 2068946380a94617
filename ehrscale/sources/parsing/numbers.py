"""Numbers as files spell them: `1.5`, `1,5`, `1.234,5`, `(1.5)`."""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import MIXED, Locate, texts_of
from ehrscale.sources.parsing.votes import unclear_mark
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
_CELLS_PER_REMARK = 1000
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
    texts = _unsigned_texts(cells)
    numbers = texts.filter(texts.str.contains(_NUMBER))
    return Votes(
        only={mark: int(numbers.str.contains(only).sum()) for mark, only in _ONLY_WITH.items()},
        either=int(numbers.str.contains(_EITHER_WAY).sum()),
        cells=len(numbers),
        commas=int(numbers.str.contains(",", literal=True).sum()),
    )


def _untyped(cells: pl.Series) -> pl.Series:
    """The cells that their file gives as text, and null for the others."""
    if cells.dtype == MIXED:
        return cells.struct["text"].set(cells.struct["number"].is_not_null(), None)
    if cells.dtype in (pl.String, pl.Categorical):
        return texts_of(cells)
    return pl.Series(dtype=pl.String)


def _unsigned_texts(cells: pl.Series) -> pl.Series:
    return _tidied(_untyped(cells)).str.replace(_ACCOUNTING, "$1$2")


@dataclass(frozen=True, kw_only=True)
class Notation:
    """A table has one decimal mark, so that no value depends on which file it is in."""

    mark: str = "."
    # If not, a cell that fits only the other mark stops the run, and the cells' votes are counted.
    is_given: bool = False
    accounting: bool | None = None

    @classmethod
    def of(cls, spelling: Spelling, reading: Reading) -> "Notation":
        """By what the pipeline says, and otherwise by what the table's survey found."""
        return cls(
            mark=spelling.decimal or reading.decimal or ".",
            is_given=spelling.decimal is not None,
            accounting=spelling.accounting,
        )

    def votes(self, cells: pl.Series, locate: Locate) -> Votes | None:
        """What the cells say of the mark, or None where that is not in question."""
        if self.is_given:
            return None
        if self.mark == "." and not _untyped(cells).str.contains(",", literal=True).any():
            return None
        return _cast_votes(cells, self.mark, locate)

    def read(
        self,
        cells: pl.Series,
        dtype: type[pl.DataType],
        locate: Locate,
        count: Callable[[Votes | None], None] | None = None,
    ) -> pl.Series:
        """Numbers that are finite in float32, and null for all else. `count` gets their votes."""
        if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
            return _finite(cells.cast(dtype))
        if cells.dtype == MIXED:
            typed = _finite(cells.struct["number"].cast(dtype))
            return typed.fill_null(self.read(_untyped(cells), dtype, locate, count))
        texts = texts_of(cells)
        numbers = texts.cast(dtype, strict=False)
        if self.mark == "," or numbers.null_count() > texts.null_count():
            is_odd = texts.is_not_null() & (numbers.is_null() | (self.mark == ","))
            places = is_odd.arg_true()
            if count:
                count(self.votes(texts, locate))

            def locate_odd(mask: pl.Series) -> str:
                return locate(is_odd.clone().scatter(places, mask.fill_null(False)))

            odd = _tidied(texts.gather(places))
            if self.accounting is None:
                self._refuse_accounting(odd, texts.count(), locate_odd)
            numbers = numbers.scatter(places, self._parse(odd, dtype, locate_odd))
        return _finite(numbers)

    def read_plain(self, cells: pl.Series, dtype: type[pl.DataType]) -> pl.Series:
        """For free text, in which only a plain number is one and nothing stops the run."""
        texts = texts_of(cells)
        if self.mark == "," and cells.dtype == pl.String:
            is_doubtful = texts.str.contains(_EITHER_WAY)
            if self.is_given:
                is_doubtful &= texts.str.contains(".", literal=True)
            texts = texts.set(is_doubtful.fill_null(False), None).str.replace(",", ".")
        return _finite(texts.cast(dtype, strict=False))

    def _parse(self, texts: pl.Series, dtype: type[pl.DataType], locate: Locate) -> pl.Series:
        if self.accounting:
            texts = texts.str.replace(_ACCOUNTING, "-$1$2")
        other = "," if self.mark == "." else "."
        if not self.is_given and (is_contrary := texts.str.contains(_ONLY_WITH[other])).any():
            raise unclear_mark(locate(is_contrary))
        grouped = rf"^[+-]?[1-9]\d{{0,2}}(?:[{other}]\d{{3}})+(?:[{self.mark}]\d+)?$"
        text = pl.lit(texts)
        digits = (
            pl.when(text.str.contains(grouped))
            .then(text.str.replace_all(other, "", literal=True))
            .when(~text.str.contains(other, literal=True))
            .then(text)
        )
        return pl.select(digits.str.replace(",", ".").cast(dtype, strict=False)).to_series()

    def _refuse_accounting(self, texts: pl.Series, filled: int, locate: Locate) -> None:
        is_doubtful = texts.str.contains(_ACCOUNTING)
        doubtful = texts.filter(is_doubtful)
        # A rare `(4)` among many results is a remark, and no amount of money.
        if len(doubtful) * _CELLS_PER_REMARK > filled or doubtful.str.contains("[.,]").any():
            raise DataError(
                f"{locate(is_doubtful)}: a number is written like (2.25) or 2.25-. Set "
                "`accounting: true` if that means a negative one, or `accounting: false` to keep "
                "it as text. Or write it as -2.25."
            )


def read_each(
    cells: pl.Series, spelling: Spelling, locate: Locate
) -> tuple[pl.Series, Votes | None]:
    """The numbers and votes of a column that no survey covers, such as one that `where` tests.

    Unless the mark is given, each cell is read by the one that it fits, and otherwise by a point.
    """
    accounting = bool(spelling.accounting)
    point, comma = (Notation(mark=mark, is_given=True, accounting=accounting) for mark in ".,")
    if spelling.decimal:
        notation = point if spelling.decimal == "." else comma
        return notation.read(cells, pl.Float64, locate), None
    numbers = point.read(cells, pl.Float64, locate)
    if numbers.null_count() > cells.null_count():
        numbers = numbers.fill_null(comma.read(cells, pl.Float64, locate))
    return numbers, _cast_votes(cells, ".", locate)


def bound_in_words(remarks: pl.Series, values: pl.Series, mark: str) -> pl.Series:
    """`<0.5`, from `<` beside that value, or from a remark that starts so and fits the value."""
    parts = split_bound(texts_of(remarks))
    written = parts["number"]
    by_point, by_comma = (
        Notation(mark=each, is_given=True).read(written, pl.Float32, lambda _: "") for each in ".,"
    )
    agrees = by_point.eq_missing(values) | by_comma.eq_missing(values)
    fits = agrees | values.is_null() | written.is_null()
    # With no value beside it, `1,000` stays as it is written, and cohorts allow for both readings.
    is_doubtful = written.str.contains(_EITHER_WAY) & (written.str.contains(",") | (mark == ","))
    stated = written.zip_with(is_doubtful.fill_null(False), texts_of(by_point.fill_null(by_comma)))
    return (parts["operator"] + texts_of(values).fill_null(stated)).set(~fits, None)


def _cast_votes(cells: pl.Series, mark: str, locate: Locate) -> Votes:
    votes = count_marks(cells)
    example = locate(_unsigned_texts(cells).str.contains(_EITHER_WAY)) if votes.either else None
    return votes.model_copy(update={"way": mark, "example": example})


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
