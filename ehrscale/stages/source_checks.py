"""Faults in the data that stop a run, and that show only once its sources have been read.

Each `refuse_` function raises a `DataError` that says where the fault is, and how to mend it.
"""

from collections.abc import Sequence

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.globs import matches
from ehrscale.sources.base import SourceTable
from ehrscale.sources.mapping.revisions import A_DELETION
from ehrscale.sources.parsing.votes import refuse_unsettled
from ehrscale.store.backend import Backend
from ehrscale.store.records import EventsRecord, SourceFile

_BAD_ROWS_SHOWN = 5
_PLACE = ["file", "line", "reason"]  # The columns of a set-aside row that a message may show.


def refuse_bad_rows(
    backend: Backend, tables: Sequence[SourceTable], sources: Sequence[SourceFile]
) -> None:
    """Refuse a table with cells that could be read in two ways, or with too many bad rows.

    Args:
        backend: The store, which holds the rows that were set aside.
        tables: Each is judged by its own `max_bad_rows`, over all its files.
        sources: The files of those tables.
    """
    for table in tables:
        files = [source for source in sources if source.table == table.name]
        refuse_unsettled([file.votes for file in files])
        rows = sum(file.rows for file in files)
        bad = sum(file.set_aside for file in files)
        limit = table.max_bad_rows or 0
        allowed = limit * rows if limit < 1 else limit
        if bad <= allowed:
            continue
        parts = [part for file in files for part in file.set_aside_parts][:_BAD_ROWS_SHOWN]
        lines = _first_lines(pl.concat(backend.parts.read_frame(part, _PLACE) for part in parts))
        if table.max_bad_rows is None:
            fix = "Every row of a label or split file must be readable. Correct these."
        else:
            fix = f"Correct these, or raise events.max_bad_rows (now {limit:g}) to set them aside."
        raise DataError("\n".join([f"{bad:,} of {rows:,} rows cannot be used:", *lines, fix]))


def refuse_lost_codes(backend: Backend, sources: Sequence[SourceFile], globs: list[str]) -> None:
    """Refuse even one bad row if its code defines the cohort.

    A lost admission or death would not just thin a feature: it would change who is positive.

    Args:
        backend: The store, which holds the rows that were set aside.
        sources: The files of the events.
        globs: The codes that the cohort depends on.
    """
    if not globs:
        return
    # A line that could not be split into its cells counts if it holds such a code anywhere.
    endings = (glob.rstrip("*/").rpartition("/")[2] for glob in globs)
    anywhere = [f"*{ending}*" for ending in endings if len(ending) > 2]
    parts = [part for source in sources for part in source.set_aside_parts]
    for part in parts:
        rows = backend.parts.read_frame(part)
        rows = rows.with_columns(pl.col("code").str.split("\n")).explode("code")
        is_unsplit = rows["subject"].is_null() & rows["code"].is_null()
        is_lost = matches(rows["code"], globs) | (is_unsplit & matches(rows["row"], anywhere))
        lost = rows.filter(is_lost).select(_PLACE).unique(maintain_order=True)
        if len(lost):
            fault = "Rows with a code that defines the cohort cannot be used:"
            fix = "Correct these, or filter them with `where`."
            raise DataError("\n".join([fault, *_first_lines(lost), fix]))


def _first_lines(bad_rows: pl.DataFrame) -> list[str]:
    first = bad_rows.head(_BAD_ROWS_SHOWN).rows()
    return [f"  {file}, line {line}: {reason}" for file, line, reason in first]


def refuse_mixed_zones(sources: Sequence[SourceFile]) -> None:
    """Refuse times with a UTC offset beside times without one.

    Args:
        sources: All the files whose times will be compared.
    """
    with_offset = [source.place for source in sources if True in source.zoned]
    without = [source.place for source in sources if False in source.zoned]
    if with_offset and without:
        raise DataError(
            f"{with_offset[-1]} has times with a UTC offset, and {without[-1]} has times "
            "without one, so they cannot be compared. Set events.timezone to the zone of the "
            "times without an offset, such as UTC or Europe/Paris."
        )


def refuse_lone_deletions(sources: Sequence[SourceFile]) -> None:
    """Refuse a table of nothing but deletions, which cannot reach another table's events.

    Args:
        sources: Every file of the events.

    Raises:
        DataError: If there is such a table.
    """
    with_events = {source.table for source in sources if source.kept}
    for source in sources:
        if source.left_out.get(A_DELETION) and source.table not in with_events:
            raise DataError(
                f"{source.url} has deletions, and its table has no events for them to delete. A "
                "key counts only within one entry of `tables`, so let one `path` take in the "
                "files of both."
            )


def refuse_repeats(events: EventsRecord) -> None:
    """Refuse extracts that overlap, whose common rows would count twice.

    Args:
        events: The stored events, in which each file's repeated rows have been counted.
    """
    if not events.repeats:
        return
    fix = (
        "Set events.repeated_rows to `drop` if these are the same records, or to `keep` if "
        "each is an event of its own."
    )
    first_by_content: dict[tuple[str, str], str] = {}
    for source in events.sources:
        first = first_by_content.setdefault((source.checksum, source.reader), source.url)
        if source.size and source.repeats and first != source.url:
            raise DataError(f"{source.url} is a copy of {first}, and would double its rows. {fix}")
    names = [source.place for source in events.sources if source.repeats]
    raise DataError(
        f"{events.repeats:,} rows of {', '.join(names[:3])} are already stored from other files. "
        f"{fix}"
    )
