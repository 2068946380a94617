"""A selection of a partition's events, and the questions about time that it answers.

A question gives a subject and a time for each of its rows, and gets an answer for each.
"""

from dataclasses import dataclass

import numpy as np

from ehrscale.core.times import ALWAYS
from ehrscale.kernels.jit import Array
from ehrscale.kernels.timeline import NEVER, enough_known, positions_after


@dataclass(frozen=True)
class Moments:
    """Some of a partition's events, in order of subject and time.

    Attributes:
        position: Each event's position among all of the partition's events.
        subject: Its subject.
        time: When it happened, or ALWAYS for a static fact.
        known: When it was known, which is never before its time.
        edges: Subject s has the indices from `edges[s]` up to `edges[s + 1]` in these arrays. One
            more subject, with no events, stands for any that the partition lacks.
    """

    position: Array
    subject: Array
    time: Array
    known: Array
    edges: Array

    def after(self, subject: Array, moment: Array) -> Array:
        """Find each subject's first event after a moment.

        Args:
            subject: Each row's subject.
            moment: Each row's time. An event at that very time is not after it.

        Returns:
            The event's index in these arrays, or `edges[subject + 1]` if there is none.
        """
        return positions_after(self.edges, self.time, subject, moment)

    def next_time(self, subject: Array, moment: Array) -> Array:
        """Find the time of each subject's first event after a moment.

        Args:
            subject: Each row's subject.
            moment: Each row's time. An event at that very time is not after it.

        Returns:
            The time, or NEVER if there is no such event.
        """
        index = self.after(subject, moment)
        return np.where(index < self.edges[subject + 1], np.append(self.time, 0)[index], NEVER)

    def last_time(self, subject: Array, moment: Array) -> Array:
        """Find the time of each subject's last event up to a moment.

        Args:
            subject: Each row's subject.
            moment: Each row's time. An event at that very time counts.

        Returns:
            The time, or ALWAYS if there is no such event.
        """
        index = self.after(subject, moment) - 1
        return np.where(index >= self.edges[subject], np.append(self.time, 0)[index], ALWAYS)

    def first_ever(self, subject: Array) -> Array:
        """Find the time of each subject's first event, static facts aside.

        Args:
            subject: Each row's subject.

        Returns:
            The time, or NEVER if there is no such event.
        """
        return self.next_time(subject, np.full(len(subject), ALWAYS))

    def last_ever(self, subject: Array) -> Array:
        """Find the time of each subject's last event.

        Args:
            subject: Each row's subject.

        Returns:
            The time, or ALWAYS if there is no such event.
        """
        return self.last_time(subject, np.full(len(subject), NEVER))

    def count(self, subject: Array, after: Array, until: Array) -> Array:
        """Count each subject's events in a window, whenever they were known.

        Args:
            subject: Each row's subject.
            after: The window's start, which is left out.
            until: Its end, which is included.

        Returns:
            The counts, with 0 for a window that ends before it starts.
        """
        return np.asarray(self.after(subject, until) - self.after(subject, after)).clip(0)

    def count_until(self, subject: Array, until: Array) -> Array:
        """Count each subject's events up to a moment, whenever they were known.

        Args:
            subject: Each row's subject.
            until: Each row's time. An event at that very time counts.

        Returns:
            The counts, static facts included.
        """
        return np.asarray(self.after(subject, until) - self.edges[subject])

    def has_known(self, subject: Array, after: Array, until: Array, needed: int) -> Array:
        """Test whether enough events lie in a window and are known by its end.

        Args:
            subject: Each row's subject.
            after: The window's start, which is left out.
            until: Its end, which is included.
            needed: How many are enough.

        Returns:
            A boolean for each row.
        """
        first, stop = self.after(subject, after), self.after(subject, until)
        return enough_known(self.known, first, stop, until, needed)

    def latest_known(self, subject: Array, moment: Array) -> Array:
        """Find each subject's latest event among those that are known by a moment.

        Args:
            subject: Each row's subject.
            moment: Each row's time.

        Returns:
            The event's index in these arrays, or `edges[subject] - 1` if there is none.
        """
        index = self.after(subject, moment) - 1
        first = self.edges[subject]
        # A row steps back through its subject's events for as long as they are not yet known.
        searching = np.flatnonzero(index >= first)
        while len(searching):
            searching = searching[self.known[index[searching]] > moment[searching]]
            index[searching] -= 1
            searching = searching[index[searching] >= first[searching]]
        return index

    def first_known_time(self, subject: Array, moment: Array) -> Array:
        """Find the time of each subject's first event among those that are known by a moment.

        Args:
            subject: Each row's subject.
            moment: Each row's time.

        Returns:
            The time, or NEVER if no event is known by then.
        """
        index = self.edges[subject]
        stop = self.after(subject, moment)
        searching = np.flatnonzero(index < stop)
        while len(searching):
            searching = searching[self.known[index[searching]] > moment[searching]]
            index[searching] += 1
            searching = searching[index[searching] < stop[searching]]
        return np.where(index < stop, np.append(self.time, 0)[index], NEVER)

    def where(self, is_kept: Array) -> Moments:
        """Keep some of the events.

        Args:
            is_kept: A boolean for each event.

        Returns:
            Those for which it is true.
        """
        kept = np.flatnonzero(is_kept)
        return Moments(
            position=self.position[kept],
            subject=self.subject[kept],
            time=self.time[kept],
            known=self.known[kept],
            edges=np.searchsorted(kept, self.edges),
        )
