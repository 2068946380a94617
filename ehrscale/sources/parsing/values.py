"""Where cells become values: what is empty, what a typed cell says as text, and what is an id.

Events, labels, attributes, joins, rules and dictionaries all read their cells through here.
Numbers and times go on to `numbers.py` and `dates.py`.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.subjects import typed_ids

# As R, pandas, SAS, SQL and spreadsheets write a missing value.
USUAL_MARKERS = (
    "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NaT", "NULL", "Null", "null", "(null)", "\\N", ".",
    "#N/A", "#NULL!", "#VALUE!", "#DIV/0!",
)  # fmt: skip
SODIUM = "NA"
# A column in which typed cells stand among texts. A `number` is never parsed again, and the text
# of a cell that `is_time` is ISO 8601, whatever format the other cells have.
MIXED = pl.Struct({"text": pl.String, "number": pl.Float64, "is_time": pl.Boolean})

# Gives the file and the line of the first row for which a mask is true.
Locate = Callable[[pl.Series], str]

MIDNIGHT = r"[ T]00:00(:00(\.0+)?)?$"
_TIMES = (pl.Date, pl.Datetime)
_ZERO_DECIMALS = r"^(-?\d+)\.0+$"
# R writes 100000 as 1e+05, which is exact. Excel writes 1.23457E+11, which is not.
_ROUND_NUMBER = r"^\d(\.\d\d?)?e\+(0\d|1[0-4])$"
_ROUNDED = r"(^|/)\d([.,]\d+[eE]\+?|E\+)\d\d?($|/)"


def locator(rows: pl.DataFrame) -> Locate:
    """For rows with `file` and `line`."""

    def locate(mask: pl.Series) -> str:
        first = mask.arg_true()[0]
        return f"{rows['file'][first]}, line {rows['line'][first]}"

    return locate


def as_text(cell: str | pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """A cell as a text file would have it."""
    cell = pl.col(cell) if isinstance(cell, str) else cell
    if dtype == MIXED:
        return cell.struct.field("text")
    if has_fractions(dtype):
        return cell.cast(pl.String).replace("NaN", None).str.replace(r"\.0+$", "")
    return cell.dt.to_string() if dtype == pl.Duration else cell.cast(pl.String)


def texts_of(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:
        return cells
    return cells.to_frame("cell").select(as_text("cell", cells.dtype)).to_series().alias(cells.name)


def has_fractions(dtype: pl.DataType) -> bool:
    """Whether its cells may be true numbers whose text another decimal mark would misread."""
    return dtype.is_float() or dtype.is_decimal() or dtype == MIXED


def true_number(cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """The cell's number if the file itself typed it as one, and otherwise null."""
    if dtype == MIXED:
        return cell.struct.field("number")
    return cell.cast(pl.Float64) if dtype.is_numeric() else pl.lit(None, pl.Float64)


def mixed(text: pl.Expr, number: pl.Expr, is_time: pl.Expr | bool = False) -> pl.Expr:
    cell = pl.struct(text=text, number=number, is_time=text.is_not_null() & is_time)
    return pl.when(text.is_not_null()).then(cell)


def in_common_type(cell: pl.Expr, dtype: pl.DataType, types: Iterable[pl.DataType]) -> pl.Expr:
    """The cell as text, or as mixed if one of the `types` that it is to stand among needs that."""
    if not any(has_fractions(other) or other in _TIMES for other in types):
        return as_text(cell, dtype)
    if dtype == MIXED:
        return cell
    return mixed(as_text(cell, dtype), true_number(cell, dtype), is_time=dtype in _TIMES)


