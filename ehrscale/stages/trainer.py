"""The `Trainer` that the training stage lends to a learner: stored rows, on a cluster."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ehrscale.cluster.base import Cluster, memory_for_this_task
from ehrscale.models.training import (
    OnRound,
    Resources,
    Size,
    Trained,
    Trainer,
    TrainingData,
)
from ehrscale.stages.examples import Examples, Role
from ehrscale.stages.fit_cache import WorkerCache
from ehrscale.store.parts import Parts
from ehrscale.store.records import Part


@dataclass(frozen=True)
class TrainingSplit:
    """The rows of one fit. It holds no values, and is sent to the workers.

    Attributes:
        examples: All the labelled rows.
        size: Estimates for all the training rows.
        tuning_role: The rows to stop, calibrate and tune on, or None if there are none.
        stage: Tells this run of the training stage from all others.
    """

    examples: Examples
    size: Size
    tuning_role: Role | None
    stage: str

    def open(self, partitions: range, resources: Resources) -> TrainingData:
        """Give a learner its rows, on a worker.

        Args:
            partitions: This worker's. Its step is the number of workers that share the rows.
            resources: What this worker has.

        Returns:
            Rows that are read when they are asked for.
        """
        examples = self.examples
        # Stand-ins are ordinary training rows unless they are standing in.
        roles: list[Role] = ["train"] if self.tuning_role == "stand_in" else ["train", "stand_in"]
        tuning = None
        if self.tuning_role:
            tuning = partial(examples.feed, [self.tuning_role], partitions)
        which_rows = self.tuning_role, examples.labelled.stand_in_range, partitions
        return TrainingData(
            target=examples.target,
            columns=examples.columns,
            size=replace(self.size, cells=self.size.cells / partitions.step),
            resources=resources,
            training=partial(examples.feed, roles, partitions),
            tuning=tuning,
            read_all=partial(examples.read_all, roles),
            undersampled=partial(examples.feed, roles, partitions),
            cache=WorkerCache(self.stage, which_rows, resources.memory),
        )


@dataclass(frozen=True)
class ClusterTrainer(Trainer):
    """Runs a learner's functions as tasks.

    Attributes:
        cluster: Where they run.
        split: The rows that they get.
        show_progress: Whether fitting has a progress bar.
    """

    cluster: Cluster
    split: TrainingSplit
    show_progress: bool

    @property
    def parts(self) -> Parts:
        return self.split.examples.labelled.parts

    def fan_out[LoadedT, FittedT, ResultT](
        self,
        load: Callable[[TrainingData], LoadedT],
        fit: Callable[[LoadedT, int], FittedT],
        shares: int,
        finish: Callable[[LoadedT, list[FittedT]], ResultT],
    ) -> ResultT:
        load_all = partial(_load_all, self.split, load)
        return self.cluster.fan_out(self._progress_label, load_all, fit, range(shares), finish)

    def stream(
        self,
        fit: Callable[[TrainingData, OnRound], Trained],
        save: Callable[[Trained], Part],
        *,
        is_collective: bool,
    ) -> Part:
        # A job has at most one worker for each partition that it is told of.
        partitions = len(self.split.examples.labelled.partitions) if is_collective else 1
        member = partial(_stream, self.split, fit, save, is_collective)
        model = self.cluster.train(self._progress_label, member, partitions)
        assert model is not None
        return model

    def call[ResultT](self, function: Callable[[], ResultT]) -> ResultT:
        return self.cluster.call(None, function)

    @property
    def _progress_label(self) -> str | None:
        return "training" if self.show_progress else None


def _load_all[LoadedT](split: TrainingSplit, load: Callable[[TrainingData], LoadedT]) -> LoadedT:
    resources = Resources(threads=1, memory=memory_for_this_task())
    return load(split.open(split.examples.labelled.partitions, resources))


def _stream(
    split: TrainingSplit,
    fit: Callable[[TrainingData, OnRound], Trained],
    save: Callable[[Trained], Part],
    is_collective: bool,
    partitions: range,
    resources: Resources,
    on_round: OnRound,
) -> Part | None:
    if not is_collective:
        partitions = split.examples.labelled.partitions
    trained = fit(split.open(partitions, resources), on_round)
    # Every worker ends with the same model, and the one with the first partition stores it.
    return save(trained) if partitions.start == 0 else None
