"""A `dask.distributed` cluster."""

import asyncio
import logging
import math
import tempfile
import time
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
from ehrscale.cluster.base import Cluster, Graph, Key, Member
from ehrscale.cluster.progress import Advance, Progress
from ehrscale.cluster.tls import isolate_tls_failures
from ehrscale.core import plugins
from ehrscale.core.errors import ClusterError, ClusterLostError, SpecError
from ehrscale.core.source_code import PLUGIN_SOURCES
from ehrscale.store.files import Files, temporary_path

_log = logging.getLogger(__name__)

_SECONDS_FOR_A_FIRST_WORKER = 60
_TRAINING_ATTEMPTS = 4


class Remote(Cluster):
    """A scheduler and its workers, any of which may come and go during a run.

    Attributes:
        client: The connection to the scheduler, which the caller opens and closes.
    """

    def __init__(self, progress: Progress, client: Client) -> None:
        super().__init__(progress)
        self.client = client
        self._requirements: preflight.WorkerRequirements | None = None

    def check(self, files: Files, sources: Sequence[str]) -> None:
        versions = preflight.installed_versions()
        self._requirements = preflight.WorkerRequirements(versions, files.url, sources)
        with _explaining_losses():
            self._isolate_tls_failures()
            answers = self._ask_workers(self._requirements, files)
            answers["The scheduler"] = self._ask_scheduler(versions)
        faults = []
        for who, answer in answers.items():
            if isinstance(answer, str):
                faults.append(f"  {who} {answer}")
            elif answer is not None:
                faults.append(f"  {who} did not answer: {answer!r}")
        if faults:
            raise ClusterError(
                "\n".join(["This cluster cannot run the pipeline:", *faults])
                + "\nCheck the paths, which every worker must reach as they are written, and "
                "that the same ehrscale is installed everywhere."
            )
        # Tasks may hold a plugin's classes, so the cluster needs each one that is loaded here.
        for name, source in list(PLUGIN_SOURCES.items()):
            self._send_plugin(_PluginFile(name, source))

    def call_without_queueing[ResultT](self, function: Callable[[], ResultT]) -> ResultT:
        with _explaining_losses():
            workers = self._wait_for_workers()
            for worker in workers:
                with suppress(OSError):  # That worker has just gone, so the next one is asked.
                    answers = self.client.run(_in_thread, function, workers=[worker])
                    result: ResultT = answers[worker]
                    return result
        raise ClusterError(f"No worker answers: {', '.join(workers[:5])}. Check their logs.")

    def tell_workers(self, function: Callable[[], object]) -> None:
        if self.client.status == "running":
            with suppress(OSError):
                self.client.run(function, on_error="ignore")

    def train[ResultT](
        self, label: str | None, member: Member[ResultT], partitions: int
    ) -> ResultT:
        # A collective cannot go on without one of its members, so it then starts again.
        with self._step(label, None), _explaining_losses():
            for attempt in range(1, _TRAINING_ATTEMPTS + 1):
                self._wait_for_workers()
                try:
                    return self._train_once(member, partitions)
                except collective.BrokenCollectiveError as error:
                    # The cause is not logged, since XGBoost's messages can quote data.
                    cause = str(error)
                    _log.info(
                        "Training lost a worker in attempt %d of %d.", attempt, _TRAINING_ATTEMPTS
                    )
                    time.sleep(1)  # The scheduler needs a moment to notice who is gone.
        raise ClusterError(
            f"Training broke off {_TRAINING_ATTEMPTS} times, last because {cause}. Check the "
            "workers' memory and logs, and that they can reach each other on any port."
        )

    def _train_once[ResultT](self, member: Member[ResultT], partitions: int) -> ResultT:
        with collective.start(self.client, self._guarded(member), partitions) as members:
            models: list[ResultT] = self._gather(members.futures, on_poll=members.check_workers)
            return models[0]

    def _compute(
        self, graph: Graph, keys: list[Key], counted: set[Key], advance: Advance
    ) -> list[Any]:
        def count(future: Future[Any]) -> None:
            if future.key in counted:
                advance()

        with _explaining_losses():
            return self._gather(self.client.get(graph, keys, sync=False), on_done=count)

    def _guarded[ResultT](self, function: Callable[..., ResultT]) -> Callable[..., ResultT]:
        if self._requirements is None:
            return function
        return preflight.CheckedTask(function, self._requirements)

    def _isolate_tls_failures(self) -> None:
        """A cluster that was not started from `deploy/` may lack that preload."""
        address = self.client.scheduler_info()["address"]
        isolate_tls_failures(address)
        # One that lacks this ehrscale is named by the checks that follow.
        with suppress(ImportError, AttributeError):
            self.client.run_on_scheduler(isolate_tls_failures, address)
        self.client.run(isolate_tls_failures, address, on_error="ignore")

    def _ask_workers(
        self, requirements: preflight.WorkerRequirements, files: Files
    ) -> dict[str, str | BaseException | None]:
        """Collect each worker's fault, or the error that came in place of its answer."""
        self._wait_for_workers(timeout=_SECONDS_FOR_A_FIRST_WORKER)
        test_file = temporary_path()
        files.replace(test_file, b"test")
        try:
            find_fault = partial(requirements.find_fault, test_file)
            answers = self.client.run(_in_thread, find_fault, on_error="return")
        finally:
            files.delete([test_file])
        # A worker that has just died is no fault, but the scheduler needs a moment to drop it.
        if any(isinstance(answer, OSError) for answer in answers.values()):
            time.sleep(2)
        alive = self._wait_for_workers()
        return {f"The worker {worker}": answers[worker] for worker in alive if worker in answers}

    def _ask_scheduler(self, versions: dict[str, str]) -> str | BaseException | None:
        try:
            fault: str | None = self.client.run_on_scheduler(preflight.version_mismatch, versions)
        except (ImportError, AttributeError) as error:  # It has no ehrscale, or another release.
            return error
        return fault

    def _send_plugin(self, plugin: _PluginFile) -> None:
        try:
            # The scheduler unpickles graphs, so it needs the plugin's classes too.
            self.client.run_on_scheduler(plugin.setup)
            self.client.register_plugin(plugin)
        except SpecError as error:
            raise ClusterError(f"On the cluster: {error}") from None

    def _gather(
        self,
        futures: list[Future[Any]],
        on_done: Callable[[Future[Any]], None] = lambda _: None,
        on_poll: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """Wait for the futures' values. It polls, so that a cancelled job stops meanwhile."""
        pending = as_completed(futures, loop=self.client.loop)
        try:
            while not pending.is_empty():
                time.sleep(0.01)
                self.progress.check()
                for future in pending.next_batch(block=False):
                    if future.status in ("error", "cancelled"):
                        future.result()  # This raises the task's error.
                    on_done(future)
                on_poll()
            return list(self.client.gather(futures))
        finally:
            if self.client.status == "running":
                self.client.cancel(futures)

    def _wait_for_workers(self, timeout: float = math.inf) -> list[str]:
        """List the workers' addresses in order, once there is at least one."""
        deadline = time.monotonic() + timeout
        workers = self.client.nthreads()
        if not workers:
            _log.info("The cluster has no worker. Waiting for one.")
        while not workers:
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"The cluster has had no worker for {timeout:.0f} seconds. Start one, or "
                    "wait until the queue grants one."
                )
            self.progress.check()
            time.sleep(0.2)
            workers = self.client.nthreads()
        return sorted(workers)