def concat_cells(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Frames from several files, in which one column may have several types."""
    types: dict[str, set[pl.DataType]] = {}
    for frame in frames:
        for name, dtype in frame.schema.items():
            types.setdefault(name, set()).update({dtype} - {pl.Null()})
    varied = [name for name, found in types.items() if len(found) > 1]

    def alike(name: str, dtype: pl.DataType) -> pl.Expr:
        return in_common_type(pl.col(name), dtype, types[name]).alias(name)

    if varied:
        frames = [
            frame.with_columns(alike(name, frame.schema[name]) for name in varied if name in frame)
            for frame in frames
        ]
    return pl.concat(frames, how="diagonal_relaxed", rechunk=True)


def recoded(cells: pl.Series, replacements: Mapping[str, str | None]) -> pl.Series:
    """The cells as text, with some replaced. True numbers stay numbers, as do new ones."""
    before = pl.lit(texts_of(cells))
    text = before.replace({old: new or None for old, new in replacements.items()})
    has_points = any(re.fullmatch(r"-?\d*\.\d+", new or "") for new in replacements.values())
    if has_points or has_fractions(cells.dtype):
        typed = true_number(pl.lit(cells), cells.dtype)
        is_replaced = before.is_in(list(replacements))
        number = pl.when(is_replaced).then(text.cast(pl.Float64, strict=False)).otherwise(typed)
        text = mixed(text, number)
    return pl.select(text).to_series().alias(cells.name)


def tidy_text(text: pl.Expr, *, is_ascii: bool = False) -> pl.Expr:
    """Without padding, and with one way to write é, of which macOS has another."""
    return text.str.strip_chars() if is_ascii else text.str.strip_chars().str.normalize("NFC")


def trimmed(rows: pl.DataFrame) -> pl.DataFrame:
    """Databases pad their text, and the same table as CSV would lose that."""
    padded = []
    for column in rows:
        if column.dtype in (pl.String, pl.Categorical) and column.name != "file":
            cells = column if column.dtype == pl.String else column.unique().cast(pl.String)
            if cells.str.contains(
                r"^\s|\s$|^$|[\u0300-\u036f\u1100-\u11ff\u212b\u2126\u3099\u309a]"
            ).any():
                padded.append(tidy_text(pl.col(column.name).cast(pl.String)).replace("", None))
    return rows.with_columns(padded)


@dataclass(frozen=True)
class Markers:
    """The texts that stand for an empty cell: the `usual` ones, and those `declared` by a user."""

    usual: tuple[str, ...] = USUAL_MARKERS
    declared: tuple[str, ...] = ()
    added: tuple[str, ...] = ()  # As the usual ones, and in codes too.

    def sparing(self, *texts: str) -> "Markers":
        """Without these, in any letter case."""
        spared = {text.lower() for text in texts}
        return Markers(
            usual=tuple(marker for marker in self.usual if marker.lower() not in spared),
            declared=tuple(marker for marker in self.declared if marker.lower() not in spared),
            added=tuple(marker for marker in self.added if marker.lower() not in spared),
        )

    @property
    def for_ids(self) -> "Markers":
        """With `missing: 999`, the subject 999 is still a subject."""
        return replace(self, declared=())

    def for_codes(self, *, may_be_empty: bool) -> "Markers":
        """A usual marker is a code, unless the table provides for empty ones. NA is sodium."""
        usual = tuple(marker for marker in self.usual if may_be_empty and marker != SODIUM)
        return replace(self, usual=usual)

    @property
    def numbers(self) -> list[float]:
        """The declared markers that are numbers."""
        if not self.declared:
            return []
        texts = pl.Series(self.declared)
        return pl.select(_plain_number(pl.lit(texts))).to_series().drop_nulls().to_list()

    def is_declared(self, cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        """`-1` stands for -1.0 and -1E+00, and a date for its midnight."""
        if not self.declared:
            return pl.lit(False)
        text = as_text(cell, dtype)
        is_marker = text.is_in(self.declared)
        if numbers := self.numbers:
            is_marker |= _plain_number(text).is_in(numbers)
        if days := [re.sub(MIDNIGHT, "", m) for m in self.declared if re.match(r"\d{4}-\d\d-", m)]:
            is_marker |= text.str.replace(MIDNIGHT, "").is_in(days)
        return is_marker.fill_null(False)

    def emptied(self, cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        """The cell, or null if it is a marker."""
        is_empty = []
        if dtype.is_float():
            is_empty.append(cell.is_nan())
        elif dtype in (pl.String, pl.Categorical, MIXED):
            text = as_text(cell, dtype) if dtype == MIXED else cell
            words = self.usual + self.added
            is_empty.append(text.is_in(["", *words]) if words else text == "")
        if self.declared:
            is_empty.append(self.is_declared(cell, dtype))
        return pl.when(~pl.any_horizontal(is_empty)).then(cell) if is_empty else cell

    def without_markers(self, cells: pl.Series) -> pl.Series:
        emptied = self.emptied(pl.col("cell"), cells.dtype)
        return cells.to_frame("cell").select(emptied).to_series().alias(cells.name)


NO_MARKERS = Markers(usual=())


def _plain_number(text: pl.Expr) -> pl.Expr:
    """Null for the code `099`, and for `9,000` and `9.000`, which may be thousands."""
    number = text.str.replace_many(["\u2212", ","], ["-", "."]).cast(pl.Float64, strict=False)
    return pl.when(~text.str.contains(r"^0\d|^[1-9]\d*[.,]\d{3}$") & number.is_finite()).then(
        number
    )


def whole_numbers(texts: pl.Series) -> pl.Series:
    """pandas writes the ids of a column with gaps as 17.0, and R writes 100000 as 1e+05."""
    if not texts.str.contains_any([".", "e+"]).any():
        return texts
    text = pl.lit(texts)
    spelt_out = text.cast(pl.Float64, strict=False).cast(pl.Int64, strict=False).cast(pl.String)
    without_zeros = text.str.replace(_ZERO_DECIMALS, "$1")
    whole = pl.when(text.str.contains(_ROUND_NUMBER)).then(spelt_out).otherwise(without_zeros)
    return pl.select(whole).to_series().alias(texts.name)


def exact_ids(cells: pl.Series, what: str, locate: Locate) -> pl.Series:
    """Ids or codes as integers or text. Any that have lost digits, and would merge, are refused."""
    if cells.dtype.is_integer():
        return cells
    if cells.dtype == pl.Categorical and not _have_exponents(texts_of(cells.unique())).any():
        return cells
    texts = texts_of(cells)
    is_rounded = pl.Series([False])
    if cells.dtype.is_float():
        is_rounded = cells.abs() >= (2**24 if cells.dtype == pl.Float32 else 2**53)
    elif (has_exponent := _have_exponents(texts)).any():
        texts = texts.zip_with(~has_exponent, whole_numbers(texts))
        is_rounded = texts.str.contains(_ROUNDED)
    if is_rounded.any():
        raise DataError(
            f"{locate(is_rounded)}: its {what} is a long number that was rounded, as when Excel "
            "writes 1.23457E+11, so different ones would merge. Export the file again, with that "
            "column as text."
        )
    return texts


def id_texts(cells: pl.Series, what: str, locate: Locate) -> pl.Series:
    """Exact ids as text, in which 17.0 is 17."""
    return whole_numbers(texts_of(exact_ids(cells, what, locate)))


def _have_exponents(texts: pl.Series) -> pl.Series:
    return texts.str.contains(r"\d[eE]\+?\d")


def subject_ids(rows: pl.DataFrame) -> pl.Series:
    """The ids in the column `subject`: integers if each is a plain one, and otherwise text."""
    cells = rows["subject"]
    if cells.dtype.is_integer() or cells.dtype == pl.String:
        ids = typed_ids(cells)
        if ids.dtype == pl.Int64:
            return ids
    cells = cells.cast(pl.String) if cells.dtype == pl.Categorical else cells
    return typed_ids(id_texts(cells, "subject", locator(rows)))
