"""Learners that never hold all their training rows."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import ClassVar

from ehrscale.core.spec import Count
from ehrscale.models.spec import Learner
from ehrscale.models.training import OnRound, Trained, Trainer, TrainingData
from ehrscale.store.records import Part


class Streaming(Learner):
    """A learner that reads its rows in batches, as often as it needs."""

    early_stopping: Count | None
    """Stop after this many rounds or epochs with no gain on the tuning rows, and keep the best.
    `null` trains for the full number."""

    # Whether several workers train it together, each on its own partitions.
    is_collective: ClassVar[bool] = False

    @property
    def stops_early(self) -> bool:
        return self.early_stopping is not None

    def train(self, trainer: Trainer) -> Part:
        save = partial(self.save, trainer.parts)
        return trainer.stream(self._fit_on_worker, save, is_collective=self.is_collective)

    @abstractmethod
    def fit(self, data: TrainingData, on_round: OnRound) -> Trained:
        """Run the training loop, on a worker.

        Args:
            data: Its `tuning` is None if training is not to stop early.
            on_round: To be called after each round or epoch.

        Returns:
            The model, which `load` reads back.
        """

    def _fit_on_worker(self, data: TrainingData, on_round: OnRound) -> Trained:
        return self.fit(data if self.stops_early else replace(data, tuning=None), on_round)
