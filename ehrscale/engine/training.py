"""Training and evaluating a model on stored parts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.engine.context import Context
from ehrscale.engine.progress import Advance
from ehrscale.errors import DataError, SpecError
from ehrscale.evaluation.metrics import evaluate
from ehrscale.kernels.jit import Array
from ehrscale.models import XGBoost
from ehrscale.models.spec import Resources, Size, Target
from ehrscale.query.matrix import StoredMatrix, read_columns, read_rows
from ehrscale.query.model import Scorer
from ehrscale.schema import LabelType
from ehrscale.spec import fingerprint
from ehrscale.store.manifest import (
    BlockRecord,
    CohortRecord,
    Evaluation,
    ModelRecord,
    Part,
    content_of,
)
from ehrscale.store.parts import Parts
from ehrscale.subjects import group_keys, subject_draws

# Raise this when the same rows and settings would give another model.
_REVISION = 1
# XGBoost's bins depend on where batches end, so that must not depend on the partitions.
_BATCH_ROWS = 16_384
_DRAWN_SHARE = 0.15
_FEWEST_TUNING_CASES = 5
_MOST_TUNING_CELLS = 20_000_000
_TUNING_ROWS_ALWAYS_ALLOWED = 20_000
_MOST_CLASSES = 200

# A labelled row's role is its split, but some training subjects are "drawn" to tune in reserve.
Role = Literal["train", "drawn", "tuning", "held_out"]


def train(
    context: Context, spec: XGBoost, cohort: CohortRecord, blocks: Mapping[str, BlockRecord]
) -> ModelRecord:
    key = fingerprint("model", _REVISION, spec, _data(cohort, blocks))
    return context.storage.receipts.once(
        key, ModelRecord, partial(_train, context, spec, cohort, blocks)
    )


def evaluate_held_out(
    context: Context, model: ModelRecord, cohort: CohortRecord, blocks: Mapping[str, BlockRecord]
) -> Evaluation:
    parts, target = context.storage.parts, Target(model.label_type, model.classes)

    def compute() -> Evaluation:
        matrix = StoredMatrix(parts, blocks, parts.read_frame(model.columns))
        examples = _Examples(_Labelled(parts, cohort.parts), matrix, target)
        evaluation: Evaluation = context.cluster.map_and_merge(
            "scoring held-out rows",
            partial(_score, examples, model),
            range(len(cohort.parts)),
            _concatenated,
            partial(_evaluate, target),
        )[1]
        return evaluation

    key = fingerprint("evaluation", _REVISION, content_of(model), _data(cohort, blocks))
    return context.storage.receipts.once(key, Evaluation, compute)


def require_labels(cohort: CohortRecord) -> LabelType:
    if cohort.label_type is None or not cohort.splits["train"].labelled:
        raise DataError(
            "No training row has a label, so there is nothing to learn. Check the cohort's "
            "labels and splits, or remove `model`."
        )
    return cohort.label_type


def _data(cohort: CohortRecord, blocks: Mapping[str, BlockRecord]) -> object:
    return content_of([cohort.parts, [[block.columns, block.parts] for block in blocks.values()]])


@dataclass(frozen=True)
class _Labelled:
    """The cohort's labelled rows, with their roles."""

    parts: Parts
    cohort: Sequence[Part]
    seed: int = 0
    group_by: str | None = None
    drawn_share: float = 0
    tuning_share: float = 1

    def rows(self, partition: int) -> pl.DataFrame:
        rows = read_rows(self.parts, self.cohort[partition]).drop_nulls("label")
        # No split takes a negative seed, so this draw is independent of theirs.
        draw, split = (
            pl.lit(pl.Series(subject_draws(group_keys(rows, self.group_by), -1 - self.seed))),
            pl.col("split"),
        )
        role = (
            pl.when((split == "train") & (draw < self.drawn_share))
            .then(pl.lit("drawn"))
            .when((split != "tuning") | (draw < self.tuning_share))
            .then(split)
        )
        return rows.with_columns(role=role).drop_nulls("role")

    def count(self, by_class: bool, partition: int) -> tuple[None, pl.DataFrame]:
        label = pl.col("label").cast(pl.String) if by_class else pl.lit("")
        return None, self.rows(partition).with_columns(label=label).group_by("role", "label").len()


@dataclass(frozen=True)
class _Examples:
    labelled: _Labelled
    matrix: StoredMatrix
    target: Target

    def batches(
        self, roles: Sequence[Role], partitions: Sequence[int]
    ) -> Iterator[tuple[csr_matrix, Array]]:
        wanted = pl.col("role").is_in(roles)
        if self.target.label_type == "class" and "held_out" not in roles:
            wanted &= pl.col("label").is_in(self.target.classes)
        chosen = ((p, self.labelled.rows(p).filter(wanted)) for p in partitions)
        for batch in self.matrix.batches(chosen, _BATCH_ROWS):
            yield batch.values, self.target.encode(batch.rows["label"])


