"""Numbers as files spell them: `1.5`, `1,5`, `1.234,5`."""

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
_WITH_COMMA = r"^[+-]?[\d.]*,[\d.,]*\d$"


class NumberColumn:
    """Reads one column of one file, batch by batch, with one decimal mark throughout."""

    def __init__(self, url: str, decimal: str | None, dtype: type[pl.DataType]) -> None:
        self._url, self._decimal, self._dtype = url, decimal, dtype
        self._took_points = False

    def read(self, cells: pl.Series) -> pl.Series:
        """Finite numbers, with null for all else."""
        if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
            numbers = cells.cast(self._dtype)
        else:
            numbers = self._parse(cells.cast(pl.String).str.replace("\u2212", "-", literal=True))
        # Adding zero turns -0.0 into 0.0, so that equal numbers have equal bits.
        return pl.select(pl.when(numbers.is_finite()).then(numbers + 0.0)).to_series()

    def _parse(self, cells: pl.Series) -> pl.Series:
        numbers = cells.cast(self._dtype, strict=False)
        rest = cells.filter(numbers.is_null())
        if self._decimal != "," and not rest.str.contains(r"\d[\s',]\d|^[+-]?,\d").any():
            self._took_points = self._took_points or cells.str.contains(r"^[+-]?\d*\.\d+$").any()
            return numbers
        if self._decimal is None and rest.str.contains(_WITH_COMMA).any():
            self._decimal = self._decide(cells)
        mark, other = (",", ".") if self._decimal == "," else (".", ",")
        groups = rf"^[+-]?[1-9]\d{{0,2}}(?:[{other}\s']\d{{3}})+(?:[{mark}]\d+)?$"
        cell = pl.lit(cells)
        digits = (
            pl.when(cell.str.contains(groups))
            .then(cell.str.replace_all(rf"[{other}\s']", ""))
            .when(~cell.str.contains(other, literal=True))
            .then(cell)
        )
        return pl.select(digits.str.replace(",", ".").cast(self._dtype, strict=False)).to_series()

    def _decide(self, cells: pl.Series) -> str:
        marks = [mark for mark, only in _ONLY_WITH.items() if cells.str.contains(only).any()]
        if self._took_points:
            marks.append(".")
        if len(set(marks)) != 1:
            raise DataError(
                f"{self._url} has numbers with commas, and it is not clear whether 1,234 is about "
                """one or over a thousand. Set `decimal: ","` or `decimal: "."`."""
            )
        return marks[0]
