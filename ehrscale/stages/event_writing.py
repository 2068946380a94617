"""From a reader's batches to segments.

Rows go straight into a segment if each subject's stand together, or if the whole file fits in
memory. Otherwise they are spilled, and gathered by subject once all files are read.
"""

from collections.abc import Sequence

import polars as pl

from ehrscale.core.events import SortedEvents, sort_events
from ehrscale.core.schema import EVENT_COLUMNS, REVISION_COLUMNS
from ehrscale.core.subjects import Subjects
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.mapping.events import FILE_NUMBER
from ehrscale.stages.subject_checks import suspect_subjects
from ehrscale.store.parts import Parts
from ehrscale.store.records import Record, Segment, Spill
from ehrscale.store.segments import write_segment
from ehrscale.store.spills import ROWS_PER_SPILL, concat_spilled, read_spills, write_spill

SPILLED_COLUMNS = EVENT_COLUMNS | FILE_NUMBER | REVISION_COLUMNS
_MOST_EVENTS_PER_SEGMENT = 2 * ROWS_PER_SPILL
_FEWEST_ROWS_OF_A_GROUP = 4


class Written(Record):
    """What one task has stored.

    Attributes:
        segments: One, or none if it had no events.
    """

    segments: list[Segment]


class EventWriter:
    """The `RowWriter` for events."""

    def __init__(self, parts: Parts, input_id: str) -> None:
        self.segments: list[Segment] = []
        self.spills: list[Spill] = []
        self.subjects = 0
        self._parts = parts
        self._input_id = input_id
        self._waiting: list[pl.DataFrame] = []

    def add(self, batch: RowBatch) -> None:
        """Take more rows.

        Args:
            batch: The next that the reader gave.
        """
        self._waiting += [frame for frame in (batch.rows, *batch.deletions) if len(frame)]
        rows = sum(map(len, self._waiting))
        if rows >= ROWS_PER_SPILL and not self._is_grouped():
            self._spill()
        elif rows >= _MOST_EVENTS_PER_SEGMENT:
            self._store()

    def finish(self) -> None:
        """Write what is still held back."""
        if self._waiting and self.spills:
            self._spill()
        elif self._waiting:
            self._store()

    def _is_grouped(self) -> bool:
        ids = max(self._waiting, key=len)["subject_id"]
        return (ids != ids.shift()).sum() * _FEWEST_ROWS_OF_A_GROUP <= len(ids)

    def _spill(self) -> None:
        self.spills.append(write_spill(self._parts, self._waiting))
        self.subjects += self.spills[-1].part.rows  # Nearly every row may have its own.
        self._waiting = []

    def _store(self) -> None:
        events = sort_events(pl.concat(self._waiting, how="diagonal_relaxed"), by_hash=True)
        self._waiting = []
        self.segments += store_events(self._parts, events, [self._input_id]).segments
        self.subjects += len(events.ids)


def store_spilled(
    parts: Parts, spills: Sequence[Spill], inputs: Sequence[str], subjects: Subjects
) -> Written:
    """Gather some subjects' events from spills, and store them.

    Args:
        parts: The store's parts.
        spills: Any that may have such events.
        inputs: The `id` of the file that each `origin` stands for.
        subjects: Those of a partition.

    Returns:
        Their segment.
    """
    rows = concat_spilled(read_spills(parts, spills, subjects, SPILLED_COLUMNS), SPILLED_COLUMNS)
    if len(inputs) == 1:
        rows = rows.drop("origin")
    return store_events(parts, sort_events(rows, by_hash=True), inputs)


def store_events(parts: Parts, events: SortedEvents, inputs: Sequence[str]) -> Written:
    """Store events as a segment.

    Args:
        parts: The store's parts.
        events: With their subjects in order of hash. Some subjects may have none.
        inputs: As for `write_segment`.

    Returns:
        The segment.
    """
    if not len(events):
        return Written(segments=[])
    return Written(segments=[write_segment(parts, events, inputs, suspect_subjects(events))])
