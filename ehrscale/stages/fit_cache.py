"""What a worker keeps between the fits of one training stage, such as a quantised matrix."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from ehrscale.models.training import SHARE_FOR_MATRICES, FitCache

# By stage, rows and name: a value, and its size in bytes.
_kept: dict[tuple[str, Hashable, Hashable], tuple[Any, float]] = {}


@dataclass(frozen=True)
class WorkerCache(FitCache):
    """The `FitCache` of one fit.

    Attributes:
        stage: Tells this run of the stage from all others.
        rows: Tells these rows from those of the stage's other fits.
        memory: The worker's limit, in bytes.
    """

    stage: str
    rows: Hashable
    memory: int

    @property
    def size(self) -> float:
        return sum(size for _, size in list(_kept.values()))

    def find(self, name: Hashable) -> Any:
        value, _ = _kept.get((self.stage, self.rows, name), (None, 0))
        return value

    def keep(self, name: Hashable, value: object, size: float) -> None:
        if self.size + size <= self.memory * SHARE_FOR_MATRICES:
            _kept[self.stage, self.rows, name] = value, size


def forget(stage: str) -> None:
    """Free what this worker has kept for a stage.

    Args:
        stage: As in `WorkerCache`.
    """
    for key in list(_kept):
        if key[0] == stage:
            del _kept[key]
