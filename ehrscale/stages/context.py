"""What every stage of one run works with."""

from dataclasses import dataclass

from ehrscale.cluster.base import Cluster
from ehrscale.store.backend import Backend
from ehrscale.store.leases import Lease


@dataclass(frozen=True)
class Context:
    """Where a stage stores its results and runs its tasks.

    Attributes:
        backend: The store. Tasks may hold it, since only its URL travels to a worker.
        cluster: The threads or workers.
    """

    backend: Backend
    cluster: Cluster


@dataclass(frozen=True)
class RunContext(Context):
    """The context of a whole run, which the stages that read source files need.

    Attributes:
        name: The name that the run publishes under.
        lease: The run's lease on the store, through which it sees other runs.
    """

    name: str
    lease: Lease
