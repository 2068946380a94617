"""A `dask.distributed` cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client, as_completed

from ehrscale.engine.cluster import Cluster, Graph, Key, Member, Result
from ehrscale.engine.collective import train_together
from ehrscale.engine.progress import Advance, Progress
from ehrscale.errors import ClusterError


class Remote(Cluster):
    def __init__(self, progress: Progress, client: Client) -> None:
        super().__init__(progress)
        self.client = client

    def compute(
        self, graph: Graph, keys: list[Key], watched: set[Key], advance: Advance
    ) -> list[Any]:
        futures = self.client.get(graph, keys, sync=False)
        try:
            for future in as_completed(futures, loop=self.client.loop):
                if future.status != "finished":
                    future.result()
                if future.key in watched:
                    advance()
            return list(self.client.gather(futures))
        finally:
            self.client.cancel(futures)

    def train(self, member: Member[Result], partitions: int) -> Result:
        with self.progress.step("training", None):
            return train_together(self.client, member, partitions)


@contextmanager
def connect(scheduler: str) -> Iterator[Client]:
    try:
        client = Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"Cannot reach a Dask scheduler at {scheduler}: {error}. Check the address, and "
            "that the scheduler is running."
        ) from None
    with client:
        yield client
