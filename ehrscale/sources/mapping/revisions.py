"""Reading a table whose rows have a `key`. `core/revisions.py` says what is done with it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
import xxhash

from ehrscale.core.arrays import to_numpy_filled
from ehrscale.core.revisions import IMPLIED_DELETION, NEVER_RECORDED, STATED_DELETION
from ehrscale.core.schema import EVENT_COLUMNS, REVISION_COLUMNS, TIME, conform
from ehrscale.core.subjects import exact_hashes, loose_ids
from ehrscale.core.times import earliest
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.row_rules import meets_all
from ehrscale.sources.mapping.rules import Where
from ehrscale.sources.parsing.values import BOOLEANS, Locator, id_texts, subject_ids

# These start the roles of the columns that the options `key` and `deleted` name.
KEY = "key "
DELETED = "deleted "
IS_DELETED = "is_deleted"
A_DELETION = "a deletion"  # The rule under which such rows count as left out.
_ISO_TIME = r"^(?<day>\d{4}-\d\d-\d\d)[ T](?<clock>[\d:.]*?)[0:.]*$"  # Less its trailing zeros.
_UUID_LENGTH = 36


@dataclass(frozen=True)
class Revisions:
    """How a table's rows revise each other.

    Attributes:
        table: Its name. Equal keys of two tables are different events.
    """

    table: str

    def keys(self, rows: pl.DataFrame, layout: Layout) -> pl.Series:
        """Number each row's key.

        Integers only move by a constant, so that they stay quick to read and small to store.

        Args:
            rows: With the roles of the key filled in, and their times read.
            layout: The table's layout.

        Returns:
            A number for each row, or null if all the cells of its key are empty.
        """
        cells = [column for column in rows if column.name.startswith(KEY)]
        for position, column in enumerate(cells):
            if layout.roles[column.name] == layout.roles.get("time"):  # In whatever spelling.
                times = earliest(to_numpy_filled(rows["read_time"], 0))
                cells[position] = pl.Series(times).set(rows["read_time"].is_null(), None)
        if len(cells) == 1 and cells[0].dtype.is_signed_integer():
            keys = cells[0]
        else:
            texts = [_in_one_spelling(id_texts(column, "key", Locator(rows))) for column in cells]
            joined = pl.concat_str([text.fill_null("") for text in texts], separator="\x1f")
            keys = pl.select(
                pl.when(pl.any_horizontal(text.is_not_null() for text in texts)).then(joined)
            ).to_series()
        offset = np.uint64(xxhash.xxh3_64_intdigest(self.table.encode()))
        numbers = pl.Series((exact_hashes(keys) + offset).view(np.int64))
        return numbers.set(keys.is_null(), None) if keys.has_nulls() else numbers


def _in_one_spelling(keys: pl.Series) -> pl.Series:
    """A correction must find its event, though another export spells the key otherwise."""
    if keys.str.contains("-", literal=True).any():
        keys = keys.str.replace(_ISO_TIME, "${day}${clock}")
        keys = keys.str.to_lowercase().zip_with(keys.str.len_bytes() == _UUID_LENGTH, keys)
    return loose_ids(keys) if keys.str.starts_with("0").any() else keys


def mark_deletions(batch: RowBatch, layout: Layout) -> None:
    """Give a batch's rows the column `IS_DELETED`.

    Args:
        batch: Rows of a table that has a key.
        layout: The table's layout, which says what a deletion is.
    """
    is_deleted = meets_all(batch, layout.rules, layout.deleted) if layout.deleted else pl.lit(False)
    batch.rows = batch.rows.with_columns(is_deleted.alias(IS_DELETED))


def with_any_spelling_of_flags(deleted: Where) -> Where:
    """Let `true` and `1` stand for each other, and for `Y` and the like: exports differ in this.

    Args:
        deleted: The option of that name.

    Returns:
        The same conditions, with the further spellings of each `true`, `false`, `1` and `0`.
    """

    def spelt_out(globs: Sequence[str]) -> tuple[str, ...]:
        # A letter stands only for itself, since the status `F` may well mean "final".
        flags = {glob.lower() for glob in globs} & {"true", "false", "1", "0"}
        meanings = {BOOLEANS[flag] for flag in flags}
        return *globs, *(word for word, meaning in BOOLEANS.items() if meaning in meanings)

    return {
        name: condition.model_copy(
            update={"one_of": spelt_out(condition.one_of), "none_of": spelt_out(condition.none_of)}
        )
        for name, condition in deleted.items()
    }


def revision_columns() -> dict[str, pl.Expr]:
    """Say how an event gets its `REVISION_COLUMNS`, from a row with its key and times.

    Returns:
        An expression for each but `is_deletion`.
    """
    recorded = pl.col("recorded_at")
    # A delay, or the start of a month, may have been put into the known time.
    differs = recorded.ne_missing(pl.col("read_known_time"))
    recorded_at = pl.when(differs).then(recorded.to_physical().fill_null(NEVER_RECORDED)).cast(TIME)
    return {"key": pl.col("key"), "line": pl.col("line"), "recorded_at": recorded_at}


def deletions(rows: pl.DataFrame, other_columns: dict[str, pl.DataType]) -> pl.DataFrame:
    """Make deletions of rows that gave no event. A correction to "no result" must hide the result.

    Args:
        rows: With a subject, and with their key and their times read.
        other_columns: Further columns of theirs that events have.

    Returns:
        Rows in the form of events, for those that have a key.
    """
    rows = rows.drop_nulls("key")
    events = rows.select(
        *other_columns,
        subject_id=subject_ids(rows),
        time="recorded_at",
        code=pl.lit("deleted"),  # Sorting needs a code. It is not stored.
        known_time="recorded_at",
        key="key",
        line="line",
        is_deletion=pl.when(IS_DELETED).then(STATED_DELETION).otherwise(IMPLIED_DELETION),
    )
    return conform(events, EVENT_COLUMNS | REVISION_COLUMNS | other_columns)
