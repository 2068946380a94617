"""What shows only in a subject's whole history: repeats, conflicting facts and impossible dates.

These findings are counts that add up over subjects. So a run takes the counts of the version
before, and looks again only at the subjects of the files that differ. Even of those, it reads only
the ones whose runs overlap in time, or that their segment's index marks as suspect.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial

import numpy as np
import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.events import SortedEvents
from ehrscale.core.repeats import find_repeats
from ehrscale.core.revisions import idle_deletions, latest_revisions, resolve_revisions
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.core.subjects import Subjects, loose_ids
from ehrscale.kernels.jit import Array
from ehrscale.kernels.windows import NO_TIME
from ehrscale.stages.context import Context
from ehrscale.store.changes import lacking, most_changed_subjects
from ehrscale.store.events import Runs, StoredEvents, partitions_for
from ehrscale.store.parts import Parts
from ehrscale.store.records import EventsRecord, SourceFile
from ehrscale.store.segments import segment_index

_ANSWERS = "yes|no|y|n|true|false|pos|neg|positive|negative|present|absent|never|former|ex|current"
# A code that holds its own value: any fact with a usual answer, or a sex with any value.
_ANSWER_IN_CODE = (
    rf"(?is)^(?:(?<fact>.+)//(?<answer>{_ANSWERS})|(?<sex_fact>sex|gender)//(?<sex>.+))$"
)
_SAME_BIRTH = timedelta(days=731)  # Two births that were worked out from ages may differ so much.


@dataclass
class _Findings:
    """The counts of `EventsRecord` and `SourceFile` that have these names, for some subjects."""

    subjects: int = 0
    scattered: int = 0
    before_birth: int = 0
    idle_deletions: int = 0
    conflicting_facts: Counter[str] = field(default_factory=Counter)
    repeats: Counter[str] = field(default_factory=Counter)  # By the file's `id`.

    @classmethod
    def recorded_in(cls, events: EventsRecord) -> _Findings:
        repeats = Counter({source.id: source.repeats for source in events.sources})
        conflicts = Counter(events.conflicting_facts)
        counts = events.subjects, events.scattered, events.before_birth, events.idle_deletions
        return cls(*counts, conflicts, repeats)

    def plus(self, other: _Findings, sign: int = 1) -> _Findings:
        def summed(own: Counter[str], theirs: Counter[str]) -> Counter[str]:
            return Counter({name: own[name] + sign * theirs[name] for name in {*own, *theirs}})

        return _Findings(
            self.subjects + sign * other.subjects,
            self.scattered + sign * other.scattered,
            self.before_birth + sign * other.before_birth,
            self.idle_deletions + sign * other.idle_deletions,
            summed(self.conflicting_facts, other.conflicting_facts),
            summed(self.repeats, other.repeats),
        )


def with_findings(
    context: Context, events: EventsRecord, base: EventsRecord | None, *, is_mapped: bool
) -> EventsRecord:
    """Check stored events, and fill in what their record says of whole subjects.

    Args:
        context: The store and the cluster.
        events: With their segments and their codes.
        base: An earlier version's events, whose findings hold for the subjects that are the same.
        is_mapped: Whether the user's own mapping made the events. Only then does a static fact
            with several values stop the run, since only then can the user mend it.

    Returns:
        The whole record.

    Raises:
        DataError: If ids differ only by leading zeros, static facts conflict, or a deletion
            lacks its time.
    """
    total = _Findings.recorded_in(base) if base else _Findings()
    share = 1.0
    if base:
        share = min(most_changed_subjects(base.sources, events.sources) / base.subjects, 1)
    tasks = Subjects.shared_out(partitions_for(share * sum(s.events.rows for s in events.segments)))
    look = partial(_difference, context.backend.parts, events, base, is_mapped)
    for change in context.cluster.map("checking events", look, tasks):
        total = total.plus(change)
    sources = [
        each.model_copy(update={"repeats": total.repeats[each.id]}) for each in events.sources
    ]
    return events.model_copy(
        update={
            "sources": sources,
            "subjects": total.subjects,
            "scattered": max(total.scattered, 0),  # Small merges since then were not counted.
            "before_birth": total.before_birth,
            "idle_deletions": total.idle_deletions,
            "conflicting_facts": dict(sorted((+total.conflicting_facts).items())),
        }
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
        positions.append(find_repeats(events))
    return events.subject_at(np.concatenate(positions))


def _difference(
    parts: Parts,
    events: EventsRecord,
    base: EventsRecord | None,
    is_mapped: bool,
    subjects: Subjects,
) -> _Findings:
    """By how much these subjects' findings differ from those in the base."""
    stored = StoredEvents.of(parts, events).of_subjects(subjects)
    if base is None:
        runs = stored.runs()
        return _sizes(runs).plus(
            _check_subjects(stored, events, runs, _may_conflict(runs), is_mapped)
        )
    changed = subjects.only(_subjects_of_differing_files(parts, events, base, subjects))
    stored = stored.of_subjects(changed)
    old_stored = StoredEvents.of(parts, base).of_subjects(changed)
    runs, old_runs = stored.runs(), old_stored.runs()
    findings = _sizes(runs).plus(_sizes(old_runs), sign=-1)
    is_looked_at = _may_conflict(runs)
    if base.before_birth or base.idle_deletions or base.conflicting_facts or base.repeats:
        before = _check_subjects(
            old_stored, base, old_runs, _may_conflict(old_runs), is_mapped=False
        )
        findings = findings.plus(before, sign=-1)
    elif not lacking(base.sources, events.sources) and events.id_type == "integer":
        # Nothing was wrong before, so only what is added can be. Most of it simply comes later.
        # Text ids still need their check for leading zeros.
        is_looked_at &= _is_more_than_an_append(runs, base)
    return findings.plus(_check_subjects(stored, events, runs, is_looked_at, is_mapped))


