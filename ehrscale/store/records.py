"""The records of stored data: files, events, cohorts and features. A manifest is made of them.

The names of all fields are keys in stored JSON, so none can be renamed, and a new one needs a
default.
"""

import operator
from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from ehrscale.core.terms import IdType, LabelType, Split

PART_PATH = r"^parts/[a-z_]+/[0-9a-f]{32}\.[a-z]+$"
_REUSE_KEY_FIELDS = ("kernels", "request", "reader", "behaviour", "id", "inputs", "patch_key")
# Nor does a cohort's copy of its tables count as content: their checksums stand for it.
_NOT_CONTENT = (*_REUSE_KEY_FIELDS, "tables")


class Record(BaseModel):
    """Immutable data that a store keeps as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def stored_parts(self) -> Iterator[Part]:
        """Find the files that this record needs.

        Yields:
            Every part at any depth, as often as it is referred to.
        """
        return _parts_in(self)


class Part(Record):
    """One immutable file of a store.

    Attributes:
        path: Relative to the store.
        rows: A table's rows, or a model's rounds.
        size: In bytes.
        checksum: The XXH3-64 of each MiB, in hexadecimal, end to end.
    """

    path: Annotated[str, Field(pattern=PART_PATH)]
    rows: int
    size: int
    checksum: str


class Votes(Record):
    """Evidence for how to read a column: its decimal mark, or the order of day and month.

    Attributes:
        only: How many cells fit only one way, by way: a decimal mark, `day` or `month`.
        either: How many cells fit both ways, and mean something else in each.
        cells: All cells, also those that both ways read alike.
        commas: How many numbers have a comma.
        way: The way in which the cells were read.
        example: The file and line of a cell that fits either way.
        by_file: The votes of single files, while they are being read. They are not stored.
    """

    only: dict[str, int] = {}
    either: int = 0
    cells: int = 0
    commas: int = 0
    way: str | None = None
    example: str | None = None
    by_file: dict[str, Votes] = Field(default={}, exclude=True)

    def __add__(self, other: Votes) -> Votes:
        in_both = self.by_file.keys() & other.by_file.keys()
        summed = {file: self.by_file[file] + other.by_file[file] for file in in_both}
        return Votes(
            by_file=self.by_file | other.by_file | summed,
            only=dict(sorted((Counter(self.only) + Counter(other.only)).items())),
            either=self.either + other.either,
            cells=self.cells + other.cells,
            commas=self.commas + other.commas,
            way=self.way or other.way,
            example=self.example or other.example,
        )


class Reading(Record):
    """The format that a table's times and numbers turned out to have.

    Attributes:
        holds_dates: By time column, whether it held dates with no time of day in every file.
        day_first: Whether dates put the day before the month. None if nothing showed it.
        decimal: The decimal mark. None if nothing showed it.
        orders: The evidence for `day_first`.
        marks: The evidence for `decimal`.
    """

    holds_dates: dict[str, bool] = {}
    day_first: bool | None = None
    decimal: str | None = None
    orders: Votes | None = None
    marks: Votes | None = None


class Omissions(Record):
    """Where an extract differs from its known schema.

    Attributes:
        absent_tables: Tables of the schema that the extract lacks.
        unused_files: Files of the extract that were not read.
    """

    absent_tables: list[str] = []
    unused_files: list[str] = []


class SourceFile(Record):
    """A file that was read, or a folder that was read as one, and where its rows went.

    Attributes:
        id: A key of all that decides its rows, by which stored data refers to it.
        url: Its absolute location.
        last_url: Where a group of files was read as one, its last. `url` is then its first.
        table: The source table that it belongs to.
        reader: The reuse key of the settings and code that read it.
        size: In bytes.
        checksum: The XXH3-128 of its bytes.
        rows: All of its rows, used or not.
        subjects: How many subjects it has. One whose rows lie far apart may count several times.
        has_text_ids: Whether some subject id in it is not an integer.
        set_aside: How many rows were faulty.
        left_out: How many rows each rule of the pipeline left out.
        extra: Events beyond the first, of rows that hold several.
        encodings: The text encodings that it was found to have, other than UTF.
        repeats: Rows that an earlier file has too.
        zoned: Holds True if it had times with a UTC offset, and False if it had some without.
        precisions: By time column: `date`, `time`, or both.
        partial_codes: Codes for which some time is only a month or a year.
        votes: By column and separator, where a cell could be read in two ways.
        filled: How many kept rows have a value, by column.
        units: The units that each code came with.
        static_codes: Codes with a unit that are static facts.
        set_aside_parts: The faulty rows, with their reasons.
    """

    id: str = ""
    url: str
    last_url: str | None = None
    table: str
    reader: str
    size: int
    checksum: str
    rows: int
    subjects: int = 0
    has_text_ids: bool = False
    set_aside: int
    left_out: dict[str, int]
    extra: int = 0
    encodings: list[str] = []
    repeats: int = 0
    zoned: list[bool]
    precisions: dict[str, list[str]] = {}
    partial_codes: list[str] = []
    votes: dict[str, Votes] = {}
    filled: dict[str, int]
    units: dict[str, list[str]] = {}
    static_codes: list[str] = []
    set_aside_parts: list[Part] = []

    @property
    def place(self) -> str:
        """What a message calls it."""
        return f"one of the files from {self.url} to {self.last_url}" if self.last_url else self.url

    @property
    def kept(self) -> int:
        """How many events or labels it gave."""
        return self.rows + self.extra - self.set_aside - sum(self.left_out.values())


class Stretch(Record):
    """Stored data of the subjects of one run of buckets.

    Attributes:
        first_bucket: Where the run starts.
        stop_bucket: The bucket after its last.
    """

    first_bucket: int
    stop_bucket: int

    def overlaps(self, buckets: range) -> bool:
        """Say whether it can hold subjects of some buckets.

        Args:
            buckets: A run of them.

        Returns:
            Whether the two runs share a bucket.
        """
        return self.first_bucket < buckets.stop and buckets.start < self.stop_bucket


class Segment(Stretch):
    """Events of one or more source files. Other segments may have more of the same subjects.

    Attributes:
        events: By the subject's hash, and then in canonical order.
        index: Its subjects, codes and chunks.
        inputs: The `id` of each file that it came from, or None for a file whose events readers
            pass over. A partition of format 1 has no inputs.
    """

    events: Part
    index: Part
    inputs: list[str | None]

    @property
    def has_removed_files(self) -> bool:
        """Whether it holds events that readers pass over."""
        return None in self.inputs

    @property
    def is_format_1(self) -> bool:
        """Whether it is a Parquet partition, whose `index` is only a table of its subjects."""
        return not self.inputs


class Spill(Record):
    """Rows that are sorted by bucket, in blocks that can be read alone.

    Attributes:
        part: The file, in Arrow's format.
        first_buckets: For each block, the bucket of its first row.
        last_buckets: For each block, the bucket of its last row.
        origin: The input that all its rows came from. None if it has an `origin` column instead.
    """

    part: Part
    first_buckets: list[int]
    last_buckets: list[int]
    origin: int | None = None

    @property
    def buckets(self) -> range:
        """The buckets from that of its first row to that of its last."""
        return range(self.first_buckets[0], self.last_buckets[-1] + 1)


class EventsRecord(Record):
    """A version's events, and how they were read.

    Attributes:
        request: The reuse key of the files and settings.
        sources: Every file that was read.
        readings: The format of each table.
        read_by_first_release: Whether units, and numbers such as `(1)`, follow the rules of
            release 0.1.0.
        omissions: Where the files differ from their known schema.
        id_type: Whether subject ids are integers or text.
        subjects: How many subjects have events.
        drops_repeats: Whether readers pass over the rows that an earlier file has too.
        codes: Each code with its description, and its number of stored `events`.
        segments: All the events.
        scattered: How many events lie in another segment than most of their subject's.
        before_birth: How many events precede their subject's birth. No row sees them.
        idle_deletions: How many deletions have no event to delete.
        conflicting_facts: By static code, how many subjects have conflicting values.
        splits: The source's own `subject_id` and `split`, if it has any.
    """

    request: str
    sources: list[SourceFile]
    readings: dict[str, Reading]
    read_by_first_release: bool = True
    omissions: Omissions = Omissions()
    id_type: IdType
    subjects: int
    drops_repeats: bool
    codes: Part
    segments: list[Segment]
    scattered: int = 0
    before_birth: int = 0
    idle_deletions: int = 0
    conflicting_facts: dict[str, int] = {}
    splits: Part | None = None

    @property
    def rows(self) -> int:
        """How many events there are. Each revision counts."""
        kept = sum(source.kept for source in self.sources)
        return kept - self.repeats if self.drops_repeats else kept

    @property
    def repeats(self) -> int:
        """How many source rows an earlier file has too, whether or not they were dropped."""
        return sum(source.repeats for source in self.sources)

    @property
    def partial_codes(self) -> list[str]:
        """The codes for which some time is only a month or a year, sorted."""
        return sorted({code for source in self.sources for code in source.partial_codes})


class SplitCounts(Record):
    """The size of one split of a cohort.

    Attributes:
        rows: With or without a label.
        subjects: Distinct subjects among those rows.
        labelled: Rows that have a label.
        positives: Rows whose label is true.
    """

    rows: int = 0
    subjects: int = 0
    labelled: int = 0
    positives: int = 0


class AttritionStep(Record):
    """What one rule leaves of a cohort.

    Attributes:
        rule: In words.
        rows: Those that remain after this rule and all earlier ones.
        subjects: Distinct subjects among those rows.
    """

    rule: str
    rows: int
    subjects: int


class RowFile(Stretch):
    """Changes to a cohort's rows.

    Attributes:
        rows: They replace all earlier rows of their subject and time. One with no `split` only
            removes those.
    """

    rows: Part


class CohortRecord(Record):
    """A version's rows: a subject and a prediction time each, with a split and perhaps a label.

    Attributes:
        sources: The files of labels, splits and attributes.
        readings: The format of each of their tables.
        label_type: None if the rows have no labels.
        has_stays: Whether the rows have a `stay_start`.
        attributes: The names of the rows' further columns.
        group_by: The attribute whose groups no split divides.
        attrition: What each rule left, in the order in which they were applied.
        splits: The size of each split.
        rows_without_events: Rows of subjects that have no events.
        subjects_without_rows: Subjects that have events, but no row.
        rows_with_drawn_splits: Rows whose split was drawn at random, and not given.
        parts: The rows as they were last written in full, with one part for each partition.
        deltas: The changes since then, oldest first. The files of one share no subject.
        tables: For each of `sources`, its rows as they were read, so that an update need not
            read them again.
        patch_key: A key of all that must stay the same for an update to build on these rows.
    """

    sources: list[SourceFile]
    readings: dict[str, Reading] = {}
    label_type: LabelType | None
    has_stays: bool
    attributes: list[str] = []
    group_by: str | None = None
    attrition: list[AttritionStep] = []
    splits: dict[Split, SplitCounts]
    rows_without_events: int
    subjects_without_rows: int
    rows_with_drawn_splits: int
    parts: list[Part]
    deltas: list[list[RowFile]] = []
    tables: list[list[Spill]] = []
    patch_key: str = ""

    @property
    def rows(self) -> int:
        """How many rows there are."""
        if self.deltas:
            return sum(counts.rows for counts in self.splits.values())
        return sum(part.rows for part in self.parts)


class CellFile(Stretch):
    """A block's cells for some rows.

    Attributes:
        cells: A record for each row.
        index: The rows' keys, and the names that the cells refer to.
    """

    cells: Part
    index: Part


class BlockRecord(Record):
    """One block of features.

    Attributes:
        spec: Its family's settings, defaults included.
        kernels: A fingerprint of the code and the settings that computed the cells.
        behaviour: A fingerprint of its values on a made-up history.
        state: The tables that its cells depend on, such as what it learned.
        columns: A row for each feature, in the features' order.
        facts: Numbers that the family reports about its fit.
        codes: How many codes the columns cover.
        absent_codes: Codes of a fit made elsewhere that these events lack.
        unfilled_columns: How many columns of a fit made elsewhere are empty in every row.
        measures: The names of the values that each entry of `layers` has.
        layers: The cells, oldest first. A row has those of the last layer that holds its key.
        usage: How many training rows fill each cell, from which the columns were chosen.
        patch_key: A key of all that must stay the same for an update to build on these cells.
        parts: In place of `layers`, the cells of format 1, with a part for each of the cohort's.
    """

    spec: dict[str, Any]
    kernels: str
    behaviour: str
    state: dict[str, Part] = {}
    columns: Part
    facts: dict[str, float] = {}
    codes: int
    absent_codes: list[str] = []
    unfilled_columns: int = 0
    measures: list[str] = []
    layers: list[list[CellFile]] = []
    usage: Part | None = None
    patch_key: str = ""
    # Without this key, a program that reads format 1 by itself fails, and reads nothing wrongly.
    parts: Annotated[list[Part], Field(exclude_if=operator.not_)] = []


def content_of(value: Any) -> Any:
    """Turn records into plain data that is equal whenever their content is.

    Args:
        value: A record, or lists and dicts of them.

    Returns:
        Data in which a part stands for its bytes and not its file name. Reuse keys are left out,
        because another way to the same data makes no new version.
    """
    if isinstance(value, Part):
        return value.checksum
    if isinstance(value, Record):
        return {name: content_of(field) for name, field in value if name not in _NOT_CONTENT}
    if isinstance(value, dict):
        return {name: content_of(field) for name, field in value.items()}
    if isinstance(value, list | tuple):
        return [content_of(item) for item in value]
    return value


def _parts_in(value: Any) -> Iterator[Part]:
    if isinstance(value, Part):
        yield value
    elif isinstance(value, Record):
        yield from _parts_in(vars(value))
    elif isinstance(value, dict):
        for item in value.values():
            yield from _parts_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from _parts_in(item)
