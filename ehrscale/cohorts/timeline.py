"""One partition's events, as a cohort asks about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from ehrscale.cohorts.results import possible_values
from ehrscale.cohorts.selectors import Selector
from ehrscale.core import durations
from ehrscale.core.arrays import filled
from ehrscale.core.events import SortedEvents
from ehrscale.core.globs import matches, matching
from ehrscale.core.schema import BIRTH_CODE, OBSERVATION_END, OBSERVATION_START
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER, enough_known, positions_after, positions_of
from ehrscale.kernels.windows import NO_TIME

ALWAYS = -NEVER
DAY, _QUARTER_HOUR = durations.microseconds("1d"), durations.microseconds("15min")


def earliest(times: Array) -> Array:
    """When events may have happened at the soonest. A date is stored as its last microsecond."""
    return np.where((times + 1) % _QUARTER_HOUR == 0, times + 1 - DAY, times)


def _period_starts(ends: Array, known: Array) -> Array:
    """Where the days, months or years that have these last microseconds begin.

    Ingest keeps a month's or a year's start as its `known_time`. An event that was recorded later
    has no room for that, and is taken for the longest period that ends with it.
    """
    starts = last_day = earliest(ends)
    noon = (last_day + DAY // 2).astype("datetime64[us]")
    for unit in ("M", "Y"):
        period = noon.astype(f"datetime64[{unit}]")
        ends_period = (noon + np.timedelta64(1, "D")).astype(period.dtype) > period
        start = period.astype("datetime64[us]").astype(np.int64)
        is_marked = (known > start - DAY) & (known < start + DAY)  # A zone moves it.
        starts = np.where(ends_period & (known > ends), start, starts)
        starts = np.where(ends_period & is_marked, known, starts)
    return starts


@dataclass(frozen=True)
class Moments:
    """Some events, in order of subject and time. A question gives a subject for each row."""

    position: Array  # Among all events.
    subject: Array
    time: Array  # ALWAYS for a static fact.
    known: Array
    edges: Array

    def after(self, subject: Array, moment: Array) -> Array:
        """The place of the first that is later. It may lie past the subject's own."""
        return positions_after(self.edges, self.time, subject, moment)

    def next_time(self, subject: Array, moment: Array) -> Array:
        place = self.after(subject, moment)
        return np.where(place < self.edges[subject + 1], np.append(self.time, 0)[place], NEVER)

    def last_time(self, subject: Array, moment: Array) -> Array:
        """The latest time at or before each moment."""
        place = self.after(subject, moment) - 1
        return np.where(place >= self.edges[subject], np.append(self.time, 0)[place], ALWAYS)

    def count(self, subject: Array, after: Array, until: Array) -> Array:
        return np.asarray(self.after(subject, until) - self.after(subject, after)).clip(0)

    def count_until(self, subject: Array, until: Array) -> Array:
        return np.asarray(self.after(subject, until) - self.edges[subject])

    def where(self, is_kept: Array) -> "Moments":
        kept = np.flatnonzero(is_kept)
        columns = self.position, self.subject, self.time, self.known
        position, subject, time, known = (column[kept] for column in columns)
        return Moments(position, subject, time, known, np.searchsorted(kept, self.edges))

    def latest_known(self, subject: Array, moment: Array) -> Array:
        """The place of the latest that is known by each moment, or one before the subject's own."""
        place, first = self.after(subject, moment) - 1, self.edges[subject]
        waiting = np.flatnonzero(place >= first)
        while len(waiting := waiting[self.known[place[waiting]] > moment[waiting]]):
            place[waiting] -= 1
            waiting = waiting[place[waiting] >= first[waiting]]
        return place

    def has_known(self, subject: Array, after: Array, until: Array, needed: int) -> Array:
        first, stop = self.after(subject, after), self.after(subject, until)
        return enough_known(self.known, first, stop, until, needed)


