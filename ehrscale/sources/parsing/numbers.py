"""Numbers as files spell them: `1.5`, `1,5`, `1.234,5`, `(1.5)`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.parsing.values import MIXED, Locate, Locator, texts_of
from ehrscale.sources.parsing.votes import MANY_AMBIGUOUS, unclear_mark
from ehrscale.store.records import Reading, Votes


def _unambiguous(decimal: str, thousands: str) -> str:
    """A pattern for the numbers that can only be read with this decimal mark."""
    shapes = [
        rf"\d*{decimal}(?:\d{{1,2}}|\d{{4,}}|\d+[eE][+-]?\d+)",  # 1.5, 1.2345 or 1.234e5
        rf"(?:0\d*|\d{{4,}})?{decimal}\d{{3}}",  # 0.234 or 1000.234
        rf"\d{{1,3}}(?:{thousands}\d{{3}})+{decimal}\d+",  # 1,234.5
        rf"[1-9]\d{{0,2}}(?:{thousands}\d{{3}}){{2,}}",  # 1,234,567
    ]
    return rf"^[+-]?(?:{'|'.join(shapes)})$"


_ONLY_WITH = {".": _unambiguous(r"\.", ","), ",": _unambiguous(",", r"\.")}
_EITHER_WAY = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_NUMBER = r"^[+-]?[\d.,]*\d(?:[eE][+-]?\d+)?$"
_SPACED = r"^[+-]?[1-9]\d{0,2}(?:[\s'\u2019]\d{3})+(?:[.,]\d+)?$"
_ACCOUNTING = r"^\((\d[\d.,]*)\)$|^(\d[\d.,]*)-$"
_CELLS_PER_REMARK = 1000
# These are the minus of typesetting, and the wide characters of East Asian keyboards.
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
    """Take apart texts that start with a bound, such as `>10` or `less than 0.5`.

    Args:
        texts: Any texts.

    Returns:
        The `operator`, which is <, <=, > or >=, and the `number` as it is written. Both are null
        for a text that is no bound, and the number is null for an operator alone.
    """
    written, number = texts.str.extract_groups(_BOUND).struct.unnest()
    operator = written.str.to_lowercase().replace(_OPERATORS)
    return pl.DataFrame({"operator": operator, "number": number})


def count_marks(cells: pl.Series) -> Votes:
    """Count what a column shows of its decimal mark.

    Args:
        cells: Cells of any type. Those that the file has typed as numbers have no vote.

    Returns:
        How many fit only a decimal point, only a decimal comma, or either.
    """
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
    return _in_plain_characters(_untyped(cells)).str.replace(_ACCOUNTING, "$1$2")


@dataclass(frozen=True, kw_only=True)
class Notation:
    """How a table writes numbers. It has one mark, so that no value depends on its file.

    Attributes:
        mark: The decimal mark. The other of `.` and `,` may group thousands.
        is_given: Whether the pipeline states the mark. If it is only inferred, the cells' votes
            are counted, and a cell that fits only the other mark stops the run.
        accounting: Whether `(2.25)` and `2.25-` are negative. With None, they stop the run.
    """

    mark: str = "."
    is_given: bool = False
    accounting: bool | None = None

    @classmethod
    def of(cls, spelling: Spelling, reading: Reading) -> Notation:
        """Settle a table's notation.

        Args:
            spelling: What the pipeline says, which comes first.
            reading: What was inferred from the table.

        Returns:
            The notation, with a decimal point if neither gives a mark.
        """
        return cls(
            mark=spelling.decimal or reading.decimal or ".",
            is_given=spelling.decimal is not None,
            accounting=spelling.accounting,
        )

    def votes(self, cells: pl.Series, locate: Locator) -> Votes | None:
        """Count what a column shows of an inferred mark.

        Args:
            cells: The column.
            locate: Names the file and line of one of its rows.

        Returns:
            The votes, or None if the mark is given or nothing puts it in question.
        """
        if self.is_given:
            return None
        if self.mark == "." and "," not in _untyped(cells).str.join("").item():
            return None
        return _cast_votes(cells, self.mark, locate)

    def read(
        self,
        cells: pl.Series,
        dtype: type[pl.DataType],
        locate: Locate,
        count_votes: Callable[[pl.Series], None] | None = None,
    ) -> pl.Series:
        """Read a column of numbers.

        Args:
            cells: Cells of any type. Typed numbers are taken as they are.
            dtype: The float type of the result.
            locate: Names the file and line of one of its rows.
            count_votes: Called with the column's texts, unless all of them are plain numbers.

        Returns:
            The numbers that are finite in float32, and null for every other cell.

        Raises:
            DataError: If a cell goes against an inferred mark, or needs `accounting` to be set.
        """
        if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
            return _finite(cells.cast(dtype))
        if cells.dtype == MIXED:
            typed = _finite(cells.struct["number"].cast(dtype))
            return typed.fill_null(self.read(_untyped(cells), dtype, locate, count_votes))
        texts = texts_of(cells)
        numbers = texts.cast(dtype, strict=False)
        if self.mark != "," and numbers.null_count() == texts.null_count():
            return _finite(numbers)

        # Only the cells that a plain cast cannot read go through the slower patterns.
        needs_parsing = texts.is_not_null() & (numbers.is_null() | (self.mark == ","))
        positions = needs_parsing.arg_true()
        if count_votes:
            count_votes(texts)

        def locate_in_rest(mask: pl.Series) -> str:
            return locate(needs_parsing.clone().scatter(positions, mask.fill_null(False)))

        rest = _in_plain_characters(texts.gather(positions))
        if self.accounting is None:
            self._refuse_accounting(rest, texts.count(), locate_in_rest)
        return _finite(numbers.scatter(positions, self._parse(rest, dtype, locate_in_rest)))

    def read_plain(self, cells: pl.Series, dtype: type[pl.DataType]) -> pl.Series:
        """Read the plain numbers in a column of free text. Nothing in it stops the run.

        Args:
            cells: The column.
            dtype: The float type of the result.

        Returns:
            The numbers, and null for other cells. With a decimal comma, those include a cell such
            as `1.234`, which may be over a thousand.
        """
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
        if not self.is_given:
            is_contrary = texts.str.contains(_ONLY_WITH[other])
            if is_contrary.any():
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


def read_by_either_decimal_mark(cells: pl.Series, spelling: Spelling, locate: Locate) -> pl.Series:
    """Read a column for which no mark was inferred, such as one that only `where` tests.

    Args:
        cells: The column.
        spelling: If it gives the mark, only that one is used. Otherwise each cell is read by
            the mark that it fits, and by a point if it fits both.
        locate: Names the file and line of one of its rows.

    Returns:
        The numbers as float64.
    """
    notation = Notation(
        mark=spelling.decimal or ".", is_given=True, accounting=bool(spelling.accounting)
    )
    numbers = notation.read(cells, pl.Float64, locate)
    if not spelling.decimal and numbers.null_count() > cells.null_count():
        numbers = numbers.fill_null(replace(notation, mark=",").read(cells, pl.Float64, locate))
    return numbers


def votes_by_either_decimal_mark(
    cells: pl.Series, spelling: Spelling, locate: Locator
) -> Votes | None:
    """Count the votes of a column that `read_by_either_decimal_mark` reads.

    Args:
        cells: The column.
        spelling: It may give the mark.
        locate: Names the file and line of one of its rows.

    Returns:
        The votes, or None if the mark is given.
    """
    return None if spelling.decimal else _cast_votes(cells, ".", locate)


def bound_as_text(remarks: pl.Series, values: pl.Series, mark: str) -> pl.Series:
    """Write the values that are only bounds as texts such as `<0.5`.

    Args:
        remarks: For each value, an operator such as `<`, a remark that may start with a bound,
            or null.
        values: The values, as float32.
        mark: The table's decimal mark.

    Returns:
        The texts. They are null where a remark is no bound, or names another number.
    """
    parts = split_bound(texts_of(remarks))
    written = parts["number"]
    by_point = Notation(mark=".", is_given=True).read(written, pl.Float32, lambda _: "")
    by_comma = Notation(mark=",", is_given=True).read(written, pl.Float32, lambda _: "")
    agrees = by_point.eq_missing(values) | by_comma.eq_missing(values)
    fits = agrees | values.is_null() | written.is_null()
    # With no value beside it, `1,000` stays as it is written, and cohorts allow for both readings.
    is_doubtful = written.str.contains(_EITHER_WAY) & (written.str.contains(",") | (mark == ","))
    stated = written.zip_with(is_doubtful.fill_null(False), texts_of(by_point.fill_null(by_comma)))
    return (parts["operator"] + texts_of(values).fill_null(stated)).set(~fits, None)


def _cast_votes(cells: pl.Series, mark: str, locate: Locator) -> Votes:
    """The cells' votes, with the mark by which they were read and the first ambiguous cell."""
    votes = count_marks(cells).model_copy(update={"way": mark})
    if not votes.cells:
        return votes
    files = locate.rows["file"]
    # The first and the last file may go on in other batches, where they have ambiguous cells.
    doubtful_files = {files[0], files[-1]}
    if votes.either:
        texts = _unsigned_texts(cells)
        is_ambiguous = texts.str.contains(_EITHER_WAY).fill_null(False)
        votes = votes.model_copy(update={"example": locate(is_ambiguous)})
        is_vote = texts.str.contains(_NUMBER) & texts.str.contains("|".join(_ONLY_WITH.values()))
        unsupported = files.filter(is_ambiguous & ~files.is_in(files.filter(is_vote).implode()))
        counts = unsupported.value_counts().filter(pl.col("count") >= MANY_AMBIGUOUS)
        doubtful_files.update(counts["file"])
    if files.n_unique() == 1:
        return votes.model_copy(update={"by_file": {files[0]: votes}})
    by_file: dict[str, Votes] = {}
    for file in doubtful_files:
        is_its = files == file
        its_rows = Locator(locate.rows.filter(is_its))
        by_file |= _cast_votes(cells.filter(is_its), mark, its_rows).by_file
    return votes.model_copy(update={"by_file": by_file})


def _in_plain_characters(texts: pl.Series) -> pl.Series:
    """Numbers in ASCII, and without the spaces or apostrophes that group their digits."""
    text = pl.lit(texts.str.replace_many(_PLAIN_CHARACTERS))
    is_spaced = text.str.contains(_SPACED)
    joined = pl.when(is_spaced).then(text.str.replace_all(r"[\s'\u2019]", "")).otherwise(text)
    return pl.select(joined).to_series()


def _finite(numbers: pl.Series) -> pl.Series:
    is_finite = numbers.cast(pl.Float32).is_finite()
    # Adding zero turns -0.0 into 0.0, so that equal numbers have equal bits.
    return pl.select(pl.when(is_finite).then(numbers + 0.0)).to_series()