def _subjects_of_differing_files(
    parts: Parts, events: EventsRecord, base: EventsRecord, subjects: Subjects
) -> Array:
    """The hashes of all who share a segment with a file that only one of the two has."""
    hashes = [np.empty(0, np.uint64)]
    for record, other in ((events, base), (base, events)):
        differing = {source.id for source in lacking(record.sources, other.sources)}
        for segment in record.segments:
            if segment.overlaps(subjects.buckets) and not differing.isdisjoint(segment.inputs):
                of_segment = segment_index(parts, segment).hashes
                hashes.append(of_segment[subjects.among(of_segment)])
    return np.concatenate(hashes)


def _sizes(runs: Runs) -> _Findings:
    longest = runs.table.group_by("subject").agg(pl.max("events"))["events"]
    return _Findings(len(longest), int(runs.table["events"].sum()) - int(longest.sum()))


def _may_conflict(runs: Runs) -> pl.Series:
    """For each run, whether there may be something to find in its subject's events."""
    # Ids that differ only by leading zeros have one hash.
    shares_hash = pl.col("subject").n_unique().over("hash") > 1
    is_suspect = pl.col("is_suspect") | pl.col("subject").is_in(runs.overlapping) | shares_hash
    return _of_whole_subjects(runs, is_suspect)


def _is_more_than_an_append(runs: Runs, base: EventsRecord) -> pl.Series:
    """For each run, whether its subject has anything else than one new run after all the old."""
    old = {segment.events.path for segment in base.segments}
    is_new = pl.col("segment").is_in(
        [number for number, each in enumerate(runs.segments) if each.events.path not in old]
    )
    old_end = pl.when(~is_new).then("last_time").max().over("subject")
    is_early = (pl.col("first_time") <= old_end).fill_null(False)
    is_one_of_several = is_new.sum().over("subject") > 1
    return _of_whole_subjects(runs, is_new & (pl.col("is_suspect") | is_early | is_one_of_several))


def _of_whole_subjects(runs: Runs, condition: pl.Expr) -> pl.Series:
    marked = runs.table.with_columns(is_marked=condition)
    return marked.select(pl.col("is_marked").any().over("subject")).to_series()


def _check_subjects(
    stored: StoredEvents, record: EventsRecord, runs: Runs, is_looked_at: pl.Series, is_mapped: bool
) -> _Findings:
    """Read some whole subjects' runs, and count or refuse what they hold."""
    findings = _Findings()
    looked_at = runs.table.filter(is_looked_at)
    if looked_at.is_empty():
        return findings
    renumbered = looked_at.with_columns(pl.col("subject").rle_id().cast(pl.Int64))
    events = stored.read_as_stored(replace(runs, table=renumbered))
    if record.id_type == "text":
        _refuse_near_ids(events, record.sources)
    repeats = find_repeats(events)
    origins, counts = np.unique(events["origin"][repeats], return_counts=True)
    findings.repeats.update(
        {record.sources[i].id: int(n) for i, n in zip(origins, counts, strict=True)}
    )
    events = events.without(repeats) if record.drops_repeats else events
    idle = idle_deletions(events)
    _refuse_misplaced_deletions(idle, record.sources)
    findings.idle_deletions = len(idle)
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
    url = sources[origin].url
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


def _refuse_misplaced_deletions(idle: pl.DataFrame, sources: Sequence[SourceFile]) -> None:
    if len(misplaced := idle.filter("is_misplaced")):
        origin, line, _ = misplaced.sort(pl.all()).row(0)
        raise DataError(
            f"{sources[origin].url}, line {line}: this deletion has no known_time, and its event "
            "has one, so it is unclear which predictions saw the event. Give the time at which it "
            "was deleted."
        )


def _refuse_near_ids(events: SortedEvents, sources: Sequence[SourceFile]) -> None:
    """Refuse ids such as `007` in one table and `7` in another: one patient would become two."""
    names = pl.DataFrame(
        [(each.table, each.url) for each in sources], ["table", "url"], orient="row"
    )
    subject = events.subject_of_each()
    pairs = pl.DataFrame({"subject": subject, "origin": events["origin"]}).unique()
    ids = names[pairs["origin"]].with_columns(events.ids.gather(pairs["subject"]))
    ids = ids.with_columns(loose=loose_ids(ids["subject_id"]))
    spellings = pl.col("subject_id").n_unique()
    # A table that has both spellings shows them to be two subjects.
    most_in_one_table = spellings.over("loose", "table").max().over("loose")
    near = ids.filter(spellings.over("loose") > most_in_one_table).sort("loose", "url")
    urls = near.unique("subject_id", keep="first", maintain_order=True)["url"]
    if len(urls):
        raise DataError(
            f"{urls[0]} and {urls[1]} have subject ids that differ only by leading "
            "zeros. Write them alike, with `recode` or a template if need be."
        )