class Timeline:
    """It reads values and texts only if a question needs them."""

    def __init__(
        self,
        read: Callable[[list[str]], SortedEvents],
        descendants: Mapping[Selector, list[str]],
        partial_codes: Sequence[str] = (),
    ) -> None:
        """For the `partial_codes`, some times are only a month or a year."""
        self.partial_codes = partial_codes
        events = read(["time", "code", "known_time"])
        self._read, self._table, self._descendants = read, events.table, descendants
        self._selected: dict[tuple[Selector, bool], Moments] = {}
        self.ids = events.subjects["subject_id"]
        self._edges = np.append(0, events.subjects["events"]).cumsum()
        code = events.table["code"].combine_chunks()
        self.codes, self.code = pl.Series(code.dictionary), pl.Series(code.indices).to_numpy()
        self._time = filled(events.table["time"], NO_TIME)
        # An enrolment "since 1900" still holds from the birth on.
        unborn = events.before_birth()
        self._unborn = unborn[(self.codes != OBSERVATION_START).to_numpy()[self.code[unborn]]]

    @cached_property
    def value(self) -> Array:
        return pl.Series(self._read(["numeric_value"]).table[0]).to_numpy()

    def subjects_of(self, ids: pl.Series) -> Array:
        """Subjects by their place. One with no events comes after all others."""
        place = self.ids.search_sorted(ids, "left").to_numpy().astype(np.int64)
        is_there = place < self.ids.search_sorted(ids, "right").to_numpy()
        return np.where(is_there, place, len(self.ids))

    def chosen_codes(self, selector: Selector) -> pl.Series:
        return matches(self.codes, [*selector.codes, *self._descendants.get(selector, [])])

    def select(self, selector: Selector | str, *, static: bool = False) -> Moments:
        selector = Selector(codes=selector) if isinstance(selector, str) else selector
        if (selector, static) not in self._selected:
            self._selected[selector, static] = self._select(selector, static)
        return self._selected[selector, static]

    def _select(self, selector: Selector, static: bool) -> Moments:
        position = self._candidates(selector, static)
        if selector.has_limits:
            position = position[selector.must_hold(*self.possible_values(position))]
        return self.at(position)

    def spans(self, selector: Selector | str, subject: Array, moment: Array) -> Array:
        """Whether an event with only a month or a year may lie on either side of each moment."""
        events = self.select(selector)
        is_partial = self.codes.is_in(list(self.partial_codes)).to_numpy()[
            self.code[events.position]
        ]
        events = events.where(is_partial & (earliest(events.time) < events.time))
        if not len(events.time):
            return np.zeros(len(subject), bool)
        starts = _period_starts(events.time, self._known_time[events.position])
        begun = replace(events, time=starts[np.lexsort((starts, events.subject))])
        last_days = replace(events, time=earliest(events.time))
        return np.asarray(
            begun.count_until(subject, moment) > last_days.count_until(subject, moment)
        )

    def undecided(self, selector: Selector) -> Moments:
        """The results that are a bound, such as `>4`, and may or may not meet the limits."""
        if not selector.has_limits:
            return self.at(np.empty(0, np.int64))
        position = self._candidates(selector, static=False)
        ends = self.possible_values(position)
        return self.at(position[selector.may_hold(*ends) & ~selector.must_hold(*ends)])

    def possible_values(self, position: Array) -> tuple[Array, Array]:
        return possible_values(self.value[position], self.texts(position))

    def _candidates(self, selector: Selector, static: bool) -> Array:
        position = self._positions(self.chosen_codes(selector), static)
        if selector.text:
            globs, text = [glob.lower() for glob in selector.text], self.texts(position)
            is_chosen = pl.select(matching(pl.lit(text).str.to_lowercase(), globs).fill_null(False))
            position = position[is_chosen.to_series().to_numpy()]
        return position

    def with_codes(self, chosen: pl.Series) -> Moments:
        return self.at(self._positions(chosen, static=False))

    @cached_property
    def clinical(self) -> Moments:
        """All but static facts, the birth and the ends of observation."""
        return self.with_codes(
            ~matches(self.codes, [BIRTH_CODE, OBSERVATION_START, OBSERVATION_END])
        )

    def texts(self, position: Array) -> pl.Series:
        if self._texts is None:
            return pl.Series(dtype=pl.String).clear(len(position))
        return self._texts.gather(position)

    @cached_property
    def _texts(self) -> pl.Series | None:
        table = self._read(["text_value"]).table
        return pl.Series(table[0]) if table.num_columns else None

    def at(self, position: Array) -> Moments:
        edges = np.append(np.searchsorted(position, self._edges), len(position))
        subject = np.repeat(np.arange(len(self.ids)), np.diff(edges[:-1]))
        known = time = np.maximum(self._time[position], ALWAYS)
        if "known_time" in self._table.column_names:
            known = np.maximum(time, self._known_time[position])
        return Moments(position, subject, time, known, edges)

    @cached_property
    def _known_time(self) -> Array:
        if "known_time" not in self._table.column_names:
            return np.full(len(self._time), NO_TIME)
        return filled(self._table["known_time"], NO_TIME)

    def _positions(self, chosen: pl.Series, static: bool) -> Array:
        position = positions_of(self.code, chosen.to_numpy(writable=True))
        if len(self._unborn):
            position = np.setdiff1d(position, self._unborn, assume_unique=True)
        return position if static else position[self._time[position] != NO_TIME]
