"""When the layers of a cohort or a block are merged."""

from collections.abc import Sequence

_WEIGHT_OF_NEWER = 2
_SHARE_OF_BASE = 1 / 3


def first_layer_to_merge(sizes: Sequence[int]) -> int | None:
    """Choose the newest layers that are to become one.

    A layer is merged with all newer ones once they outweigh it twice over. So their number, and how
    often a row is copied, grow only as the logarithm of the number of runs. The base is merged
    sooner, since it would otherwise be mostly outdated.

    Args:
        sizes: The rows of each layer, from the base to the newest.

    Returns:
        The position of the oldest that is to be merged, or None if no merge is due.
    """
    for position, size in enumerate(sizes[:-1]):
        weight = _WEIGHT_OF_NEWER if position else _SHARE_OF_BASE
        if sum(sizes[position + 1 :]) >= weight * size:
            return position
    return None
