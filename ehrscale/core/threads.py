"""Threads for reading, which stay in this process whatever cluster runs the pipeline."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

from ehrscale.core.limits import cpu_limit


def in_threads[ItemT, ReturnedT](
    function: Callable[[ItemT], ReturnedT], items: Sequence[ItemT]
) -> list[ReturnedT]:
    """Call a function on each item, with a thread for each core.

    After an error, the calls that have begun are awaited and the others are cancelled.

    Args:
        function: It should release the GIL for most of its time.
        items: The argument of each call.

    Returns:
        The results, in the order of the items.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(cpu_limit()) as pool:
        return list(pool.map(function, items))


def read_ahead[ItemT](items: Generator[ItemT]) -> Generator[ItemT]:
    """Produce each item in a second thread, while the caller works on the one before.

    One task reads a whole file, so without this a source of one large file uses only one core.

    Args:
        items: A generator that never yields None. It is closed at the end.

    Yields:
        The same items, in order.
    """
    with closing(items), ThreadPoolExecutor(1) as pool:
        yield from islice(items, 2)  # A small file is not worth a thread.
        upcoming = pool.submit(next, items, None)
        while (item := upcoming.result()) is not None:
            upcoming = pool.submit(next, items, None)
            yield item
