"""Progress bars on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

Advance = Callable[[], None]


class Progress:
    """Shows nothing."""

    @contextmanager
    def step(self, label: str, total: int | None) -> Iterator[Advance]:
        yield lambda: None

    def check(self, *, now: bool = False) -> None:
        """Called often while a run waits, and `now` before it publishes. It may raise."""


class Bars(Progress):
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
            done = bars.tasks[0].completed or 1
            bars.update(task, total=done, completed=done)
