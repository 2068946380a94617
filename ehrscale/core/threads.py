"""Work that a reader does on its own machine."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import TypeVar

import dask

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map on Dask's threads, whatever client is the default."""
    if len(items) < 2:
        return [function(item) for item in items]
    # Tasks get positions, because Dask would search the items themselves for futures.
    task = dask.delayed(lambda position: function(items[position]), name="read")
    return list(dask.compute(*map(task, range(len(items))), scheduler="threads"))


def read_ahead(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """Make each item while the one before is used. One file is one task, and often all there is."""
    with closing(items), ThreadPoolExecutor(1) as pool:
        yield from islice(items, 2)  # A small file is not worth a thread.
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
