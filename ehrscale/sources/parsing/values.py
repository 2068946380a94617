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

# This is how R, pandas, SAS, SQL and spreadsheets write a missing value.
USUAL_MARKERS = (
    "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NaT", "NULL", "Null", "null", "(null)", "\\N", ".",
    "#N/A", "#NULL!", "#VALUE!", "#DIV/0!",
)  # fmt: skip
SODIUM = "NA"  # This one marker is also the name of a laboratory test.
# This is the type of a column in which typed cells stand among texts. A `number` is never parsed
# again, and the text of a cell that `is_time` is ISO 8601, whatever format the other cells have.
MIXED = pl.Struct({"text": pl.String, "number": pl.Float64, "is_time": pl.Boolean})

# Given a mask, this names the file and the line of the first row for which it is true.
Locate = Callable[[pl.Series], str]

MIDNIGHT = r"[ T]00:00(:00(\.0+)?)?$"
_TIME_TYPES = (pl.Date, pl.Datetime)
_ZERO_DECIMALS = r"^(-?\d+)\.0+$"
# R writes 100000 as 1e+05, which is exact. Excel writes 1.23457E+11, which is not.
_EXACT_WITH_EXPONENT = r"^\d(\.\d\d?)?e\+(0\d|1[0-4])$"
_ROUNDED_WITH_EXPONENT = r"(^|/)\d([.,]\d+[eE]\+?|E\+)\d\d?($|/)"
BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "1.0", "1,0", "1.00", "1,00"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "0.0", "0,0", "0.00", "0,00"], False),
}
# This finds padding, empty text, and the characters that NFC would compose or replace.
_UNTIDY = r"^\s|\s$|^$|[\u0300-\u036f\u1100-\u11ff\u212b\u2126\u3099\u309a]"


@dataclass(frozen=True)
class Locator:
    """Names the first row that a mask marks, as in `labs.csv, line 7`.

    Attributes:
        rows: Rows with `file` and `line`.
    """

    rows: pl.DataFrame

    def __call__(self, mask: pl.Series) -> str:
        first = mask.arg_true()[0]
        return f"{self.rows['file'][first]}, line {self.rows['line'][first]}"


