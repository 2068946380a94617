"""Numbers as files spell them: `1.5`, `1,5`, `1.234,5`."""

from dataclasses import dataclass

import polars as pl

from ehrscale.errors import DataError

# Each can only be a number whose decimal mark is the key. `1,234` fits neither.
_ONLY_WITH = {
    mark: (
        rf"^[+-]?(?:\d*{own}(?:\d{{1,2}}|\d{{4,}})|(?:0|\d{{4,}})?{own}\d{{3}}"
        rf"|\d{{1,3}}(?:{other}\d{{3}})+{own}\d+|\d{{1,3}}(?:{other}\d{{3}}){{2,}})$"
    )
    for mark, own, other in ((".", r"\.", ","), (",", ",", r"\."))
}
_WITH_COMMA = r"^[+-]?(?:\d*|\d{1,3}(?:[.,]\d{3})+),\d+(?:\.\d+)?$"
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


def decimal_marks(cells: pl.Series) -> list[str]:
    """The marks that some cell proves."""
    if cells.dtype != pl.String:
        return []
    return [mark for mark, only in _ONLY_WITH.items() if cells.str.contains(only).any()]


@dataclass(frozen=True)
class Notation:
    """A table has one decimal mark, so that no value depends on which file it is in."""

    declared: str | None = None
    found: str | None = None

    def read(self, cells: pl.Series, dtype: type[pl.DataType], url: str) -> pl.Series:
        """Numbers that are finite in float32, with null for all else."""
        if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
            numbers = cells.cast(dtype)
        else:
            text = cells.cast(pl.String)
            numbers = text.cast(dtype, strict=False)
            if numbers.null_count() > text.null_count() or "," in (self.declared, self.found):
                numbers = self._parse(text.str.replace("\u2212", "-", literal=True), dtype, url)
        is_finite = numbers.cast(pl.Float32).is_finite()
        # Adding zero turns -0.0 into 0.0, so that equal numbers have equal bits.
        return pl.select(pl.when(is_finite).then(numbers + 0.0)).to_series()

    def _parse(self, cells: pl.Series, dtype: type[pl.DataType], url: str) -> pl.Series:
        mark, other = (",", ".") if (self.declared or self.found) == "," else (".", ",")
        numbers = cells.cast(dtype, strict=False)
        doubtful = cells if mark == "," else cells.filter(numbers.is_null())
        if mark == "." and not doubtful.str.contains(r"\d[\s',]\d|^[+-]?,\d").any():
            return numbers
        contrary = _ONLY_WITH[other] if self.found else _WITH_COMMA
        if not self.declared and doubtful.str.contains(contrary).any():
            raise DataError(
                f"{url}: the table's numbers do not show one decimal mark, so 1,234 could be about "
                """one or over a thousand. Set `decimal: ","` or `decimal: "."`."""
            )
        groups = rf"^[+-]?[1-9]\d{{0,2}}(?:[{other}\s']\d{{3}})+(?:[{mark}]\d+)?$"
        cell = pl.lit(cells)
        digits = (
            pl.when(cell.str.contains(groups))
            .then(cell.str.replace_all(rf"[{other}\s']", ""))
            .when(~cell.str.contains(other, literal=True))
            .then(cell)
        )
        return pl.select(digits.str.replace(",", ".").cast(dtype, strict=False)).to_series()
