"""Where graphs run. The same graph serves this process's threads and a distributed cluster."""

import operator
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

import dask.threaded
from dask.system import CPU_COUNT
from dask.task_spec import DataNode, List, Task, TaskRef

from ehrscale.cluster.progress import Advance, Progress
from ehrscale.models.spec import Resources
from ehrscale.store.files import Files

Item = TypeVar("Item")
Result = TypeVar("Result")
Summary = TypeVar("Summary")
Key = tuple[str, int]
Graph = dict[Key, Any]
# Trains on some partitions with some resources, reports each round, and returns the model.
Member = Callable[[range, Resources, Advance], Result]

_MERGED_AT_ONCE = 8


class Cluster(ABC):
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def check(self, files: Files, sources: Sequence[str]) -> None:  # noqa: B027
        """Refuse a run that some worker could not take part in."""

    def call_at_once(self, function: Callable[[], Result]) -> Result:
        """A short call where the workers are, however busy they may be."""
        return function()

    def prepare(self, function: Callable[..., Result]) -> Callable[..., Result]:
        """A function as a worker is to run it."""
        return function

    def map(
        self, label: str | None, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Run one task per item. A step without a label shows no progress."""
        graph, keys = _mapping(label, self.prepare(function), items)
        return self._run(label, graph, keys, len(items))

    def call(self, label: str | None, function: Callable[[], Result]) -> Result:
        return self.map(label, operator.call, [function])[0]

    def map_and_merge(
        self,
        label: str | None,
        function: Callable[[Item], tuple[Result, Summary]],
        items: Sequence[Item],
        merge: Callable[[list[Summary]], Summary],
        finish: Callable[[Summary], Any],
    ) -> tuple[list[Result], Any]:
        """Each item's result, and `finish` of the merged summaries, which stay on the workers."""
        graph, pairs = _mapping(label, self.prepare(function), items)
        name = pairs[0][0]

        def add(prefix: str, step: Callable[..., Any], arguments: Sequence[Any]) -> list[Key]:
            keys = [(f"{prefix}-{name}", len(graph) + i) for i in range(len(arguments))]
            graph.update({key: Task(key, step, a) for key, a in zip(keys, arguments, strict=True)})
            return keys

        results = add("result", operator.itemgetter(0), [TaskRef(key) for key in pairs])
        level = add("summary", operator.itemgetter(1), [TaskRef(key) for key in pairs])
        while len(level) > 1:
            groups = [level[i : i + _MERGED_AT_ONCE] for i in range(0, len(level), _MERGED_AT_ONCE)]
            level = add("merge", merge, [List(*map(TaskRef, group)) for group in groups])
        last = add("finish", finish, [TaskRef(level[0])])
        *values, finished = self._run(label, graph, results + last, len(items))
        return values, finished

    def fan_out(
        self,
        label: str | None,
        load: Callable[[], Summary],
        function: Callable[[Summary, Item], Any],
        items: Sequence[Item],
        finish: Callable[[Summary, list[Any]], Result],
    ) -> Result:
        """`function` of what `load` gives, for each item, and then `finish`, all on the workers."""
        name = f"{label or 'step'}-{uuid.uuid4().hex}"
        loaded, last = (f"load-{name}", 0), (f"finish-{name}", 0)
        keys = [(name, position) for position in range(len(items))]
        graph: Graph = {
            key: Task(key, self.prepare(function), TaskRef(loaded), DataNode(None, item))
            for key, item in zip(keys, items, strict=True)
        }
        graph[loaded] = Task(loaded, self.prepare(load))
        graph[last] = Task(last, finish, TaskRef(loaded), List(*map(TaskRef, keys)))
        marks = [(f"done-{name}", position) for position in range(len(items))]
        graph |= {
            mark: Task(mark, bool, TaskRef(key)) for mark, key in zip(marks, keys, strict=True)
        }
        result: Result = self._run(label, graph, [*marks, last], len(items))[-1]
        return result

    def _run(self, label: str | None, graph: Graph, keys: list[Key], steps: int) -> list[Any]:
        if not keys:
            return []
        with self._step(label, steps) as advance:
            return self.compute(graph, keys, set(keys[:steps]), advance)

    def _step(self, label: str | None, total: int | None) -> AbstractContextManager[Advance]:
        return self.progress.step(label, total) if label else nullcontext(lambda: None)

    @abstractmethod
    def compute(
        self, graph: Graph, keys: list[Key], watched: set[Key], advance: Advance
    ) -> list[Any]:
        """The values of `keys`. Calls `advance` as each of the watched ones is done."""

    @abstractmethod
    def train(self, label: str | None, member: Member[Result], partitions: int) -> Result:
        """Run a training job, as one member or as a collective of several."""


class Threads(Cluster):
    """Dask's threaded scheduler. Kernels release the GIL, and no port is opened."""

    def __init__(self, progress: Progress, workers: int | None = None) -> None:
        super().__init__(progress)
        self.workers: int = workers or CPU_COUNT

    def compute(
        self, graph: Graph, keys: list[Key], watched: set[Key], advance: Advance
    ) -> list[Any]:
        def done(key: Key, *_: object) -> None:
            if key in watched:
                advance()

        # Leaving the pool waits for running tasks, so none writes on after a failure.
        with ThreadPoolExecutor(self.workers) as pool:
            callbacks = [(None, None, None, done, None)]  # The fourth is called after each task.
            return list(dask.threaded.get(graph, keys, pool=pool, callbacks=callbacks))

    def train(self, label: str | None, member: Member[Result], partitions: int) -> Result:
        with self._step(f"{label} rounds" if label else None, None) as advance:
            return member(range(partitions), Resources(self.workers, memory_limit()), advance)


class Inline(Threads):
    """The thread that asks: for a task that runs whole stages by itself."""

    def __init__(self) -> None:
        super().__init__(Progress(), 1)

    def compute(
        self, graph: Graph, keys: list[Key], watched: set[Key], advance: Advance
    ) -> list[Any]:
        return list(dask.get(graph, keys, callbacks=[]))


def memory_limit() -> int:
    """That of this worker, or else of this container, SLURM job or machine."""
    from distributed import get_worker
    from distributed.system import MEMORY_LIMIT

    with suppress(ValueError):
        return int(get_worker().memory_manager.memory_limit or MEMORY_LIMIT)
    return int(MEMORY_LIMIT)


def _mapping(
    label: str | None, function: Callable[[Item], Any], items: Sequence[Item]
) -> tuple[Graph, list[Key]]:
    name = f"{(label or 'step').replace(' ', '_')}-{uuid.uuid4().hex}"
    # As a node of its own, the function and all that it holds travel once to each worker.
    shared = (f"function-{name}", 0)
    keys = [(name, position) for position in range(len(items))]
    graph: Graph = {shared: DataNode(shared, function)}
    for key, item in zip(keys, items, strict=True):
        graph[key] = Task(key, operator.call, TaskRef(shared), DataNode(None, item))
    return graph, keys