def as_text(cell: str | pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Write cells as a text file would have them.

    Args:
        cell: A column's name, or an expression.
        dtype: Its type.

    Returns:
        The texts. The float 17.0 gives `17`, and NaN gives null.
    """
    cell = pl.col(cell) if isinstance(cell, str) else cell
    if dtype == MIXED:
        return cell.struct.field("text")
    if has_fractions(dtype):
        return cell.cast(pl.String).replace("NaN", None).str.replace(r"\.0+$", "")
    return cell.dt.to_string() if dtype == pl.Duration else cell.cast(pl.String)


def texts_of(cells: pl.Series) -> pl.Series:
    """Apply `as_text` to a series.

    Args:
        cells: Cells of any type.

    Returns:
        The texts, under the same name.
    """
    if cells.dtype == pl.String:
        return cells
    return cells.to_frame("cell").select(as_text("cell", cells.dtype)).to_series().alias(cells.name)


def has_fractions(dtype: pl.DataType) -> bool:
    """Tell whether a type holds numbers whose text another decimal mark would misread.

    Args:
        dtype: A column's type.

    Returns:
        True for floats, decimals and `MIXED`.
    """
    return dtype.is_float() or dtype.is_decimal() or dtype == MIXED


def typed_number(cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Take the numbers that the file itself has typed as such.

    Args:
        cell: The cells.
        dtype: Their type.

    Returns:
        Float64, with null for a cell of text, even if it looks like a number.
    """
    if dtype == MIXED:
        return cell.struct.field("number")
    return cell.cast(pl.Float64) if dtype.is_numeric() else pl.lit(None, pl.Float64)


def mixed(text: pl.Expr, number: pl.Expr, is_time: pl.Expr | bool = False) -> pl.Expr:
    """Build cells of the type `MIXED`.

    Args:
        text: Each cell's text, or null for an empty cell.
        number: Its value if it is a typed number, and otherwise null.
        is_time: Whether it is a typed date or time.

    Returns:
        The cells, which are null where the text is.
    """
    cell = pl.struct(text=text, number=number, is_time=text.is_not_null() & is_time)
    return pl.when(text.is_not_null()).then(cell)


def in_common_type(cell: pl.Expr, dtype: pl.DataType, types: Iterable[pl.DataType]) -> pl.Expr:
    """Convert cells so that they can share a column with cells of other types.

    Args:
        cell: The cells.
        dtype: Their type.
        types: All the types that are to share the column.

    Returns:
        `MIXED` cells if any of the types holds fractions or times, and otherwise text.
    """
    if not any(has_fractions(other) or other in _TIME_TYPES for other in types):
        return as_text(cell, dtype)
    if dtype == MIXED:
        return cell
    return mixed(as_text(cell, dtype), typed_number(cell, dtype), is_time=dtype in _TIME_TYPES)


def concat_cells(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Stack frames from several files, which may give one column different types.

    Args:
        frames: A column that one of them lacks is null in its rows.

    Returns:
        One frame, with `in_common_type` applied to each column whose types differ.
    """
    types: dict[str, set[pl.DataType]] = {}
    for frame in frames:
        for name, dtype in frame.schema.items():
            types.setdefault(name, set()).update({dtype} - {pl.Null()})
    varied = [name for name, dtypes in types.items() if len(dtypes) > 1]

    def unified(name: str, dtype: pl.DataType) -> pl.Expr:
        return in_common_type(pl.col(name), dtype, types[name]).alias(name)

    if varied:
        frames = [
            frame.with_columns(
                unified(name, frame.schema[name]) for name in varied if name in frame
            )
            for frame in frames
        ]
    return pl.concat(frames, how="diagonal_relaxed", rechunk=True)


def recoded(cells: pl.Series, replacements: Mapping[str, str | None]) -> pl.Series:
    """Replace some cells, as the option `recode` asks.

    Args:
        cells: Cells of any type, which are matched by their text.
        replacements: The new text for each old one. None or "" empties the cell.

    Returns:
        Text, or `MIXED` cells if there are fractions among the old cells or the new, so that
        the table's decimal mark does not apply to those.
    """
    before = pl.lit(texts_of(cells))
    text = before.replace({old: new or None for old, new in replacements.items()})
    has_points = any(re.fullmatch(r"-?\d*\.\d+", new or "") for new in replacements.values())
    if has_points or has_fractions(cells.dtype):
        typed = typed_number(pl.lit(cells), cells.dtype)
        is_replaced = before.is_in(list(replacements))
        number = pl.when(is_replaced).then(text.cast(pl.Float64, strict=False)).otherwise(typed)
        text = mixed(text, number)
    return pl.select(text).to_series().alias(cells.name)


def tidy_text(text: pl.Expr, *, is_ascii: bool = False) -> pl.Expr:
    """Strip padding, and give accented letters one form, since macOS writes é in another.

    Args:
        text: The cells.
        is_ascii: Whether they are known to be ASCII, which saves the slower step.

    Returns:
        The texts, in Unicode's form NFC.
    """
    return text.str.strip_chars() if is_ascii else text.str.strip_chars().str.normalize("NFC")


def trimmed(rows: pl.DataFrame) -> pl.DataFrame:
    """Tidy typed text as the CSV reader does, since databases pad theirs.

    Args:
        rows: Rows from Parquet or from memory.

    Returns:
        The rows, with `tidy_text` applied to the columns that need it, and empty text as null.
    """
    tidied = []
    for column in rows:
        if column.dtype in (pl.String, pl.Categorical) and column.name != "file":
            cells = column if column.dtype == pl.String else column.unique().cast(pl.String)
            if cells.str.contains(_UNTIDY).any():
                tidied.append(tidy_text(pl.col(column.name).cast(pl.String)).replace("", None))
    return rows.with_columns(tidied)


@dataclass(frozen=True)
class Markers:
    """The texts that stand for an empty cell.

    Attributes:
        usual: Those that common tools write, less any that the option `not_missing` names.
        declared: Those of the option `missing`. A number or a date matches in any spelling.
        added: Those of the option `also_empty`. They act as the usual ones do, and in codes too.
    """

    usual: tuple[str, ...] = USUAL_MARKERS
    declared: tuple[str, ...] = ()
    added: tuple[str, ...] = ()

    def sparing(self, *texts: str) -> Markers:
        """Exempt some texts from counting as empty.

        Args:
            texts: They are compared without regard to letter case.

        Returns:
            A copy without them.
        """
        spared = {text.lower() for text in texts}
        return Markers(
            usual=tuple(marker for marker in self.usual if marker.lower() not in spared),
            declared=tuple(marker for marker in self.declared if marker.lower() not in spared),
            added=tuple(marker for marker in self.added if marker.lower() not in spared),
        )

    @property
    def for_ids(self) -> Markers:
        """The markers for ids. With `missing: 999`, the subject 999 is still a subject."""
        return replace(self, declared=())

    def for_codes(self, *, may_be_empty: bool) -> Markers:
        """Narrow the markers for a column of codes, where NULL may be a code and NA is sodium.

        Args:
            may_be_empty: Whether the table's options provide for empty codes.

        Returns:
            A copy that keeps the usual markers only if so, and never NA.
        """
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
        """Find the cells that hold a declared marker.

        Args:
            cell: The cells. The marker `-1` matches -1.0 and -1E+00, and a date matches its
                midnight.
            dtype: Their type.

        Returns:
            A mask with no nulls.
        """
        if not self.declared:
            return pl.lit(False)
        text = as_text(cell, dtype)
        is_marker = text.is_in(self.declared)
        if numbers := self.numbers:
            is_marker |= _plain_number(text).is_in(numbers)
        dates = [marker for marker in self.declared if re.match(r"\d{4}-\d\d-", marker)]
        if dates:
            days = [re.sub(MIDNIGHT, "", date) for date in dates]
            is_marker |= text.str.replace(MIDNIGHT, "").is_in(days)
        return is_marker.fill_null(False)

    def emptied(self, cell: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        """Turn markers, empty text and NaN into null.

        Args:
            cell: The cells.
            dtype: Their type.

        Returns:
            The cells, in the same type.
        """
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
        """Apply `emptied` to a series.

        Args:
            cells: Cells of any type.

        Returns:
            The cells, under the same name.
        """
        emptied = self.emptied(pl.col("cell"), cells.dtype)
        return cells.to_frame("cell").select(emptied).to_series().alias(cells.name)


NO_MARKERS = Markers(usual=())


def _plain_number(text: pl.Expr) -> pl.Expr:
    """A text's number. It is null for the code `099`, and for `9,000`, which may be thousands."""
    number = text.str.replace_many(["\u2212", ","], ["-", "."]).cast(pl.Float64, strict=False)
    is_doubtful = text.str.contains(r"^0\d|^[1-9]\d*[.,]\d{3}$")
    return pl.when(~is_doubtful & number.is_finite()).then(number)


def whole_numbers(texts: pl.Series) -> pl.Series:
    """Restore the integers that pandas writes as `17.0`, and that R writes as `1e+05`.

    Args:
        texts: Any texts.

    Returns:
        The texts, with those written as `17` and `100000`.
    """
    if not texts.str.contains_any([".", "e+"]).any():
        return texts
    text = pl.lit(texts)
    spelt_out = text.cast(pl.Float64, strict=False).cast(pl.Int64, strict=False).cast(pl.String)
    without_zeros = text.str.replace(_ZERO_DECIMALS, "$1")
    whole = (
        pl.when(text.str.contains(_EXACT_WITH_EXPONENT)).then(spelt_out).otherwise(without_zeros)
    )
    return pl.select(whole).to_series().alias(texts.name)


def exact_ids(cells: pl.Series, what: str, locate: Locate) -> pl.Series:
    """Check that ids or codes have lost no digits, since different ones would then merge.

    Args:
        cells: Cells of any type.
        what: What the message calls one, such as `subject`.
        locate: Names the file and line of one of their rows.

    Returns:
        Integers and most categoricals as they are, and anything else as text.

    Raises:
        DataError: If a spreadsheet has rounded one, or a float is too large to be exact.
    """
    if cells.dtype.is_integer():
        return cells
    if cells.dtype == pl.Categorical and not _have_exponents(texts_of(cells.unique())).any():
        return cells
    texts = texts_of(cells)
    is_rounded = pl.Series([False])
    if cells.dtype.is_float():
        is_rounded = cells.abs() >= (2**24 if cells.dtype == pl.Float32 else 2**53)
    else:
        has_exponent = _have_exponents(texts)
        if has_exponent.any():
            texts = texts.zip_with(~has_exponent, whole_numbers(texts))
            is_rounded = texts.str.contains(_ROUNDED_WITH_EXPONENT)
    if is_rounded.any():
        raise DataError(
            f"{locate(is_rounded)}: its {what} is a long number that was rounded, as when Excel "
            "writes 1.23457E+11, so different ones would merge. Export the file again, with that "
            "column as text."
        )
    return texts


def id_texts(cells: pl.Series, what: str, locate: Locate) -> pl.Series:
    """Give ids one spelling, so that they can be compared across files.

    Args:
        cells: As for `exact_ids`.
        what: As for `exact_ids`.
        locate: As for `exact_ids`.

    Returns:
        The ids as text, in which 17.0 is `17`.
    """
    return whole_numbers(texts_of(exact_ids(cells, what, locate)))


def _have_exponents(texts: pl.Series) -> pl.Series:
    return texts.str.contains(r"\d[eE]\+?\d")


def subject_ids(rows: pl.DataFrame) -> pl.Series:
    """Read the subjects' ids.

    Args:
        rows: Rows with `subject`, `file` and `line`.

    Returns:
        Int64 if every id is a plain integer, and otherwise text.
    """
    cells = rows["subject"]
    if cells.dtype.is_integer() or cells.dtype == pl.String:
        ids = typed_ids(cells)
        if ids.dtype == pl.Int64:
            return ids
    cells = cells.cast(pl.String) if cells.dtype == pl.Categorical else cells
    # A subject's rows mostly stand together, so only the first of each run is looked at.
    run = cells.rle_id()
    is_first = run.diff().fill_null(1) > 0
    firsts = rows.select("file", "line").filter(is_first)
    return typed_ids(id_texts(cells.filter(is_first), "subject", Locator(firsts))).gather(run)
