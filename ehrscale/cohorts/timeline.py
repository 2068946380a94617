"""One partition's events, as a cohort asks about them.

Everything here is an array of integers. A subject is a position in `Timeline.ids`, and a time is
in microseconds, with ALWAYS before every real time and NEVER after.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from ehrscale.cohorts.moments import Moments
from ehrscale.cohorts.results import possible_values
from ehrscale.cohorts.selectors import Selector
from ehrscale.core.arrays import read_only, to_numpy_filled
from ehrscale.core.events import SortedEvents
from ehrscale.core.globs import matches, matches_expression
from ehrscale.core.revisions import REPLACED_AT, as_they_stood, latest_revisions
from ehrscale.core.schema import BIRTH_CODE, DEATH_CODE, OBSERVATION_END, OBSERVATION_START
from ehrscale.core.times import ALWAYS, DAY, earliest
from ehrscale.kernels.jit import Array
from ehrscale.kernels.runs import take
from ehrscale.kernels.tallies import NO_TIME
from ehrscale.kernels.timeline import NEVER, last_times, positions_of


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
        # A time zone moves the start by less than a day.
        is_known_at_start = (known > start - DAY) & (known < start + DAY)
        starts = np.where(ends_period & (known > ends), start, starts)
        starts = np.where(ends_period & is_known_at_start, known, starts)
    return starts


class Timeline:
    """One partition's events.

    No selection takes an event from before its subject's birth. Selections go by the latest
    revision of each event, which is what truly happened. A question about what was known at
    a prediction goes through `as_it_stood`.

    Attributes:
        ids: The ids of the subjects that have events, in order.
        codes: The partition's distinct codes.
        code: For each event, its code's position in `codes`.
        value: For each event, its number or NaN.
        partial_codes: The codes for which some times are only a month or a year.

    Example:
        deaths = timeline.select("MEDS_DEATH")
        is_dead = deaths.last_time(subject, prediction_time) > ALWAYS
    """

    def __init__(
        self,
        events: SortedEvents,
        descendants: Mapping[Selector, list[str]],
        partial_codes: Sequence[str] = (),
    ) -> None:
        """Prepare for questions.

        Args:
            events: The partition's events.
            descendants: The further codes of each selector that asks for its descendants.
            partial_codes: The codes for which some times are only a month or a year.
        """
        self.ids = events.ids
        self.codes = events.codes
        self.code = read_only(events["code"])
        self.value = events["numeric_value"]
        self.partial_codes = partial_codes
        self._descendants = descendants
        self._selected: dict[tuple[Selector, bool], Moments] = {}
        self._edges = events.edges
        self._time = events["time"]
        self._known_time = events["known_time"]
        self._replaced_at = events.columns.get(REPLACED_AT)
        self._texts = events.text
        self._events = events
        before_birth = latest_revisions(events).before_birth
        if self._replaced_at is not None:
            before_birth = np.flatnonzero(self._replaced_at == NEVER)[before_birth]
        # An enrolment "since 1900" is the exception: it still holds from the birth on.
        is_enrolment = (self.codes == OBSERVATION_START).to_numpy()[self.code[before_birth]]
        self._before_birth = before_birth[~is_enrolment]

    def subjects_of(self, ids: pl.Series) -> Array:
        """Turn ids into the subjects that questions take.

        Args:
            ids: Ids of the same type as `self.ids`.

        Returns:
            The position of each in `self.ids`, or `len(self.ids)` for one that has no events.
        """
        position = self.ids.search_sorted(ids, "left").to_numpy().astype(np.int64)
        has_events = position < self.ids.search_sorted(ids, "right").to_numpy()
        return np.where(has_events, position, len(self.ids))

    def subjects_and_times(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Turn a cohort's rows into those that `as_it_stood` takes.

        Args:
            rows: `subject_id` and `prediction_time`.

        Returns:
            The `subject` and `time` of each.
        """
        time = to_numpy_filled(rows["prediction_time"], 0)
        return pl.DataFrame({"subject": self.subjects_of(rows["subject_id"]), "time": time})

    def as_it_stood[AnswerT: (pl.Series, pl.DataFrame)](
        self, rows: pl.DataFrame, question: Callable[[Timeline, pl.DataFrame], AnswerT]
    ) -> AnswerT:
        """Ask about the records as they stood at each row's time, before later revisions.

        Args:
            rows: `subject`, `time`, and whatever else the question needs.
            question: Gets a timeline and some of the rows, whose `subject` refers to that
                timeline, and answers for each. It must still pass over what is not yet known.

        Returns:
            The answers, in the order of the rows.
        """
        if self._replaced_at is None:
            return question(self, rows)
        answers, places = [], []
        for timeline, some in self._timelines_for(rows.with_row_index("_row")):
            answers.append(question(timeline, some))
            places.append(some["_row"])
        return pl.concat(answers)[pl.concat(places).arg_sort()]

    def select(self, selector: Selector | str, *, static: bool = False) -> Moments:
        """Choose events by code, text and value. Asking again costs little.

        Args:
            selector: A selector, or a code or glob.
            static: Whether to take static facts too.

        Returns:
            The events that certainly meet the selector.
        """
        selector = Selector(codes=selector) if isinstance(selector, str) else selector
        if (selector, static) not in self._selected:
            position = self._matching_code_and_text(selector, static)
            if selector.has_limits:
                position = position[selector.must_hold(*self.possible_values(position))]
            self._selected[selector, static] = self.at(position)
        return self._selected[selector, static]

    def born(self, subject: Array, moment: Array) -> Array:
        """Find each subject's time of birth.

        Args:
            subject: Each row's subject.
            moment: Each row's time.

        Returns:
            The time, or ALWAYS with no birth by then.
        """
        births = self.select(BIRTH_CODE)
        # A birth was known before it was first written down. Only a further one comes late.
        first_known = np.full(len(self.ids), NEVER)
        np.minimum.at(first_known, births.subject, births.known)
        is_first = births.known == first_known[births.subject]
        births = replace(births, known=np.where(is_first, births.time, births.known))
        latest = births.latest_known(subject, moment)
        return np.where(latest >= births.edges[subject], np.append(births.time, 0)[latest], ALWAYS)

    def undecided(self, selector: Selector) -> Moments:
        """Choose the results that may or may not meet a selector's limits.

        Args:
            selector: The events and the limits, such as `above: 5.5`.

        Returns:
            The events whose result is a bound or a range that leaves it open, such as `>4`.
        """
        if not selector.has_limits:
            return self.at(np.empty(0, np.int64))
        position = self._matching_code_and_text(selector, static=False)
        least, greatest = self.possible_values(position)
        is_open = selector.may_hold(least, greatest) & ~selector.must_hold(least, greatest)
        return self.at(position[is_open])

    def with_codes(self, is_chosen: pl.Series) -> Moments:
        """Choose events by their code alone.

        Args:
            is_chosen: A boolean for each of `codes`.

        Returns:
            The events with those codes, static facts aside.
        """
        return self.at(self._positions(is_chosen, static=False))

    @cached_property
    def clinical(self) -> Moments:
        """All events but static facts, the birth, and the starts and ends of observation."""
        return self.with_codes(self._is_clinical_code)

    def last_clinical_time(self, subject: Array, *, counts_death: bool = True) -> Array:
        """Find when subjects were last seen. This is far quicker than choosing `clinical`.

        Args:
            subject: For each row, its subject's position.
            counts_death: Whether a death is such an event.

        Returns:
            The time of the subject's last clinical event, or ALWAYS if there is none.
        """
        is_counted = self._is_clinical_code & ((self.codes != DEATH_CODE) | counts_death)
        is_clinical = take(read_only(is_counted.to_numpy()), self.code.view(np.uint32))
        is_clinical[self._before_birth] = False
        if self._replaced_at is not None:
            is_clinical &= self._replaced_at == NEVER
        last = last_times(read_only(self._edges), read_only(self._time), is_clinical, ALWAYS)
        # Static facts sort before ALWAYS. The further entry serves subjects with no events.
        return np.asarray(np.append(np.maximum(last, ALWAYS), ALWAYS)[subject])

    def at(self, position: Array) -> Moments:
        """Choose events by their position.

        Args:
            position: Ascending positions among all of the partition's events.

        Returns:
            Those of the events that nothing replaces.
        """
        edges = np.append(np.searchsorted(position, self._edges), len(position))
        subject = np.repeat(np.arange(len(self.ids)), np.diff(edges[:-1]))
        time = np.maximum(self._time[position], ALWAYS)
        known = np.maximum(time, self._known_time[position])
        events = Moments(position, subject, time, known, edges)
        if self._replaced_at is None:
            return events
        return _latest(events, self._replaced_at[position] == NEVER)

    def straddles(self, selector: Selector | str, subject: Array, moment: Array) -> Array:
        """Test whether an event with only a month or a year may lie on either side of a moment.

        Args:
            selector: The events to look at.
            subject: Each row's subject.
            moment: Each row's time.

        Returns:
            For each row, whether such a period has begun by then, and its last day has not.
        """
        events = self.select(selector)
        is_partial_code = self.codes.is_in(list(self.partial_codes)).to_numpy()
        is_date = earliest(events.time) < events.time
        events = events.where(is_partial_code[self.code[events.position]] & is_date)
        if not len(events.time):
            return np.zeros(len(subject), bool)
        start = _period_starts(events.time, self._known_time[events.position])
        first_days = replace(events, time=start[np.lexsort((start, events.subject))])
        last_days = replace(events, time=earliest(events.time))
        return np.asarray(
            first_days.count_until(subject, moment) > last_days.count_until(subject, moment)
        )

    def texts(self, position: Array) -> pl.Series:
        """Look up the text values of some events.

        Args:
            position: Their positions among all of the partition's events.

        Returns:
            A text or a null for each.
        """
        if self._texts is None:
            return pl.Series(dtype=pl.String).clear(len(position))
        return self._texts.gather(position)

    def possible_values(self, position: Array) -> tuple[Array, Array]:
        """Find the range of values that some results allow, also those such as `>10` or `6-7`.

        Args:
            position: Their positions among all of the partition's events.

        Returns:
            The least and the greatest value of each, or NaN if it has none.
        """
        return possible_values(self.value[position], self.texts(position))

    @property
    def _is_clinical_code(self) -> pl.Series:
        return ~matches(self.codes, [BIRTH_CODE, OBSERVATION_START, OBSERVATION_END])

    def _timelines_for(self, rows: pl.DataFrame) -> Iterator[tuple[Timeline, pl.DataFrame]]:
        """Share rows out among timelines. This one serves all subjects that have no revisions."""
        revised = self._events.subject_at(np.flatnonzero(self._events[REPLACED_AT] < NEVER))
        is_revised = pl.col("subject").is_in(pl.Series(revised).implode())
        yield self, rows.filter(~is_revised)
        others = rows.filter(is_revised).sort("subject", "time")
        if others.is_empty():
            return
        others = others.with_columns(self.ids.gather(others["subject"]), prediction_time="time")
        for events, some in as_they_stood(self._events, others):
            earlier = Timeline(events, self._descendants, self.partial_codes)
            yield earlier, some.with_columns(subject=earlier.subjects_of(some["subject_id"]))

    def _matching_code_and_text(self, selector: Selector, static: bool) -> Array:
        is_chosen = matches(self.codes, [*selector.codes, *self._descendants.get(selector, [])])
        position = self._positions(is_chosen, static)
        if not selector.text:
            return position
        text = pl.lit(self.texts(position)).str.to_lowercase()
        has_text = matches_expression(text, [glob.lower() for glob in selector.text]).fill_null(
            False
        )
        return np.asarray(position[pl.select(has_text).to_series().to_numpy()])

    def _positions(self, is_chosen: pl.Series, static: bool) -> Array:
        position = positions_of(self.code, is_chosen.to_numpy(writable=True))
        if len(self._before_birth):
            position = np.setdiff1d(position, self._before_birth, assume_unique=True)
        return position if static else position[self._time[position] != NO_TIME]


def _latest(events: Moments, is_latest: Array) -> Moments:
    """Leave out the replaced revisions. An event is known since its first one with this time."""
    if is_latest.all():
        return events
    is_first = (np.diff(events.subject, prepend=-1) != 0) | (np.diff(events.time, prepend=0) != 0)
    of_replaced = np.where(is_latest, NEVER, events.known)
    first_known = np.minimum.reduceat(of_replaced, np.flatnonzero(is_first))[is_first.cumsum() - 1]
    return replace(events, known=np.minimum(events.known, first_known)).where(is_latest)
