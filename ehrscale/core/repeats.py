"""Repeats: events that two files both have, as overlapping exports do."""

import numpy as np
import polars as pl

from ehrscale.core.events import SortedEvents
from ehrscale.kernels.jit import Array
from ehrscale.kernels.revisions import NO_KEY


def find_repeats(events: SortedEvents) -> Array:
    """Find the events that an earlier file has too.

    An event may rightly repeat within one file. So its second copy in a file matches only a second
    copy in another. An event with a key is never a repeat: its copy is a revision.

    Args:
        events: With their texts, and each one's `origin` and `file_number`.

    Returns:
        The positions of the later files' copies.
    """
    equals_next = np.ones(max(len(events) - 1, 0), bool)
    for column in (events["time"], events["code"], events["numeric_value"].view(np.uint32)):
        equals_next &= column[1:] == column[:-1]
    firsts = np.flatnonzero(equals_next)
    positions: Array = np.union1d(firsts, firsts + 1)
    positions = positions[events["key"][positions] == NO_KEY]
    if not len(positions):
        return np.empty(0, np.int64)
    contents = events.to_frame(positions)
    file = ["origin", "file_number"]
    copies = contents.with_columns(
        position=positions, **{name: events[name][positions] for name in file}
    ).sort(file, maintain_order=True)
    copy_in_file = pl.int_range(pl.len()).over(*contents.columns, *file)
    is_first = pl.struct(*contents.columns, copy=copy_in_file).is_first_distinct()
    return copies.filter(~is_first)["position"].to_numpy()
