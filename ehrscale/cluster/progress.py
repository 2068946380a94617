"""How a run reports its progress: not at all, or as bars or lines on standard error."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich import progress
lazy from rich.console import Console

Advance = Callable[[], None]  # Counts one more task, or round of training, as done.

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Receives a run's progress. This base class shows none of it."""

    @contextmanager
    def step(self, label: str, total: int | None) -> Iterator[Advance]:
        """Report one step for the length of a `with` block.

        Args:
            label: What the step does, such as "reading events".
            total: How many tasks it has. None if that is not known beforehand.

        Yields:
            The function to call as each task is done.
        """
        yield lambda: None

    def check(self, *, now: bool = False) -> None:
        """Give a subclass the chance to stop the run, by raising.

        Args:
            now: Whether the answer must be fresh, as it must just before a run publishes.
                Other calls come many times a second, and a subclass may skip most of them.
        """


class Bars(Progress):
    """Draws a bar for each step on standard error."""

    @contextmanager
    def step(self, label: str, total: int | None) -> Iterator[Advance]:
        with progress.Progress(
            progress.TextColumn("{task.description:<22}", markup=False),
            progress.BarColumn(30),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            redirect_stdout=False,
            refresh_per_second=4,
        ) as bars:
            task = bars.add_task(label, total=total)
            yield lambda: bars.advance(task)
            # A step with no known total also ends with a full bar.
            done = bars.tasks[0].completed or 1
            bars.update(task, total=done, completed=done)


class Lines(Progress):
    """Prints a plain line on standard error now and then, and as each step ends, as for a log."""

    @contextmanager
    def step(self, label: str, total: int | None) -> Iterator[Advance]:
        started = time.monotonic()
        has_ended = threading.Event()
        done = 0

        def advance() -> None:
            nonlocal done
            done += 1

        def print_line(ending: str) -> None:
            count = f" {done:,}" if done or total else ""
            if total:
                count += f"/{total:,}"
            seconds = time.monotonic() - started
            print(f"{label}{count}: {ending} {seconds:.0f} s", file=sys.stderr, flush=True)

        def print_until_ended() -> None:
            while not has_ended.wait(_SECONDS_BETWEEN_LINES):
                print_line("running for")

        printer = threading.Thread(target=print_until_ended, daemon=True)
        printer.start()
        try:
            yield advance
        finally:
            has_ended.set()
            printer.join()
        print_line("done in")


def shown_progress() -> Progress:
    """Choose how to show progress.

    Returns:
        Bars in a terminal or a notebook, and lines anywhere else.
    """
    console = Console(stderr=True)
    return Bars() if console.is_interactive or console.is_jupyter else Lines()
