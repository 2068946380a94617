"""The records of format 1. A manifest is all that a reader needs to find a version's data."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from ehrscale.core.schema import IdType, LabelType, Split

# Raise it for any new key that refers to parts: an older release's gc would delete those.
FORMAT = 1
_KEYS = ("kernels", "request", "reader", "behaviour")  # The fields that hold reuse keys.
PART_PATH = r"^parts/[a-z_]+/[0-9a-f]{32}\.[a-z]+$"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def stored_parts(self) -> Iterator["Part"]:
        """Every part that this record refers to, at any depth."""
        return _parts_in(self)


class Part(Record):
    path: Annotated[str, Field(pattern=PART_PATH)]
    rows: int
    size: int
    checksum: str  # XXH3-64 of each MiB, in hexadecimal, end to end.


class Votes(Record):
    """How many cells fit `only` one way to read them, and how many `either` way."""

    only: dict[str, int] = {}  # By way: a decimal mark, or `day` or `month` first.
    either: int = 0
    cells: int = 0  # With those that both ways read alike.
    commas: int = 0  # Numbers that have one.
    way: str | None = None  # The way in which they were read.
    example: str | None = None  # The file and line of a cell that fits either way.

    def __add__(self, other: "Votes") -> "Votes":
        return Votes(
            only=dict(sorted((Counter(self.only) + Counter(other.only)).items())),
            either=self.either + other.either,
            cells=self.cells + other.cells,
            commas=self.commas + other.commas,
            way=self.way or other.way,
            example=self.example or other.example,
        )


class Reading(Record):
    """What a table's times and numbers turned out to be."""

    holds_dates: dict[str, bool] = {}  # By time column, whether it did in every file.
    day_first: bool | None = None
    decimal: str | None = None
    orders: Votes | None = None
    marks: Votes | None = None


class Omissions(Record):
    """What a known schema has and an extract lacks, and the other way round."""

    absent_tables: list[str] = []
    unused_files: list[str] = []


class SourceFile(Record):
    """A file that was read, or a folder that was read as one, and where its rows went."""

    url: str
    table: str
    reader: str  # A fingerprint of how it was read.
    size: int
    checksum: str
    rows: int
    set_aside: int
    left_out: dict[str, int]  # By rule.
    extra: int = 0  # Events beyond the first, of rows that hold several.
    encodings: list[str] = []  # Those that it was found to have, other than UTF.
    repeats: int = 0  # Rows that an earlier file has too.
    zoned: list[bool]  # Whether it had times with a UTC offset, without one, or both.
    precisions: dict[str, list[str]] = {}  # By time column: `date`, `time`, or both.
    partial_codes: list[str] = []  # Those for which some time is only a month or a year.
    votes: dict[str, Votes] = {}  # By column and separator, where a cell could be in doubt.
    filled: dict[str, int]  # Kept rows that have a value, by column.
    units: dict[str, list[str]] = {}  # By code.
    static_codes: list[str] = []  # Those with a unit that are static facts.
    set_aside_parts: list[Part] = []

    @property
    def kept(self) -> int:
        return self.rows + self.extra - self.set_aside - sum(self.left_out.values())


class EventPartition(Record):
    events: Part
    subjects: Part
    before_birth: int = 0  # Events that are stored, and that no row sees.
    torn_facts: list[str] = []  # Static codes for which some subject has several values.


class EventsRecord(Record):
    request: str  # A fingerprint of the files and settings.
    sources: list[SourceFile]
    readings: dict[str, Reading]  # By table.
    # Then its units, and numbers such as `(1)`, follow the rules of release 0.1.0.
    read_by_first_release: bool = True
    omissions: Omissions = Omissions()
    id_type: IdType
    subjects: int
    drops_repeats: bool
    codes: Part
    partitions: list[EventPartition]

    @property
    def rows(self) -> int:
        return sum(partition.events.rows for partition in self.partitions)

    @property
    def repeats(self) -> int:
        return sum(source.repeats for source in self.sources)

    @property
    def partial_codes(self) -> list[str]:
        return sorted({code for source in self.sources for code in source.partial_codes})


class SplitCounts(Record):
    rows: int = 0
    subjects: int = 0
    labelled: int = 0
    positives: int = 0


class AttritionStep(Record):
    """What a rule leaves of a cohort."""

    rule: str
    rows: int
    subjects: int


class CohortRecord(Record):
    sources: list[SourceFile]
    readings: dict[str, Reading] = {}  # By table.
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

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


