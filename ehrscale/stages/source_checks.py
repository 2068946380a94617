"""What stops a run once its sources have been read."""

from collections.abc import Sequence
from datetime import timedelta

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.globs import matches
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.core.subjects import loose_ids
from ehrscale.sources.base import SourceTable
from ehrscale.sources.parsing.votes import refuse_unsettled
from ehrscale.store.backend import Backend
from ehrscale.store.manifest import EventsRecord, SourceFile

_BAD_ROWS_SHOWN = 5
_ANSWERS = "yes|no|y|n|true|false|pos|neg|positive|negative|present|absent|never|former|ex|current"
_ANSWER_IN_CODE = rf"(?is)^(?:(.+)//({_ANSWERS})|(sex|gender)//(.+))$"
_SAME_BIRTH = timedelta(days=731)  # Two births that were worked out from ages may differ so much.


def refuse_bad_rows(
    backend: Backend, tables: Sequence[SourceTable], sources: Sequence[SourceFile]
) -> None:
    """Refuse a table with cells that could be read in two ways, or with too many bad rows."""
    for table in tables:
        own = [source for source in sources if source.table == table.name]
        refuse_unsettled([source.votes for source in own])
        rows, bad = sum(s.rows for s in own), sum(s.set_aside for s in own)
        limit = table.max_bad_rows or 0
        if bad <= (limit * rows if limit < 1 else limit):
            continue
        parts = [part for source in own for part in source.set_aside_parts][:_BAD_ROWS_SHOWN]
        first = pl.concat(backend.parts.read_frame(p, ["file", "line", "reason"]) for p in parts)
        lines = [f"  {f}, line {n}: {why}" for f, n, why in first.head(_BAD_ROWS_SHOWN).rows()]
        fix = (
            "Every row of a label or split file must be readable. Correct these."
            if table.max_bad_rows is None
            else f"Correct these, or raise events.max_bad_rows (now {limit:g}) to set them aside."
        )
        raise DataError("\n".join([f"{bad:,} of {rows:,} rows cannot be used:", *lines, fix]))


def refuse_lost_codes(backend: Backend, sources: Sequence[SourceFile], globs: list[str]) -> None:
    """A lost admission or death would not just thin a feature: it would change who is positive."""
    # A line that could not be split into its cells counts if it holds such a code anywhere.
    endings = (glob.rstrip("*/").rpartition("/")[2] for glob in globs)
    within = [f"*{ending}*" for ending in endings if len(ending) > 2]
    for part in (part for source in sources for part in source.set_aside_parts if globs):
        rows = backend.parts.read_frame(part)
        rows = rows.with_columns(pl.col("code").str.split("\n")).explode("code")
        is_unsplit = rows["subject"].is_null() & rows["code"].is_null()
        is_lost = matches(rows["code"], globs) | (is_unsplit & matches(rows["row"], within))
        if len(
            lost := rows.filter(is_lost)
            .select("file", "line", "reason")
            .unique(maintain_order=True)
        ):
            lines = [f"  {f}, line {n}: {why}" for f, n, why in lost.head(_BAD_ROWS_SHOWN).rows()]
            start = "Rows with a code that defines the cohort cannot be used:"
            raise DataError(
                "\n".join([start, *lines, "Correct these, or filter them with `where`."])
            )


def refuse_near_ids(events: pl.DataFrame, origins: Sequence[tuple[str, str]]) -> None:
    """`007` in one table and `7` in another is one patient, who would become two."""
    tables = pl.DataFrame(origins, ["table", "url"], orient="row").with_row_index("origin")
    seen = (
        events.unique()
        .cast({"subject_id": pl.String})
        .join(tables.cast({"origin": pl.Int32}), "origin")
    )
    seen = seen.with_columns(loose=loose_ids(seen["subject_id"]))
    spellings = pl.col("subject_id").n_unique()
    # A table that has both spellings shows them to be two subjects.
    is_torn = spellings.over("loose") > spellings.over("loose", "table").max().over("loose")
    if len(
        torn := seen.filter(is_torn)
        .sort("loose", "url")
        .unique("subject_id", keep="first", maintain_order=True)
    ):
        raise DataError(
            f"{torn['url'][0]} and {torn['url'][1]} have subject ids that differ only by leading "
            "zeros. Write them alike, with `recode` or a template if need be."
        )


def refuse_mixed_zones(sources: Sequence[SourceFile]) -> None:
    example = {zoned: source.url for source in sources for zoned in source.zoned}
    if len(example) > 1:
        raise DataError(
            f"{example[True]} has times with a UTC offset, and {example[False]} has times "
            "without one, so they cannot be compared. Set events.timezone to the zone of the "
            "times without an offset, such as UTC or Europe/Paris."
        )


def refuse_repeats(events: EventsRecord) -> None:
    """Extracts that overlap would count their common rows twice."""
    if not events.repeats:
        return
    fix = (
        "Set events.repeated_rows to `drop` if these are the same records, or to `keep` if "
        "each is an event of its own."
    )
    first_with: dict[tuple[str, str], str] = {}
    for source in events.sources:
        first = first_with.setdefault((source.checksum, source.reader), source.url)
        if source.size and source.repeats and first != source.url:
            raise DataError(f"{source.url} is a copy of {first}, and would double its rows. {fix}")
    names = [source.url for source in events.sources if source.repeats]
    raise DataError(
        f"{events.repeats:,} rows of {', '.join(names[:3])} are already stored from other files. "
        f"{fix}"
    )


def find_torn_facts(events: pl.DataFrame) -> pl.DataFrame:
    """The `code` and `origin` of each static fact for which its subject has another value too.

    Every prediction sees a static fact, so it would see a later answer beside the earlier.
    """
    facts = events.filter(pl.col("time").is_null()) if events["time"].has_nulls() else events[:0]
    facts = facts.cast({"code": pl.String})
    # `SMOKER//yes` and `SMOKER//no` are one fact, and two allergies are not.
    parts = pl.col("code").str.extract_groups(_ANSWER_IN_CODE).struct
    answers = facts.with_columns(
        fact=pl.coalesce(parts[0], parts[2], "code"),
        text_value=pl.coalesce(parts[1], parts[3], "text_value").str.to_lowercase(),
    )
    value = ["numeric_value", "text_value"]
    answers = answers.filter(pl.any_horizontal(pl.col(value).is_not_null()))
    answers = answers.sort("origin", descending=True).unique(
        ["subject_id", "fact", *value], keep="first"
    )
    torn = answers.filter(pl.struct("subject_id", "fact").is_duplicated())
    births = events.filter(pl.col("code") == BIRTH_CODE).cast({"code": pl.String})
    span = (pl.max("time") - pl.min("time")).over("subject_id")
    found = (rows.select("origin", "code") for rows in (torn, births.filter(span > _SAME_BIRTH)))
    return pl.concat(found).unique().sort("origin", "code")


def refuse_torn_facts(torn: pl.DataFrame, origins: Sequence[tuple[str, str]]) -> None:
    if len(torn):
        origin, code = torn.row(-1)
        if code == BIRTH_CODE:
            raise DataError(
                f"{origins[origin][1]}: a subject has several births, years apart. Correct them, "
                "or keep one row with `where`. Check too that no two people share an id."
            )
        raise DataError(
            f"{origins[origin][1]}: a subject has several values for the static fact '{code}'. A "
            "fact that changes needs a time: give its table a `time` column, or keep one row with "
            "`where`. For answers that hold together, put each into the code."
        )
