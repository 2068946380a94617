"""The shapes of Dask graph that stages run, and the schedulers within this process.

The same graph serves this process's threads and a distributed cluster (`remote.py`).
"""

import operator
import sys
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import dask.threaded
from dask.task_spec import DataNode, List, Task, TaskRef
lazy from distributed import Worker, get_worker

from ehrscale.cluster.progress import Advance, Progress
from ehrscale.core.limits import cpu_limit, memory_limit
from ehrscale.models.training import Resources
from ehrscale.store.files import Files

Key = tuple[str, int]
Graph = dict[Key, Any]
# One member of a training job. It gets the numbers of its partitions, the resources that it may
# use, and a function to call after each round. It returns the model.
type Member[ResultT] = Callable[[range, Resources, Advance], ResultT]

_MERGED_AT_ONCE = 8


class Cluster(ABC):
    """Somewhere to run tasks. Each method that takes a `label` is one step, and waits for it.

    Attributes:
        progress: Where steps with a label are reported.
    """

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def check(self, files: Files, sources: Sequence[str]) -> None:  # noqa: B027
        """Refuse a run that some worker could not take part in.

        Args:
            files: The store, which every worker must be able to read and write.
            sources: The paths that every worker must be able to reach.

        Raises:
            ClusterError: If a worker lacks one of these, or has other code than the client.
        """

    def call_without_queueing[ResultT](self, function: Callable[[], ResultT]) -> ResultT:
        """Make a short call where the workers are, without waiting for a free task slot.

        Args:
            function: It runs beside the workers' tasks, so it must need little memory.

        Returns:
            What the function returns.
        """
        return function()

    def tell_workers(self, function: Callable[[], object]) -> None:
        """Make a short call in every process that runs tasks. One that does not answer is spared.

        Args:
            function: What it gives is ignored.
        """
        function()

    def map[ItemT, ResultT](
        self, label: str | None, function: Callable[[ItemT], ResultT], items: Sequence[ItemT]
    ) -> list[ResultT]:
        """Run one task for each item.

        Args:
            label: What progress shows for the step. None shows nothing.
            function: The task. It is sent once to each worker, with all that it holds.
            items: One argument for each task, often a partition.

        Returns:
            The results, in the order of the items.
        """
        graph, keys = _map_graph(_unique_name(label), self._guarded(function), items)
        return self._run(label, graph, counted=keys)

    def call[ResultT](self, label: str | None, function: Callable[[], ResultT]) -> ResultT:
        """Run one task on a worker.

        Args:
            label: What progress shows for the step. None shows nothing.
            function: The task.

        Returns:
            What the function returns.
        """
        return self.map(label, operator.call, [function])[0]

    def map_and_merge[ItemT, ResultT, SummaryT](
        self,
        label: str | None,
        function: Callable[[ItemT], tuple[ResultT, SummaryT]],
        items: Sequence[ItemT],
        merge: Callable[[list[SummaryT]], SummaryT],
        finish: Callable[[SummaryT], Any],
    ) -> tuple[list[ResultT], Any]:
        """Run one task for each item, and reduce their summaries in a tree on the workers.

        Args:
            label: What progress shows for the step. None shows nothing.
            function: Gives an item's result, which comes back here, and its summary, which
                stays on the workers and so may be large.
            items: One argument for each task. There must be at least one.
            merge: Makes one summary of a few neighbouring ones, which it gets in order. It is
                not called if there is only one item.
            finish: Turns the summary of all items into something small enough to come back.

        Returns:
            The results in the order of the items, and what `finish` returns.
        """
        name = _unique_name(label)
        graph, pairs = _map_graph(name, self._guarded(function), items)

        def add_tasks(role: str, task: Callable[..., Any], arguments: Sequence[Any]) -> list[Key]:
            keys = [(f"{role}-{name}", len(graph) + i) for i in range(len(arguments))]
            for key, argument in zip(keys, arguments, strict=True):
                graph[key] = Task(key, task, argument)
            return keys

        results = add_tasks("result", operator.itemgetter(0), [TaskRef(key) for key in pairs])
        summaries = add_tasks("summary", operator.itemgetter(1), [TaskRef(key) for key in pairs])
        while len(summaries) > 1:
            starts = range(0, len(summaries), _MERGED_AT_ONCE)
            groups = [_list_of(summaries[start : start + _MERGED_AT_ONCE]) for start in starts]
            summaries = add_tasks("merge", merge, groups)
        final = add_tasks("finish", finish, [TaskRef(summaries[0])])
        *values, finished = self._run(label, graph, counted=results, uncounted=final)
        return values, finished

    def fan_out[SharedT, ItemT, ResultT](
        self,
        label: str | None,
        load: Callable[[], SharedT],
        function: Callable[[SharedT, ItemT], Any],
        items: Sequence[ItemT],
        finish: Callable[[SharedT, list[Any]], ResultT],
    ) -> ResultT:
        """Load some data once, run a task on it for each item, and combine their results.

        Args:
            label: What progress shows for the step. None shows nothing.
            load: Gives the data that the tasks share.
            function: Gets that data and one item.
            items: One for each task.
            finish: Gets that data, and the tasks' results in the order of the items.

        Returns:
            What `finish` returns. All else stays on the workers.
        """
        name = _unique_name(label)
        shared = (f"load-{name}", 0)
        graph: Graph = {shared: Task(shared, self._guarded(load))}
        results, signals = [], []
        for position, item in enumerate(items):
            key = (name, position)
            graph[key] = Task(key, self._guarded(function), TaskRef(shared), DataNode(None, item))
            results.append(key)
            # Progress counts an empty task after each real one, so that no result comes back.
            signal = (f"done-{name}", position)
            graph[signal] = Task(signal, _discard, TaskRef(key))
            signals.append(signal)
        final = (f"finish-{name}", 0)
        graph[final] = Task(final, finish, TaskRef(shared), _list_of(results))
        finished: ResultT = self._run(label, graph, counted=signals, uncounted=[final])[-1]
        return finished

    @abstractmethod
    def train[ResultT](
        self, label: str | None, member: Member[ResultT], partitions: int
    ) -> ResultT:
        """Run a training job, as one member or as a collective of several.

        Args:
            label: What progress shows for the step. None shows nothing.
            member: Trains on its share of the partitions.
            partitions: How many there are to share out.

        Returns:
            The first member's model. All members of a collective end with the same one.
        """

    @abstractmethod
    def _compute(
        self, graph: Graph, keys: list[Key], counted: set[Key], advance: Advance
    ) -> list[Any]:
        """Compute the values of `keys`, and call `advance` as each counted one is done."""

    def _guarded[ResultT](self, function: Callable[..., ResultT]) -> Callable[..., ResultT]:
        """Wrap a task in whatever a worker must check before it runs one."""
        return function

    def _run(
        self, label: str | None, graph: Graph, counted: list[Key], uncounted: Sequence[Key] = ()
    ) -> list[Any]:
        """Compute the keys that progress counts and then the others, as one step."""
        keys = [*counted, *uncounted]
        if not keys:
            return []
        with self._step(label, len(counted)) as advance:
            return self._compute(graph, keys, set(counted), advance)

    def _step(self, label: str | None, total: int | None) -> AbstractContextManager[Advance]:
        if label is None:
            return nullcontext(lambda: None)
        return self.progress.step(label, total)


