"""What every stage of one run works with."""

from dataclasses import dataclass

from ehrscale.engine.cluster import Cluster
from ehrscale.store.leases import Lease
from ehrscale.store.storage import Storage


@dataclass(frozen=True)
class Workplace:
    storage: Storage
    cluster: Cluster


@dataclass(frozen=True)
class Context(Workplace):
    name: str
    lease: Lease