def _train(
    context: Context, spec: XGBoost, cohort: CohortRecord, blocks: Mapping[str, BlockRecord]
) -> ModelRecord:
    parts, label_type = context.storage.parts, require_labels(cohort)
    chosen = context.cluster.call("", partial(_choose_columns, spec, parts, blocks))
    columns = parts.read_frame(chosen)
    if columns.is_empty():
        raise SpecError(
            "No training row sees any event, so the model has no columns. Check the blocks' "
            "codes and windows, and that prediction times lie after the events."
        )
    cells_per_row = float(columns["prevalence"].sum())
    rows = {split: max(counts.labelled, 1) for split, counts in cohort.splits.items()}
    # Tuning rows are held in memory, and a sample of them shows as well when to stop.
    most = max(_MOST_TUNING_CELLS / cells_per_row, _TUNING_ROWS_ALWAYS_ALLOWED)
    shares = min(_DRAWN_SHARE, most / rows["train"]), most / rows["tuning"]
    labelled = _Labelled(parts, cohort.parts, spec.seed, cohort.group_by, *shares)
    size = Size(rows["train"], len(columns), rows["train"] * cells_per_row)
    partitions = range(len(cohort.parts))
    _, counts = context.cluster.map_and_merge(
        "", partial(labelled.count, label_type != "number"), partitions, _summed, pl.DataFrame.clone
    )
    target = _target(label_type, counts)
    tuning = _tuning_role(target, counts) if spec.early_stopping else None
    examples = _Examples(labelled, StoredMatrix(parts, blocks, columns), target)
    weights = context.cluster.train(partial(_member, spec, examples, tuning, size), len(partitions))
    assert weights is not None
    return ModelRecord(
        spec=spec.model_dump(mode="json"),
        label_type=label_type,
        classes=target.classes,
        rounds=weights.rows,
        stopped_on=tuning,
        columns=chosen,
        weights=weights,
    )


def _choose_columns(spec: XGBoost, parts: Parts, blocks: Mapping[str, BlockRecord]) -> Part:
    return parts.write_frame("columns", spec.choose_columns(read_columns(parts, blocks)))


def _member(
    spec: XGBoost,
    examples: _Examples,
    tuning: Role | None,
    size: Size,
    partitions: range,
    resources: Resources,
    on_round: Advance,
) -> Part | None:
    training: list[Role] = ["train"] if tuning == "drawn" else ["train", "drawn"]
    trees = spec.train(
        examples.target,
        replace(size, cells=size.cells / partitions.step),
        partial(examples.batches, training, partitions),
        partial(examples.batches, [tuning], partitions) if tuning else None,
        resources,
        on_round,
    )
    if partitions.start:
        return None  # Every member holds the same trees, and the first one stores them.
    with examples.labelled.parts.writing("models", "ubj") as sink:
        sink.write(trees.content)
    return sink.part(rows=trees.rounds)


def _target(label_type: LabelType, counts: pl.DataFrame) -> Target:
    classes = sorted(set(counts.filter(pl.col("role").is_in(["train", "drawn"]))["label"]))
    if label_type != "number" and len(classes) < 2:
        raise DataError(
            "Every training row has the same label, so there is nothing to learn. Check the "
            "labels and the splits."
        )
    if len(classes) > _MOST_CLASSES:
        raise DataError(
            f"The labels have {len(classes):,} classes, and the limit is {_MOST_CLASSES}. "
            "Group them, or set `cohort.label_type: number` if they are numbers."
        )
    return Target(label_type, classes if label_type == "class" else [])


def _tuning_role(target: Target, counts: pl.DataFrame) -> Role | None:
    """The rows to stop on. With too few cases to go by, there are none."""

    def usable(role: Role) -> bool:
        rows = counts.filter(role=role)
        if target.label_type == "class":
            rows = rows.filter(pl.col("label").is_in(target.classes))
        sizes = sorted(rows["len"])
        cases = sum(sizes) // 2 if target.label_type == "number" else sum(sizes[:-1])
        return bool(cases >= _FEWEST_TUNING_CASES)

    return (
        "tuning" if usable("tuning") else "drawn" if usable("drawn") and usable("train") else None
    )


def _summed(counts: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(counts).group_by("role", "label").sum()


Scored = tuple[Array, Array]


def _score(examples: _Examples, model: ModelRecord, partition: int) -> tuple[None, Scored]:
    scorer = Scorer(examples.labelled.parts, model, threads=1)
    batches = examples.batches(["held_out"], [partition])
    return None, _concatenated([(labels, scorer.scores(values)) for values, labels in batches])


def _concatenated(scored: list[Scored]) -> Scored:
    labels = np.concatenate([np.empty(0), *(labels for labels, _ in scored)])
    return labels, np.concatenate([np.empty(0), *(scores.ravel() for _, scores in scored)])


def _evaluate(target: Target, scored: Scored) -> Evaluation:
    return evaluate(target, *scored)
