"""Choosing a block's columns from what its training rows see."""

import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.features.base import Family, State
from ehrscale.features.selection import common_codes, known_codes
from ehrscale.features.usage import Usage

MAX_COLUMNS = 20_000_000
_MOST_LEVELS = 100
_FEWEST_ROWS_OF_A_COMMON_LEVEL = 10
_CELL = ["code", "window", "aggregation"]


def choose_columns(
    block: str, family: Family, usage: Usage, training_rows: int, stored: pl.DataFrame, state: State
) -> pl.DataFrame:
    """Make a block's table of columns.

    A code that the block keeps gets every window, for each group of measures that it fills.

    Args:
        block: The block's name, which starts the names of its columns.
        family: Its family.
        usage: What the training rows fill.
        training_rows: How many of those there are.
        stored: The `code` and `description` of the events' codes.
        state: The tables that the block has learned or looked up.

    Returns:
        A row for each column, ordered by code, window and aggregation.
    """
    known = family.column_codes(known_codes(family, stored, state), state)
    codes = _described(usage.codes, known)
    if family.columns_are_codes:
        codes = common_codes(family, codes, training_rows)
    measures = pl.DataFrame(
        [(measure.name, measure.empty, measure.group) for measure in family.measures],
        {"aggregation": pl.String, "empty": pl.Float32, "group": pl.String},
        orient="row",
    ).with_row_index("measure")
    filled = _filled(usage)
    filled_measures = filled.select("code", "aggregation").unique().join(measures, on="aggregation")
    filled_groups = filled_measures.select("code", "group").unique()
    codes_by_measures = filled_groups.join(codes, on="code", how="semi").join(measures, on="group")
    windows = pl.DataFrame({"window": family.window_names}).with_row_index("position")
    if (count := len(codes_by_measures) * len(windows)) > MAX_COLUMNS:
        raise SpecError(
            f"features.{block} would have {count:,} columns, and the limit "
            f"is {MAX_COLUMNS:,}. Set `min_prevalence` or `max_codes`, or use fewer windows."
        )
    columns = (
        codes_by_measures.join(windows, how="cross")
        .join(filled, on=_CELL, how="left")
        .join(codes.select("code", "description"), on="code")
        .sort("code", "position", "measure")
        .select(
            pl.concat_str(pl.lit(f"{block}/"), family.feature_name()).alias("name"),
            pl.lit(block).alias("block"),
            "code",
            "description",
            "window",
            "aggregation",
            "empty",
            (pl.col("rows").fill_null(0) / training_rows).alias("prevalence"),
        )
    )
    return family.finished(columns, state)


def count_unfilled(columns: pl.DataFrame, usage: Usage) -> int:
    """Count the columns that training rows filled, and that other rows leave empty.

    Args:
        columns: The table of columns of a fit.
        usage: What the other rows fill.

    Returns:
        The number of such columns.
    """
    filled_in_training = columns.filter(pl.col("prevalence") > 0)
    return len(filled_in_training.join(_filled(usage), on=_CELL, how="anti"))


def _described(codes: pl.DataFrame, known: pl.DataFrame) -> pl.DataFrame:
    """The codes with their descriptions. Those that are not `known` are levels of a text.

    A text with very many levels is a name or a note, and keeps only those that are common.
    """
    is_known = pl.col("code").is_in(known["code"].implode())
    split = pl.col("code").str.extract_groups(r"(?s)^(?<stem>.*)//(?<level>.*)$").struct.unnest()
    levels = codes.filter(~is_known).with_columns(split).sort("code")
    has_few_levels = pl.col("stem").is_null() | (pl.len().over("stem") <= _MOST_LEVELS)
    is_common = pl.col("rows").rank("ordinal", descending=True).over("stem") <= _MOST_LEVELS
    is_common &= pl.col("rows") >= _FEWEST_ROWS_OF_A_COMMON_LEVEL
    levels = levels.filter(has_few_levels | is_common)
    levels = levels.join(known, left_on="stem", right_on="code", how="left")
    description = pl.col("description") + ": " + pl.col("level")
    return pl.concat([codes.join(known, on="code"), levels.select("code", "rows", description)])


def _filled(usage: Usage) -> pl.DataFrame:
    """Each code, window and aggregation that some `rows` fill."""
    cells = usage.cells.unpivot(
        index=["code", "window"], variable_name="aggregation", value_name="rows"
    )
    return cells.filter(pl.col("rows") > 0)