class Threads(Cluster):
    """Dask's threaded scheduler. Kernels release the GIL, and no port is opened.

    Attributes:
        workers: The number of threads: by default, one for each core that this process may use.
    """

    def __init__(self, progress: Progress, workers: int | None = None) -> None:
        super().__init__(progress)
        self.workers: int = workers or cpu_limit()

    def train[ResultT](
        self, label: str | None, member: Member[ResultT], partitions: int
    ) -> ResultT:
        with self._step(f"{label} rounds" if label else None, None) as advance:
            return member(range(partitions), Resources(self.workers, memory_limit()), advance)

    def _compute(
        self, graph: Graph, keys: list[Key], counted: set[Key], advance: Advance
    ) -> list[Any]:
        def after_task(key: Key, *_: object) -> None:
            if key in counted:
                advance()

        # Dask takes its hooks as a tuple: start, start_state, pretask, posttask and finish.
        hooks = (None, None, None, after_task, None)
        # Leaving the pool waits for running tasks, so none goes on writing after a failure.
        with ThreadPoolExecutor(self.workers) as pool:
            return list(dask.threaded.get(graph, keys, pool=pool, callbacks=[hooks]))


class Inline(Threads):
    """Runs tasks one by one in the calling thread, for a task that runs whole stages itself."""

    def __init__(self) -> None:
        super().__init__(Progress(), workers=1)

    def _compute(
        self, graph: Graph, keys: list[Key], counted: set[Key], advance: Advance
    ) -> list[Any]:
        return list(dask.get(graph, keys, callbacks=[]))


def memory_for_this_task() -> int:
    """Find how much memory the calling process may use, whether or not it is a worker.

    Returns:
        The limit in bytes.
    """
    if "distributed" in sys.modules:  # Importing it takes longer than a small job does.
        with suppress(ValueError):  # This is no task of a distributed cluster.
            return memory_of(get_worker())
    return memory_limit()


def memory_of(worker: Worker) -> int:
    """Find how much memory a worker may use.

    Args:
        worker: One that runs in this process.

    Returns:
        In bytes, the lesser of Dask's limit and that of the process.
    """
    return min(int(worker.memory_manager.memory_limit or memory_limit()), memory_limit())


def _unique_name(label: str | None) -> str:
    """Name a step's tasks. Dask would take tasks of two steps with one name for the same."""
    prefix = label.replace(" ", "_") if label else "step"
    return f"{prefix}-{uuid.uuid4().hex}"


def _map_graph[ItemT](
    name: str, function: Callable[[ItemT], Any], items: Sequence[ItemT]
) -> tuple[Graph, list[Key]]:
    """Build a graph that applies the function to each item, and list the keys of the results."""
    # As a node of its own, the function and all that it holds travel once to each worker.
    shared = (f"function-{name}", 0)
    keys = [(name, position) for position in range(len(items))]
    graph: Graph = {shared: DataNode(shared, function)}
    for key, item in zip(keys, items, strict=True):
        graph[key] = Task(key, operator.call, TaskRef(shared), DataNode(None, item))
    return graph, keys


def _list_of(keys: Sequence[Key]) -> List:
    return List(*map(TaskRef, keys))


def _discard(result: object) -> None:
    """Depend on a result without passing it on."""
