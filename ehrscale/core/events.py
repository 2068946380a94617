"""Whole subjects' events in canonical order, as a partition holds them."""

from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa

from ehrscale.core import durations
from ehrscale.core.arrays import borrowed, filled
from ehrscale.core.globs import matches
from ehrscale.core.schema import BIRTH_CODE, EVENT_COLUMNS
from ehrscale.kernels.jit import Array
from ehrscale.kernels.ordering import order_by_subject
from ehrscale.kernels.windows import NO_TIME

_GRACE_BEFORE_BIRTH = durations.microseconds("366d")


@dataclass(frozen=True)
class SortedEvents:
    table: pa.Table  # `code` is a dictionary.
    subjects: pl.DataFrame  # `subject_id`, and its number of `events`, in the table's order.

    def before_birth(self) -> Array:
        """The positions of the events that lie over a year before their subject's birth.

        They have placeholder dates, such as 1900-01-01, and are no history. The year allows for
        births of which only the year or an age is known.
        """
        code = self.table["code"].combine_chunks()
        is_birth = matches(pl.Series(code.dictionary).cast(pl.String), [BIRTH_CODE]).to_numpy()
        if not is_birth.any():
            return np.empty(0, np.int64)
        time = filled(self.table["time"], NO_TIME)
        births = np.flatnonzero(is_birth[pl.Series(code.indices).to_numpy()] & (time != NO_TIME))
        edges = np.append(0, self.subjects["events"]).cumsum()
        subject, first = np.unique(np.searchsorted(edges, births, "right") - 1, return_index=True)
        births = births[first]
        # Static facts come first, so most births follow one, or begin their subject's events.
        is_preceded = (births > edges[subject]) & (time[births - 1] != NO_TIME)
        starts, births = edges[subject[is_preceded]], births[is_preceded]
        counts = births - starts
        earlier = np.repeat(births - counts.cumsum(), counts) + np.arange(counts.sum())
        cut = np.repeat(time[births] - _GRACE_BEFORE_BIRTH, counts)
        return np.asarray(earlier[(time[earlier] != NO_TIME) & (time[earlier] < cut)])


class EventSorter:
    """Orders events by all their fields, so that no sum depends on the order of a source."""

    def __init__(self, events: pl.DataFrame) -> None:
        self._events = events
        self._subjects, self._subject = _ranks(events["subject_id"])
        self._codes, self._code = _ranks(events["code"])
        time = filled(events["time"], NO_TIME)
        value = events["numeric_value"].to_numpy().view(np.uint32)
        tiebreak = np.empty(0, np.int64)
        if events["text_value"].count() or events["known_time"].count():
            text, known_time = (_ranks(events[name])[1] for name in ("text_value", "known_time"))
            tiebreak = (text.astype(np.int64) << 32) + known_time
        for column in (time, value):  # Numba compiles again for a writable array.
            column.setflags(write=False)
        self._order, self._repeats = order_by_subject(
            self._subject, len(self._subjects), time, self._code, value, tiebreak
        )

    def repeats_across(self, origin: Array) -> Array:
        """The rows that a lower origin has too.

        A row may repeat within one file. The second copy in a file matches only a second
        copy in another.
        """
        if not len(origin) or origin.min() == origin.max():
            return np.empty(0, np.int64)
        in_run = self._repeats | np.append(self._repeats[1:], False)
        rows = self._order[in_run]
        run = np.cumsum(~self._repeats[in_run])
        rows = rows[np.lexsort((origin[rows], run))]
        runs = pl.DataFrame({"run": run, "origin": origin[rows]})
        copy = pl.int_range(pl.len()).over("run", "origin")
        is_first = runs.select(pl.struct("run", copy=copy).is_first_distinct()).to_series()
        repeated: Array = rows[~is_first.to_numpy()]
        return repeated

    def sorted(self, without: Array | None = None) -> SortedEvents:
        order = self._order if without is None else self._order[~np.isin(self._order, without)]
        plain = self._events.select("subject_id", *(n for n in EVENT_COLUMNS if n != "code"))
        # Many sources have no text or no known time, and nulls need no moving.
        filled_in = plain.select(c.name for c in plain if c.count() or c.name == "subject_id")
        moved = filled_in.rechunk()[order].to_arrow()
        table = pa.table(
            {
                field.name: moved[field.name]
                if field.name in filled_in
                else pa.nulls(len(order), field.type)
                for field in plain.clear().to_arrow().schema
            }
        )
        code = pa.DictionaryArray.from_arrays(
            borrowed(self._code[order]), self._codes.to_arrow(), safe=False
        )
        kept = self._subject if without is None else self._subject[order]
        counts = np.bincount(kept, minlength=len(self._subjects))
        subjects = pl.DataFrame({"subject_id": self._subjects, "events": counts})
        return SortedEvents(table.add_column(2, "code", code), subjects)


def _ranks(values: pl.Series) -> tuple[pl.Series, Array]:
    """The distinct values in order, and each value's place among them. Null is -1."""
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
    rank_of = np.full(len(distinct) + 1, -1, np.int32)
    rank_of[order] = np.arange(len(distinct))
    return distinct.gather(order), rank_of[filled(encoded.indices, -1)]
