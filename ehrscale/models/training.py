"""The interface between a learner and the stage that trains it.

The stage knows where the rows are and how to run work beside them. The learner knows what work it
needs. So the stage calls `Learner.train` with a `Trainer`, and the learner calls back one of three
ways to run functions on the workers. Those functions must be picklable.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.models.targets import Target
from ehrscale.store.parts import Parts
from ehrscale.store.records import Part

# Each call starts a new pass over some rows, in batches of values and labels.
Feed = Callable[[], Iterator[tuple[csr_matrix, Array]]]
# A learner calls this after each round or epoch. It shows progress, and raises if the run is off.
OnRound = Callable[[], None]
# Of a worker's memory, the matrix in use may take so much, and cached ones as much again.
SHARE_FOR_MATRICES = 0.35


@dataclass(frozen=True)
class Size:
    """Estimates of the training data, made before it is read.

    Attributes:
        rows: On all workers together.
        columns: Those that the learner has chosen.
        cells: The filled cells that this worker reads.
        positives: The rows whose label is true, on all workers together. Other labels have none.
    """

    rows: int
    columns: int
    cells: float
    positives: int = 0


@dataclass(frozen=True)
class Undersampling:
    """The shares of the rows that are drawn at random, by their label.

    Attributes:
        negatives: Of those whose label is false.
        positives: Of those whose label is true.
    """

    negatives: float = 1
    positives: float = 1

    def applied_to(self, size: Size) -> Size:
        """Estimate what is left of some rows.

        Args:
            size: That of all of them.

        Returns:
            That of those that are drawn.
        """
        positives = round(size.positives * self.positives)
        rows = positives + round((size.rows - size.positives) * self.negatives)
        return Size(rows, size.columns, size.cells * rows / size.rows, positives)


ALL_ROWS = Undersampling()


class FitCache(ABC):
    """Holds what a fit has made of its rows, for later trials or members on the same rows."""

    @property
    @abstractmethod
    def size(self) -> float:
        """The bytes that this worker has kept, for any rows."""

    @abstractmethod
    def find(self, name: Hashable) -> Any:
        """Look something up.

        Args:
            name: As it was given to `keep`.

        Returns:
            What was kept, which must not be changed, or None.
        """

    @abstractmethod
    def keep(self, name: Hashable, value: object, size: float) -> None:
        """Keep something on this worker until the stage ends, if its memory has room.

        Args:
            name: It must say all that the value depends on besides the rows.
            value: What to keep.
            size: The bytes that it takes.
        """


@dataclass(frozen=True)
class Resources:
    """What training may use on one worker.

    Attributes:
        threads: How many may run at once.
        memory: The process's limit, in bytes.
        folder: Where to keep what does not fit in memory. None is the system's temporary folder.
    """

    threads: int
    memory: int
    folder: str | None = None


@dataclass(frozen=True)
class TrainingData:
    """The rows that one worker trains on. Nothing is read until it is asked for.

    Values are sparse, and an absent cell is empty. Labels are as `target` encodes them.

    Attributes:
        target: What is predicted.
        columns: A row for each column of the values.
        size: How large the training rows are.
        resources: What this worker has.
        training: The training rows, in batches.
        tuning: The rows to stop early on, or None if there are too few.
        read_all: Gives the training rows' values and labels in one piece.
        undersampled: Gives a random part of the training rows in batches, the same on each call.
        cache: What earlier fits on these rows have left on this worker.
    """

    target: Target
    columns: pl.DataFrame
    size: Size
    resources: Resources
    training: Feed
    tuning: Feed | None
    read_all: Callable[[], tuple[csr_matrix, Array]]
    undersampled: Callable[[Undersampling], Iterator[tuple[csr_matrix, Array]]]
    cache: FitCache


@dataclass(frozen=True)
class Trained:
    """A model that is ready to be stored.

    Attributes:
        content: Its file, in a format that runs no code when it is loaded.
        rounds: The boosting rounds or epochs that it keeps, or 0 if it has none.
    """

    content: bytes
    rounds: int = 0


class Trainer(ABC):
    """Runs a learner's functions on the workers, for one fit. The training stage supplies it."""

    @property
    @abstractmethod
    def parts(self) -> Parts:
        """The store's files. A worker writes the model there, so that it never has to travel."""

    @abstractmethod
    def fan_out[LoadedT, FittedT, ResultT](
        self,
        load: Callable[[TrainingData], LoadedT],
        fit: Callable[[LoadedT, int], FittedT],
        shares: int,
        finish: Callable[[LoadedT, list[FittedT]], ResultT],
    ) -> ResultT:
        """Load the rows once, and fit shares of a model on them side by side.

        Args:
            load: Reads all the training rows, on one worker.
            fit: Fits the share with the given number, from 0.
            shares: How many there are.
            finish: Puts the shares together, in order.

        Returns:
            What `finish` gives.
        """

    @abstractmethod
    def stream(
        self,
        fit: Callable[[TrainingData, OnRound], Trained],
        save: Callable[[Trained], Part],
        *,
        is_collective: bool,
    ) -> Part:
        """Run a training loop, which may use all of a worker's threads.

        Args:
            fit: The loop.
            save: Stores its model. It is called on one worker only.
            is_collective: Whether several workers run `fit` at once, inside XGBoost's collective,
                each on its own partitions. Otherwise one worker reads them all.

        Returns:
            What `save` gives.
        """

    @abstractmethod
    def call[ResultT](self, function: Callable[[], ResultT]) -> ResultT:
        """Run one short task on a worker.

        Args:
            function: Work that needs no rows, such as joining stored models.

        Returns:
            What it gives.
        """
