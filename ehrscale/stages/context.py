"""What every stage of one run works with."""

from dataclasses import dataclass

from ehrscale.cluster.base import Cluster
from ehrscale.store.backend import Backend
from ehrscale.store.leases import Lease


@dataclass(frozen=True)
class Context:
    backend: Backend
    cluster: Cluster


@dataclass(frozen=True)
class RunContext(Context):
    name: str
    lease: Lease