class BlockRecord(Record):
    spec: dict[str, Any]
    kernels: str  # A fingerprint of the code and the settings that computed the cells.
    behaviour: str  # A fingerprint of its values on a made-up history.
    state: dict[str, Part] = {}  # The tables that its cells depend on.
    columns: Part
    facts: dict[str, float] = {}
    codes: int
    absent_codes: list[str] = []  # Fitted elsewhere, and not in these events.
    unfilled_columns: int = 0
    parts: list[Part]


class LearnedRule(Record):
    conditions: list[str]  # In words.
    rows: int  # Of training, that no earlier rule takes.
    cases: int


class ModelRecord(Record):
    spec: dict[str, Any]
    label_type: LabelType
    classes: list[str]
    rounds: int
    stopped_on: str | None  # The rows that chose the rounds: "tuning", or "drawn" from training.
    columns: Part
    weights: Part
    rules: list[LearnedRule] = []
    tuned: dict[str, Any] = {}  # The settings that a search changed.
    calibration: dict[str, list[float]] | None = None
    chosen_threshold: float | None = None

    @property
    def threshold(self) -> float:
        given = self.spec["threshold"] if self.chosen_threshold is None else self.chosen_threshold
        return 0.5 if isinstance(given, str) else float(given)  # Too few rows to choose on.


class Alerts(Record):
    events: int
    caught: int
    median_lead_hours: float | None
    false_per_patient_day: float | None
    has_onsets: bool = False  # Without them, an alert that counts as a catch may be too late.


class Evaluation(Record):
    rows: int
    class_counts: dict[str, int]
    metrics: dict[str, float | None]  # None where the labels leave one undefined.
    intervals: dict[str, tuple[float, float]] = {}
    facts: dict[str, float] = {}  # Whatever else the learner reports.
    alerts: Alerts | None = None
    comparators: dict[str, "Evaluation"] = {}
    shortcuts: dict[str, "Evaluation"] = {}  # What each predicts alone, and the model's gain.
    giveaways: dict[str, float] = {}  # Columns that nearly decide the label, by their own AUROC.


class Dataset(Record):
    name: str
    events: EventsRecord
    cohort: CohortRecord
    rows: int  # Those that could be in a fold.
    left_out: int
    shortcuts: dict[str, Evaluation] = {}  # What each predicts alone.


class StudyResult(Record):
    dataset: str
    candidate: str
    levels: dict[str, str]  # By factor. A comparator has none.
    evaluation: Evaluation
    facts: dict[str, float]  # Of its models, as means over the folds.
    predictions: list[Part]  # By repeat, and then by fold.
    is_partial: bool  # A comparator that only some rows have. It takes no rank.


class StudyRecord(Record):
    spec: dict[str, Any]
    factors: list[str]
    metric: str
    folds: int
    repeats: int
    group_by: str | None
    datasets: list[Dataset]
    results: list[StudyResult]
    scores: Part


class Origin(Record):
    """Where fitted state that a version only applies was learned. It outlives that version."""

    TABLE: ClassVar[str] = "fitted"  # The name of its splits among a cohort's sources.

    reference: str
    spec: dict[str, Any]
    sources: list[SourceFile]
    cohort: list[Part]


class Contents(Record):
    """What a run made. Two versions with the same contents are the same version."""

    spec: dict[str, Any]
    events: EventsRecord
    cohort: CohortRecord | None = None
    features: dict[str, BlockRecord] = {}
    model: ModelRecord | None = None
    held_out: Evaluation | None = None
    origin: Origin | None = None
    study: StudyRecord | None = None  # Then `events` and `cohort` are those of its first data set.

    @property
    def source_files(self) -> list[SourceFile]:
        labels = self.cohort.sources if self.cohort else []
        return [*self.events.sources, *(s for s in labels if s.table != Origin.TABLE)]


class Manifest(Contents):
    format: int
    name: str
    version: int
    created: datetime
    writer: str  # Random, so that a writer knows its own manifest.
    libraries: dict[str, str]

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.version}"


def content_of(value: Any) -> Any:
    """A record as plain data, with each part standing for its bytes and not its file name."""
    if isinstance(value, Part):
        return value.checksum
    if isinstance(value, Record):
        # Another way to the same data makes no new version.
        return {name: content_of(field) for name, field in value if name not in _KEYS}
    if isinstance(value, dict):
        return {name: content_of(field) for name, field in value.items()}
    return [content_of(item) for item in value] if isinstance(value, list | tuple) else value


def _parts_in(value: Any) -> Iterator[Part]:
    if isinstance(value, Part):
        yield value
    elif isinstance(value, Record):
        yield from _parts_in(vars(value))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts_in(item)
