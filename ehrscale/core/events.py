"""Whole subjects' events in canonical order, as a partition holds them."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core import durations
from ehrscale.core.arrays import arrow_view, to_numpy_filled
from ehrscale.core.globs import matches
from ehrscale.core.schema import BIRTH_CODE, EVENT_COLUMNS
from ehrscale.kernels.jit import Array
from ehrscale.kernels.ordering import order_by_subject
from ehrscale.kernels.windows import NO_TIME

# Where only the year of a birth or an age is known, real events can precede it by up to a year.
_GRACE_BEFORE_BIRTH = durations.microseconds("366d")
_COLUMNS_BUT_CODE = ["subject_id", *(name for name in EVENT_COLUMNS if name != "code")]


@dataclass(frozen=True)
class SortedEvents:
    """Events by subject and time, with each subject's static facts first.

    Attributes:
        table: The events. `code` is dictionary-encoded.
        subjects: Each `subject_id` and its number of `events`, in the table's order.
    """

    table: pa.Table
    subjects: pl.DataFrame

    def before_birth(self) -> Array:
        """Find the events that lie over a year before their subject's birth.

        They have placeholder dates, such as 1900-01-01, and are not part of any history.

        Returns:
            Their positions in `table`, in rising order.
        """
        code = self.table["code"].combine_chunks()
        is_birth = matches(pl.Series(code.dictionary).cast(pl.String), [BIRTH_CODE]).to_numpy()
        if not is_birth.any():
            return np.empty(0, np.int64)
        time = to_numpy_filled(self.table["time"], NO_TIME)
        births = np.flatnonzero(is_birth[pl.Series(code.indices).to_numpy()] & (time != NO_TIME))
        edges = np.append(0, self.subjects["events"]).cumsum()
        subject_of_birth = np.searchsorted(edges, births, "right") - 1
        subject, first_birth = np.unique(subject_of_birth, return_index=True)
        births = births[first_birth]

        # Most births begin their subject's events or follow a static fact, and need no search.
        follows_timed_event = (births > edges[subject]) & (time[births - 1] != NO_TIME)
        births = births[follows_timed_event]
        counts = births - edges[subject[follows_timed_event]]

        # These are the positions from each subject's first event up to its birth, end to end.
        earlier = np.repeat(births - counts.cumsum(), counts) + np.arange(counts.sum())
        cutoff = np.repeat(time[births] - _GRACE_BEFORE_BIRTH, counts)
        return np.asarray(earlier[(time[earlier] != NO_TIME) & (time[earlier] < cutoff)])


class EventSorter:
    """Orders events by all their fields, so that no sum depends on the order of a source.

    Args:
        events: `subject_id` and the `EVENT_COLUMNS`, in any order of rows.
    """

    def __init__(self, events: pl.DataFrame) -> None:
        self._events = events
        self._subjects, self._subject_rank = _ranks(events["subject_id"])
        self._codes, self._code_rank = _ranks(events["code"])
        time = to_numpy_filled(events["time"], NO_TIME)
        value_bits = events["numeric_value"].to_numpy().view(np.uint32)
        tiebreak = np.empty(0, np.int64)
        if events["text_value"].count() or events["known_time"].count():
            _, text_rank = _ranks(events["text_value"])
            _, known_time_rank = _ranks(events["known_time"])
            tiebreak = (text_rank.astype(np.int64) << 32) + known_time_rank
        for column in (time, value_bits):  # Numba compiles again for a writable array.
            column.setflags(write=False)
        self._order, self._equals_previous = order_by_subject(
            self._subject_rank, len(self._subjects), time, self._code_rank, value_bits, tiebreak
        )

    def repeats_across(self, origin: Array) -> Array:
        """Find the events that an earlier file has too.

        An event may rightly repeat within one file. So its second copy in a file matches only a
        second copy in another.

        Args:
            origin: The number of each event's file.

        Returns:
            The positions of the later files' copies, among the events as they were given.
        """
        if not len(origin) or origin.min() == origin.max():
            return np.empty(0, np.int64)
        equals_next = np.append(self._equals_previous[1:], False)
        has_copy = self._equals_previous | equals_next
        rows = self._order[has_copy]
        group = np.cumsum(~self._equals_previous[has_copy])  # Equal events share a number.
        rows = rows[np.lexsort((origin[rows], group))]
        copies = pl.DataFrame({"group": group, "origin": origin[rows]})
        copy_in_file = pl.int_range(pl.len()).over("group", "origin")
        is_first = copies.select(pl.struct("group", copy=copy_in_file).is_first_distinct())
        repeated: Array = rows[~is_first.to_series().to_numpy()]
        return repeated

    def sorted(self, without: Array | None = None) -> SortedEvents:
        """Put the events in order.

        Args:
            without: The positions of events to leave out, as `repeats_across` gives them.

        Returns:
            The events, as a partition stores them.
        """
        if without is None:
            order = self._order
            subject_rank = self._subject_rank
        else:
            order = self._order[~np.isin(self._order, without)]
            subject_rank = self._subject_rank[order]
        table = _take(self._events.select(_COLUMNS_BUT_CODE), order)
        code = pa.DictionaryArray.from_arrays(
            arrow_view(self._code_rank[order]), self._codes.to_arrow(), safe=False
        )
        counts = np.bincount(subject_rank, minlength=len(self._subjects))
        subjects = pl.DataFrame({"subject_id": self._subjects, "events": counts})
        return SortedEvents(table.add_column(2, "code", code), subjects)


def _take(events: pl.DataFrame, order: Array) -> pa.Table:
    """Many sources have no text or no known time, and a column of nulls needs no reordering."""
    to_reorder = [column.name for column in events if column.count() or column.name == "subject_id"]
    reordered = events.select(to_reorder).rechunk()[order].to_arrow()
    columns = {}
    for field in events.clear().to_arrow().schema:
        if field.name in to_reorder:
            columns[field.name] = reordered[field.name]
        else:
            columns[field.name] = pa.nulls(len(order), field.type)
    return pa.table(columns)


def _ranks(values: pl.Series) -> tuple[pl.Series, Array]:
    """The distinct values in order, and each value's position among them. Null is -1."""
    if values.null_count() == len(values):
        dtype = pl.String if values.dtype == pl.Categorical else values.dtype
        return pl.Series(dtype=dtype), np.full(len(values), -1, np.int32)
    if values.dtype == pl.Categorical:
        distinct = values.unique().sort()
        numbers = distinct.to_physical().to_numpy()
        rank_of = np.empty(numbers.max() + 1, np.int32)
        rank_of[numbers] = np.arange(len(distinct))
        return distinct.cast(pl.String), rank_of[values.to_physical().to_numpy()]
    encoded = values.to_arrow().dictionary_encode()
    distinct = pl.Series(encoded.dictionary)
    order = distinct.arg_sort().to_numpy()
    rank_of = np.full(len(distinct) + 1, -1, np.int32)  # The last entry serves nulls.
    rank_of[order] = np.arange(len(distinct))
    return distinct.gather(order), rank_of[to_numpy_filled(encoded.indices, -1)]
