"""The checks of a subject's whole history: repeats, conflicting facts, dates and deletions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.events import SortedEvents
from ehrscale.core.repeats import find_repeats
from ehrscale.core.revisions import (
    count_idle_deletions,
    latest_revisions,
    resolve_revisions,
    untimed_revisions,
)
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.core.subjects import loose_ids
from ehrscale.kernels.jit import Array
from ehrscale.kernels.tallies import NO_TIME
from ehrscale.store.records import EventsRecord, SourceFile

_ANSWERS = "yes|no|y|n|true|false|pos|neg|positive|negative|present|absent|never|former|ex|current"
# A code that holds its own value: any fact with a usual answer, or a sex with any value.
_ANSWER_IN_CODE = (
    rf"(?is)^(?:(?<fact>.+)//(?<answer>{_ANSWERS})|(?<sex_fact>sex|gender)//(?<sex>.+))$"
)
_SAME_BIRTH = timedelta(days=731)  # Two births that were worked out from ages may differ so much.


@dataclass
class Findings:
    """The counts of `EventsRecord` and `SourceFile` that have these names, for some subjects."""

    subjects: int = 0
    scattered: int = 0
    before_birth: int = 0
    idle_deletions: int = 0
    conflicting_facts: Counter[str] = field(default_factory=Counter)
    repeats: Counter[str] = field(default_factory=Counter)  # By the file's `id`.

    def plus(self, other: Findings, sign: int = 1) -> Findings:
        """Add up two findings, count by count.

        Args:
            other: Those of other subjects.
            sign: -1 takes them back.

        Returns:
            The sum.
        """

        def summed(own: Any, theirs: Any) -> Any:
            if isinstance(own, Counter):
                return Counter({name: summed(own[name], theirs[name]) for name in {*own, *theirs}})
            return own + sign * theirs

        return Findings(
            **{name: summed(own, getattr(other, name)) for name, own in vars(self).items()}
        )


def suspect_subjects(events: SortedEvents) -> Array:
    """Find the subjects about which there may be something to find in these events alone.

    Args:
        events: Those of one segment, as they are to be stored.

    Returns:
        Positions in `events.ids`, perhaps repeated.
    """
    positions = [
        events.before_birth,
        _of_subjects_with_several(events, events.positions_of(BIRTH_CODE)),
        _conflicting_facts(events)["position"].to_numpy(),
    ]
    if "is_deletion" in events.columns:
        positions.append(np.flatnonzero(events["is_deletion"]))
    if events.columns.keys() & {"origin", "file_number"}:
        positions += [find_repeats(events), untimed_revisions(events)]
    return events.subject_at(np.concatenate(positions))


def check_subjects(events: SortedEvents, record: EventsRecord, *, is_mapped: bool) -> Findings:
    """Count or refuse what some subjects' histories hold.

    Args:
        events: All that is stored of those subjects, with each event's `origin`.
        record: The version's events.
        is_mapped: Whether conflicting facts stop the run.

    Returns:
        All counts but `subjects` and `scattered`.

    Raises:
        DataError: If ids differ only by leading zeros, static facts conflict, or a revision
            lacks its time.
    """
    findings = Findings()
    if record.id_type == "text":
        _refuse_near_ids(events, record.sources)
    repeats = find_repeats(events)
    origins, counts = np.unique(events["origin"][repeats], return_counts=True)
    findings.repeats.update(
        {record.sources[i].id: int(n) for i, n in zip(origins, counts, strict=True)}
    )
    events = events.without(repeats) if record.drops_repeats else events
    _refuse_untimed_revisions(events, record.sources)
    findings.idle_deletions = count_idle_deletions(events)
    events = latest_revisions(resolve_revisions(events))
    conflicts = _conflicting_facts(events)
    if is_mapped:
        _refuse_conflicting_facts(conflicts, record.sources)
    findings.before_birth = len(events.before_birth)
    findings.conflicting_facts.update(conflicts.unique(["subject_id", "code"])["code"])
    return findings


def _of_subjects_with_several(events: SortedEvents, positions: Array) -> Array:
    """Those of some ascending positions whose subject has another among them."""
    is_pair = np.diff(events.subject_at(positions)) == 0
    return np.union1d(positions[:-1][is_pair], positions[1:][is_pair])


def _conflicting_facts(events: SortedEvents) -> pl.DataFrame:
    """Find static facts for which a subject has several values, and births that lie years apart.

    Every prediction sees a static fact, so it would see a later answer beside the earlier.
    The result has the `subject_id`, `position`, `origin` and `code` of the events that take part.
    """

    def table_of(positions: Array) -> pl.DataFrame:
        several = _of_subjects_with_several(events, positions)
        return events.to_frame(several).with_columns(
            position=several, origin=events["origin"][several]
        )

    facts = table_of(np.flatnonzero(events["time"] == NO_TIME))
    # `SMOKER//yes` and `SMOKER//no` are one fact, and two allergies are not.
    groups = pl.col("code").str.extract_groups(_ANSWER_IN_CODE).struct
    answers = facts.with_columns(
        fact=pl.coalesce(groups["fact"], groups["sex_fact"], "code"),
        text_value=pl.coalesce(groups["answer"], groups["sex"], "text_value").str.to_lowercase(),
    )
    value = ["numeric_value", "text_value"]
    answers = answers.filter(pl.any_horizontal(pl.col(value).is_not_null()))
    # A value counts under the last input that has it, so an error names a file that is new.
    answers = answers.sort("origin", descending=True).unique(
        ["subject_id", "fact", *value], keep="first"
    )
    conflicts = answers.filter(pl.struct("subject_id", "fact").is_duplicated())
    births = table_of(events.positions_of(BIRTH_CODE))
    span = (pl.max("time") - pl.min("time")).over("subject_id")
    columns = "subject_id", "position", "origin", "code"
    return pl.concat([conflicts.select(columns), births.filter(span > _SAME_BIRTH).select(columns)])


def _refuse_conflicting_facts(conflicts: pl.DataFrame, sources: Sequence[SourceFile]) -> None:
    if not len(conflicts):
        return
    origin, code = conflicts.select("origin", "code").sort("origin", "code").row(-1)
    url = sources[origin].place
    if code == BIRTH_CODE:
        raise DataError(
            f"{url}: a subject has several births, years apart. Correct them, or keep one row "
            "with `where`. Check too that no two people share an id."
        )
    raise DataError(
        f"{url}: a subject has several values for the static fact '{code}'. A fact that changes "
        "needs a time: give its table a `time` column, or keep one row with `where`. For answers "
        "that hold together, put each into the code."
    )


def _refuse_untimed_revisions(events: SortedEvents, sources: Sequence[SourceFile]) -> None:
    untimed = untimed_revisions(events)
    if len(untimed):
        origin, line = min(zip(events["origin"][untimed], events["line"][untimed], strict=True))
        raise DataError(
            f"{sources[origin].place}, line {line}: this row corrects or deletes an event that has "
            "a known_time, and has none itself. So it is unclear which predictions saw which. "
            "Give the time at which it was recorded."
        )


def _refuse_near_ids(events: SortedEvents, sources: Sequence[SourceFile]) -> None:
    """Refuse ids such as `007` in one file and `7` in another: one patient would become two."""
    names = pl.DataFrame({"url": [source.url for source in sources]})
    subject = events.subject_of_each()
    pairs = pl.DataFrame({"subject": subject, "origin": events["origin"]}).unique()
    ids = names[pairs["origin"]].with_columns(events.ids.gather(pairs["subject"]))
    ids = ids.with_columns(loose=loose_ids(ids["subject_id"]))
    spellings = pl.col("subject_id").n_unique()
    # A file that has both spellings shows them to be two subjects.
    most_in_one_file = spellings.over("loose", "url").max().over("loose")
    near = ids.filter(spellings.over("loose") > most_in_one_file).sort("loose", "url")
    urls = near.unique("subject_id", keep="first", maintain_order=True)["url"]
    if len(urls):
        raise DataError(
            f"{urls[0]} and {urls[1]} have subject ids that differ only by leading "
            "zeros. Write them alike, with `recode` or a template if need be."
        )
