"""A cohort's labelled rows with their features, by the part that each plays in training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.cluster.base import Cluster, Result
from ehrscale.core.subjects import group_keys, subject_draws
from ehrscale.features.matrix import FeatureBatch, StoredMatrix, read_rows, stacked
from ehrscale.kernels.jit import Array
from ehrscale.models.scorer import Scorer
from ehrscale.models.spec import Target
from ehrscale.store.manifest import ModelRecord, Part
from ehrscale.store.parts import Parts

# XGBoost's bins depend on where batches end, so that must not depend on the partitions.
_BATCH_ROWS = 16_384
_POOLED_PER_ROW = 50  # For each row of a sample, at most so many are looked through.

# A labelled row's role is its split, but some training subjects are "drawn" to tune in reserve.
Role = Literal["train", "drawn", "tuning", "held_out"]
Scored = tuple[pl.DataFrame, Array]


@dataclass(frozen=True)
class Labelled:
    parts: Parts
    cohort: Sequence[Part]
    seed: int = 0
    group_by: str | None = None
    drawn: tuple[float, float] = (0, 0)  # The range of draws that are kept in reserve.
    tuning_share: float = 1

    def rows(self, partition: int) -> pl.DataFrame:
        rows = read_rows(self.parts, self.cohort[partition], outcomes=True).drop_nulls("label")
        # No split takes a negative seed, so this draw is independent of theirs.
        draw = pl.lit(pl.Series(subject_draws(group_keys(rows, self.group_by), -1 - self.seed)))
        split = pl.col("split")
        role = (
            pl.when((split == "train") & draw.is_between(*self.drawn, closed="left"))
            .then(pl.lit("drawn"))
            .when((split != "tuning") | (draw < self.tuning_share))
            .then(split)
        )
        return rows.with_columns(_role=role).drop_nulls("_role")

    def count(self, by_class: bool, partition: int) -> tuple[None, pl.DataFrame]:
        label = pl.col("label").cast(pl.String) if by_class else pl.lit("")
        rows = self.rows(partition).select(role="_role", label=label)
        return None, rows.group_by("role", "label").len()

    def first(self, role: Role, count: int) -> Iterator[tuple[int, pl.DataFrame]]:
        """Rows lie in the order of a hash, so the first few are a fair sample of subjects."""
        for partition in range(len(self.cohort)):
            if count > 0:
                rows = self.rows(partition).filter(_role=role).head(count)
                count -= len(rows)
                yield partition, rows

    def sample(self, role: Role, count: int) -> list[tuple[int, pl.DataFrame]]:
        """At most so many rows, drawn from as many subjects, however many rows each has."""
        pool, subjects = [], 0
        for partition, rows in self.first(role, count * _POOLED_PER_ROW):
            own = rows.filter(pl.col("subject_id").rle_id() < count - subjects)
            pool.append((partition, own))
            subjects += own["subject_id"].n_unique()
            if subjects == count:
                break
        sizes = [len(rows) for _, rows in pool]
        is_drawn = np.random.default_rng(0).permutation(sum(sizes)) < count
        masks = np.split(is_drawn, np.cumsum(sizes)[:-1])
        return [(number, rows.filter(own)) for (number, rows), own in zip(pool, masks, strict=True)]


@dataclass(frozen=True)
class Examples:
    labelled: Labelled
    matrix: StoredMatrix
    columns: pl.DataFrame
    target: Target

    def batches(self, roles: Sequence[Role], partitions: Sequence[int]) -> Iterator[FeatureBatch]:
        wanted = pl.col("_role").is_in(roles)
        if self.target.label_type == "class" and "held_out" not in roles:
            wanted &= pl.col("label").is_in(self.target.classes)
        chosen = ((p, self.labelled.rows(p).filter(wanted)) for p in partitions)
        return self.matrix.batches(chosen, _BATCH_ROWS)

    def feed(
        self, roles: Sequence[Role], partitions: Sequence[int]
    ) -> Iterator[tuple[csr_matrix, Array]]:
        for batch in self.batches(roles, partitions):
            yield batch.values, self.target.encode(batch.rows["label"])

    def whole(self, roles: Sequence[Role]) -> tuple[csr_matrix, Array]:
        values, labels = zip(*self.feed(roles, range(len(self.labelled.cohort))), strict=True)
        return stacked(values), np.concatenate(labels)

    def scored(
        self,
        cluster: Cluster,
        label: str,
        model: ModelRecord,
        role: Role,
        finish: Callable[[Scored], Result],
    ) -> Result:
        """`finish` of the rows of this role and their scores, which stay on the workers."""
        partitions, score = range(len(self.labelled.cohort)), partial(self._score, model, role)
        result: Result = cluster.map_and_merge(label, score, partitions, _joined, finish)[1]
        return result

    def _score(self, model: ModelRecord, role: Role, partition: int) -> tuple[None, Scored]:
        scorer = Scorer(self.labelled.parts, model, threads=1)
        scored = [(b.rows, scorer.scores(b.values)) for b in self.batches([role], [partition])]
        none = self.labelled.rows(partition).drop("row").clear(), np.empty(0, np.float32)
        return None, _joined(scored or [none])


def _joined(scored: list[Scored]) -> Scored:
    return pl.concat(rows for rows, _ in scored), np.concatenate([s.ravel() for _, s in scored])