@dataclass
class _PluginFile(WorkerPlugin):
    """A user's plugin file, which Dask also gives to the workers that join later."""

    name: str
    source: bytes
    idempotent = True

    def setup(self, worker: Worker | None = None) -> None:
        if self.name not in PLUGIN_SOURCES:
            folder = tempfile.mkdtemp(dir=worker.local_directory if worker else None)
            path = Path(folder, "plugin.py")
            path.write_bytes(self.source)
            plugins.load_plugin(path)


@contextmanager
def _explaining_losses() -> Iterator[None]:
    """Turn Dask's errors for lost workers or a lost scheduler into ours, with the fix."""
    try:
        yield
    except KilledWorker as error:
        raise ClusterError(
            f"Workers died each time they ran '{key_split(error.task)}', last "
            f"{error.last_worker.address}. They most likely ran out of memory: give each "
            "thread 2 GB, or raise `partitions`."
        ) from None
    except CancelledError, CommClosedError, ClosedClientError:
        raise ClusterLostError(
            "The connection to the scheduler was lost. Run the pipeline again: it resumes "
            "from its finished parts."
        ) from None


async def _in_thread[ResultT](function: Callable[[], ResultT]) -> ResultT:
    """Run a function beside a worker's tasks, and off the event loop that keeps it alive."""
    return await asyncio.to_thread(function)
