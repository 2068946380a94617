"""A cohort's labelled rows with their features, by the role that each has in training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.cluster.base import Cluster
from ehrscale.core.subjects import group_keys, row_draws, row_keys, subject_draws
from ehrscale.kernels.jit import Array
from ehrscale.models.scorer import Scorer
from ehrscale.models.targets import Target
from ehrscale.models.training import ALL_ROWS, Undersampling
from ehrscale.store.matrix import FeatureBatch, StoredMatrix, read_rows, stacked
from ehrscale.store.parts import Parts
from ehrscale.store.results import ModelRecord
from ehrscale.store.rows import StoredRows

# XGBoost's bins depend on where batches end, so that must not depend on the partitions.
_BATCH_ROWS = 16_384
# For each row of a sample, at most so many rows are read.
_READ_PER_SAMPLED_ROW = 50

# A row's role is its split, but for the training rows that can stand in for a small tuning split.
Role = Literal["train", "stand_in", "tuning", "held_out"]
# Some rows, and their scores in one flat array.
Scored = tuple[pl.DataFrame, Array]


@dataclass(frozen=True)
class LabelledRows:
    """A cohort's labelled rows, without their features.

    Each subject or group draws one number from 0 to 1, which decides the role of all its rows.

    Attributes:
        parts: The store's files.
        cohort: The cohort's rows, partition by partition.
        seed: Of those draws.
        group_by: The attribute whose groups draw together. With None, each subject draws alone.
        stand_in_range: Training rows that draw from its start up to its end are stand-ins.
        tuning_share: Rows of the tuning split that draw this or more are left out.
    """

    parts: Parts
    cohort: Sequence[StoredRows]
    seed: int = 0
    group_by: str | None = None
    stand_in_range: tuple[float, float] = (0, 0)
    tuning_share: float = 1

    @property
    def partitions(self) -> range:
        """The numbers of all the partitions."""
        return range(len(self.cohort))

    def rows(self, partition: int) -> pl.DataFrame:
        """Read one partition.

        Args:
            partition: Its number.

        Returns:
            The rows that have a label and a role, with the role in `_role`.
        """
        rows = read_rows(self.parts, self.cohort[partition], outcomes=True).drop_nulls("label")
        # No split takes a negative seed, so this draw is independent of theirs.
        draw = pl.lit(pl.Series(subject_draws(group_keys(rows, self.group_by), -1 - self.seed)))
        split = pl.col("split")
        role = (
            pl.when((split == "train") & draw.is_between(*self.stand_in_range, closed="left"))
            .then(pl.lit("stand_in"))
            .when((split != "tuning") | (draw < self.tuning_share))
            .then(split)
        )
        return rows.with_columns(_role=role).drop_nulls("_role")

    def count(self, cluster: Cluster, *, by_label: bool) -> pl.DataFrame:
        """Count the rows of each role.

        Args:
            cluster: Where to read them.
            by_label: Whether to count each label apart. Otherwise all labels are the empty string.

        Returns:
            The columns `role`, `label` (as text) and `len`.
        """
        count = partial(self._count, by_label)
        _, counts = cluster.map_and_merge(None, count, self.partitions, _summed, pl.DataFrame.clone)
        return pl.DataFrame(counts)

    def first(self, role: Role, count: int) -> Iterator[tuple[int, pl.DataFrame]]:
        """Read the first rows of a role. They lie in the order of a hash, so subjects are random.

        Args:
            role: Which rows.
            count: The most to read.

        Yields:
            A partition's number, and rows from it.
        """
        for partition in self.partitions:
            if count <= 0:
                return
            rows = self.rows(partition).filter(_role=role).head(count)
            count -= len(rows)
            yield partition, rows

    def sample(self, role: Role, count: int) -> list[tuple[int, pl.DataFrame]]:
        """Draw rows from many subjects, where `first` might give a few subjects' long histories.

        Args:
            role: Which rows.
            count: The most rows, and the most subjects that they are drawn from.

        Returns:
            Partitions' numbers, each with its rows of the sample.
        """
        pool = {}
        subjects = 0
        for partition, rows in self.first(role, count * _READ_PER_SAMPLED_ROW):
            pool[partition] = rows.filter(pl.col("subject_id").rle_id() < count - subjects)
            subjects += pool[partition]["subject_id"].n_unique()
            if subjects == count:
                break
        sizes = [len(rows) for rows in pool.values()]
        is_sampled = np.random.default_rng(0).permutation(sum(sizes)) < count
        masks = np.split(is_sampled, np.cumsum(sizes)[:-1])
        return [
            (partition, rows.filter(mask))
            for (partition, rows), mask in zip(pool.items(), masks, strict=True)
        ]

    def _count(self, by_label: bool, partition: int) -> tuple[None, pl.DataFrame]:
        label = pl.col("label").cast(pl.String) if by_label else pl.lit("")
        rows = self.rows(partition).select(role="_role", label=label)
        return None, rows.group_by("role", "label").len()


@dataclass(frozen=True)
class Examples:
    """Labelled rows with the values of a model's columns.

    Attributes:
        labelled: The rows.
        matrix: Reads their values.
        columns: A row for each column of those values.
        target: Turns their labels into numbers.
    """

    labelled: LabelledRows
    matrix: StoredMatrix
    columns: pl.DataFrame
    target: Target

    def batches(
        self,
        roles: Sequence[Role],
        partitions: Sequence[int],
        undersampling: Undersampling = ALL_ROWS,
    ) -> Iterator[FeatureBatch]:
        """Read rows with their values.

        Args:
            roles: Which rows. A class that training lacks is kept only among held-out rows.
            partitions: Where to read them.
            undersampling: The shares of them that are drawn.

        Returns:
            Batches of a fixed size, which run on across partitions.
        """
        is_wanted = pl.col("_role").is_in(roles)
        if "held_out" not in roles:
            is_wanted &= self.target.is_known(pl.col("label"))
        rows = (
            (number, self._drawn(self.labelled.rows(number).filter(is_wanted), undersampling))
            for number in partitions
        )
        return self.matrix.batches(rows, _BATCH_ROWS)

    def feed(
        self,
        roles: Sequence[Role],
        partitions: Sequence[int],
        undersampling: Undersampling = ALL_ROWS,
    ) -> Iterator[tuple[csr_matrix, Array]]:
        """Read rows as a learner takes them.

        Args:
            roles: Which rows.
            partitions: Where to read them.
            undersampling: The shares of them that are drawn.

        Yields:
            A batch's values, and its labels as numbers.
        """
        for batch in self.batches(roles, partitions, undersampling):
            yield batch.values, self.target.encode(batch.rows["label"])

    def read_all(self, roles: Sequence[Role]) -> tuple[csr_matrix, Array]:
        """Read rows from all partitions into memory.

        Args:
            roles: Which rows. There must be at least one such row.

        Returns:
            Their values, and their labels as numbers.
        """
        values, labels = zip(*self.feed(roles, self.labelled.partitions), strict=True)
        return stacked(values), np.concatenate(labels)

    def scored[ResultT](
        self,
        cluster: Cluster,
        progress_label: str | None,
        model: ModelRecord,
        role: Role,
        finish: Callable[[Scored], ResultT],
    ) -> ResultT:
        """Score rows on the workers, and sum them up there.

        Args:
            cluster: Where to run.
            progress_label: What the progress bar says. With None there is no bar.
            model: The model to apply.
            role: Which rows.
            finish: Gets all those rows with their scores, on one worker.

        Returns:
            What `finish` gives.
        """
        score = partial(self._score, model, role)
        partitions = self.labelled.partitions
        result: ResultT = cluster.map_and_merge(progress_label, score, partitions, _joined, finish)[
            1
        ]
        return result

    def _drawn(self, rows: pl.DataFrame, undersampling: Undersampling) -> pl.DataFrame:
        if undersampling == ALL_ROWS:
            return rows
        shares = np.where(rows["label"], undersampling.positives, undersampling.negatives)
        # No family takes so large a seed, so this draw is independent of their samples.
        return rows.filter(row_draws(row_keys(rows), (1 << 32) + self.labelled.seed) < shares)

    def _score(self, model: ModelRecord, role: Role, partition: int) -> tuple[None, Scored]:
        scorer = Scorer(self.labelled.parts, model, threads=1)
        batches = self.batches([role], [partition])
        scored = [(batch.rows, scorer.scores(batch.values)) for batch in batches]
        if not scored:
            no_rows = self.labelled.rows(partition).drop("row").clear()
            return None, (no_rows, np.empty(0, np.float32))
        return None, _joined(scored)


def _joined(pieces: list[Scored]) -> Scored:
    all_rows = pl.concat(rows for rows, _ in pieces)
    return all_rows, np.concatenate([scores.ravel() for _, scores in pieces])


def _summed(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("role", "label").sum()
