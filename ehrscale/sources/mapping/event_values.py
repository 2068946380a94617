"""Each event's number and text, from the roles `value`, `value_otherwise`, `text` and `bound`."""

from collections.abc import Callable

import polars as pl

from ehrscale.sources.parsing.numbers import Notation, bound_as_text, split_bound
from ehrscale.sources.parsing.values import Locator, as_text, texts_of
from ehrscale.store.records import Votes


def event_values(
    rows: pl.DataFrame,
    notation: Notation,
    add_votes: Callable[[Votes | None], None],
    *,
    is_counted: bool,
    bounded: bool,
) -> tuple[pl.Series, pl.Expr]:
    """Read the values of some events.

    Args:
        rows: One row for each event, with whichever of the roles its table fills.
        notation: How the table writes numbers.
        add_votes: Called with what the cells show of the decimal mark.
        is_counted: Whether the cells of `value` have already cast their votes.
        bounded: Whether a text such as `> 89` also gives its number.

    Returns:
        The numbers as float32, and an expression over the rows for the texts. The role `text`
        comes first. Where that is empty, a value that is no number is the text.
    """
    locate = Locator(rows)

    def count_votes(texts: pl.Series) -> None:
        add_votes(notation.votes(texts, locate))

    value = rows.get_column("value", default=pl.Series(dtype=pl.Float32).clear(len(rows)))
    if value.dtype == pl.Boolean or value.dtype.is_temporal():
        value = texts_of(value)
    number = notation.read(value, pl.Float32, locate, None if is_counted else count_votes)
    text = as_text("text", rows["text"].dtype) if "text" in rows else pl.lit(None, pl.String)
    if number.null_count() > value.null_count():
        text = pl.coalesce(text, _text_unless_number(value, number))
    if "value_otherwise" in rows and value.has_nulls():
        free_text = pl.select(pl.when(value.is_null()).then(rows["value_otherwise"])).to_series()
        number = number.fill_null(notation.read_plain(free_text, pl.Float32))
        text = pl.coalesce(text, _text_unless_number(free_text, number))
    if "bound" in rows and rows["bound"].count():
        text = pl.coalesce(text, bound_as_text(rows["bound"], number, notation.mark))
    if bounded:
        bounds = split_bound(rows.with_columns(text=text)["text"])["number"]
        if bounds.count():
            number = number.fill_null(notation.read(bounds, pl.Float32, locate, count_votes))
    return number, text


def _text_unless_number(cells: pl.Series, number: pl.Series) -> pl.Expr:
    """The text of each cell that gave no number. TRUE and FALSE are put in lower case."""
    written = pl.lit(texts_of(cells))
    lower = written.str.to_lowercase()
    word = pl.when(lower.is_in(["true", "false"])).then(lower).otherwise(written)
    return pl.when(number.is_null()).then(word)
