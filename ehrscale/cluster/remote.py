"""A `dask.distributed` cluster."""

import asyncio
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dask.utils import key_split
from distributed import Client, Future, KilledWorker, Worker, WorkerPlugin, as_completed
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from ehrscale.cluster import collective, preflight
from ehrscale.cluster.base import Cluster, Graph, Key, Member, Result
from ehrscale.cluster.progress import Advance, Progress
from ehrscale.core import plugins
from ehrscale.core.errors import ClusterError, ClusterLostError, SpecError
from ehrscale.core.source_code import PLUGIN_SOURCES
from ehrscale.store.files import TEMPORARY, Files

SECONDS_FOR_A_WORKER = 60
_TRAINING_ATTEMPTS = 4


@dataclass
class _Plugin(WorkerPlugin):
    """A user's file, which Dask also gives to the workers that join later."""

    name: str
    source: bytes
    idempotent = True

    def setup(self, worker: Worker | None = None) -> None:
        if self.name not in PLUGIN_SOURCES:
            folder = tempfile.mkdtemp(dir=worker.local_directory if worker else None)
            (path := Path(folder, "plugin.py")).write_bytes(self.source)
            plugins.load_plugin(path)


class Remote(Cluster):
    def __init__(self, progress: Progress, client: Client) -> None:
        super().__init__(progress)
        self.client = client
        self._needs: preflight.Needs | None = None

    def check(self, files: Files, sources: Sequence[str]) -> None:
        probe = f"{TEMPORARY}/{uuid.uuid4().hex}"
        self._needs = needs = preflight.Needs(preflight.build(), files.url, sources)
        with self._explained():
            self._workers(patience=SECONDS_FOR_A_WORKER)
            files.replace(probe, b"probe")
            try:
                answers = self.client.run(
                    _in_thread, partial(needs.fault, probe), on_error="return"
                )
            finally:
                files.delete([probe])
            if any(isinstance(answer, OSError) for answer in answers.values()):
                time.sleep(2)  # A worker that has just died is no fault, once that is known.
            faults = {f"The worker {a}": answers[a] for a in self._workers() if a in answers}
            try:
                faults["The scheduler"] = self.client.run_on_scheduler(
                    preflight.mismatch, needs.build
                )
            except (ImportError, AttributeError) as error:
                faults["The scheduler"] = error
        lines = [
            f"  {who} {fault if isinstance(fault, str) else f'did not answer: {fault!r}'}"
            for who, fault in faults.items()
            if fault
        ]
        if lines:
            raise ClusterError(
                "\n".join(["This cluster cannot run the pipeline:", *lines])
                + "\nCheck the paths, which every worker must reach as they are written, and "
                "that the same ehrscale is installed everywhere."
            )
        for name, source in list(PLUGIN_SOURCES.items()):
            self._send(_Plugin(name, source))

    def _send(self, plugin: "_Plugin") -> None:
        try:
            self.client.run_on_scheduler(plugin.setup)
            self.client.register_plugin(plugin)
        except SpecError as error:
            raise ClusterError(f"On the cluster: {error}") from None

    def call_at_once(self, function: Callable[[], Result]) -> Result:
        with self._explained():
            for worker in (workers := self._workers()):
                with suppress(OSError):  # That worker has just gone.
                    result: Result = self.client.run(_in_thread, function, workers=[worker])[worker]
                    return result
        raise ClusterError(f"No worker answers: {', '.join(workers[:5])}. Check their logs.")

    def prepare(self, function: Callable[..., Result]) -> Callable[..., Result]:
        return preflight.Checked(function, self._needs) if self._needs else function

    def compute(
        self, graph: Graph, keys: list[Key], watched: set[Key], advance: Advance
    ) -> list[Any]:
        with self._explained():
            futures = self.client.get(graph, keys, sync=False)
            return self._results(futures, lambda f: advance() if f.key in watched else None)

    def train(self, label: str | None, member: Member[Result], partitions: int) -> Result:
        """A collective cannot go on without one of its members, so it then starts again."""
        with self._step(label, None), self._explained():
            for _ in range(_TRAINING_ATTEMPTS):
                self._workers()
                try:
                    with collective.start(self.client, self.prepare(member), partitions) as team:
                        result: Result = self._results(team.futures, on_wait=team.check)[0]
                        return result
                except collective.BrokenTeamError as error:
                    cause = str(error)
                    time.sleep(1)  # For the scheduler to notice who is gone.
        raise ClusterError(
            f"Training broke off {_TRAINING_ATTEMPTS} times, last because {cause}. Check the "
            "workers' memory and logs, and that they can reach each other on any port."
        )

    def _results(
        self,
        futures: list[Future[Any]],
        on_done: Callable[[Future[Any]], None] = lambda _: None,
        on_wait: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        waiting = as_completed(futures, loop=self.client.loop)
        try:
            while not waiting.is_empty():
                time.sleep(0.01)
                self.progress.check()
                for future in waiting.next_batch(block=False):
                    if future.status in ("error", "cancelled"):
                        future.result()
                    on_done(future)
                on_wait()
            return list(self.client.gather(futures))
        finally:
            if self.client.status == "running":
                self.client.cancel(futures)

    def _workers(self, patience: float = float("inf")) -> list[str]:
        deadline = time.monotonic() + patience
        while not (workers := sorted(self.client.nthreads())):
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The cluster has had no worker for {patience:.0f} seconds. Start one, or "
                    "wait until the queue grants one."
                )
            self.progress.check()
            time.sleep(0.2)
        return workers

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise ClusterError(
                f"Workers died each time they ran '{key_split(error.task)}', last "
                f"{error.last_worker.address}. They most likely ran out of memory: give each "
                "thread 2 GB, or raise `partitions`."
            ) from None
        except (CancelledError, CommClosedError, ClosedClientError):
            raise ClusterLostError(
                "The connection to the scheduler was lost. Run the pipeline again: it resumes "
                "from its finished parts."
            ) from None


async def _in_thread(function: Callable[[], Result]) -> Result:
    """Beside a worker's tasks, and off the event loop that keeps it alive."""
    return await asyncio.to_thread(function)
