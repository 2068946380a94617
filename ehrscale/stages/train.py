"""Training a model on stored parts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from ehrscale.cluster.base import memory_limit
from ehrscale.cluster.progress import Advance
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.schema import LabelType
from ehrscale.evaluation.metrics import goodness, replicate
from ehrscale.features.base import family_of
from ehrscale.features.matrix import StoredMatrix, read_columns
from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import best_threshold, calibrated, fit_calibration
from ehrscale.models.in_memory import Arrays, InMemory, Prepared
from ehrscale.models.learners.ensemble import Ensemble
from ehrscale.models.scorer import Scorer
from ehrscale.models.spec import Learner, Resources, Size, Streaming, Target
from ehrscale.models.tuning import search
from ehrscale.stages.context import Context
from ehrscale.stages.examples import Examples, Labelled, Role, Scored
from ehrscale.store.keys import reuse_key
from ehrscale.store.manifest import (
    BlockRecord,
    CohortRecord,
    LearnedRule,
    ModelRecord,
    Part,
    Record,
)
from ehrscale.store.parts import Parts

_JUST_ABOVE = 1e-6  # A risk that equals the threshold is flagged.
_DRAWN_SHARE = 0.15
_FEWEST_TUNING_CASES = 5
_MOST_TUNING_CELLS = 20_000_000
_TUNING_ROWS_ALWAYS_ALLOWED = 20_000
_MOST_CLASSES = 200
_ROWS_FOR_A_MEAN_RISK = 5000


def train(
    context: Context, spec: Learner, cohort: CohortRecord, blocks: Mapping[str, BlockRecord]
) -> ModelRecord:
    key = reuse_key(train, spec, cohort.group_by, training_data(cohort, blocks))
    return context.backend.receipts.once(
        key, ModelRecord, partial(_train, context, spec, cohort, blocks, key)
    )


def require_labels(cohort: CohortRecord, spec: Learner) -> LabelType:
    if cohort.label_type is None or not cohort.splits["train"].labelled:
        raise DataError(
            "No training row has a label, so there is nothing to learn. Check the cohort's "
            "labels and splits, or remove `model`."
        )
    spec.check_labels(cohort.label_type)
    return cohort.label_type


def training_data(cohort: CohortRecord, blocks: Mapping[str, BlockRecord]) -> object:
    """The parts that a model learns from, and the families that put its rules into words."""
    return cohort.parts, [
        (block.columns, block.parts, type(family_of(block.spec))) for block in blocks.values()
    ]


def _train(
    context: Context,
    spec: Learner,
    cohort: CohortRecord,
    blocks: Mapping[str, BlockRecord],
    key: str,
) -> ModelRecord:
    parts, label_type = context.backend.parts, require_labels(cohort, spec)
    chosen = context.cluster.call("", partial(_choose_columns, spec, parts, blocks))
    columns = parts.read_frame(chosen)
    if columns.is_empty() and not spec.is_rules:
        raise SpecError(
            "No training row sees any event, so the model has no columns. Check the blocks' "
            "codes and windows, and that prediction times lie after the events. Or else no "
            "pattern was kept: lower `support`, or ease `selection`."
        )
    cells_per_row = max(float(columns["prevalence"].sum()), 1)
    rows = {split: max(counts.labelled, 1) for split, counts in cohort.splits.items()}
    # Tuning rows are held in memory, and a sample of them shows as well when to stop.
    most = max(_MOST_TUNING_CELLS / cells_per_row, _TUNING_ROWS_ALWAYS_ALLOWED)
    drawn = 0, min(_DRAWN_SHARE, most / rows["train"])
    # Of a few hospitals, none or most may be drawn. Then subjects are drawn instead.
    for group_by in dict.fromkeys([cohort.group_by, None]):
        labelled = Labelled(parts, cohort.parts, spec.seed, group_by, drawn, most / rows["tuning"])
        count = partial(labelled.count, label_type != "number")
        _, counts = context.cluster.map_and_merge(
            "", count, range(len(cohort.parts)), _summed, pl.DataFrame.clone
        )
        target = _target(label_type, counts)
        if reserve := _tuning_role(target, counts):
            break
    trainer = _Trainer(
        context,
        Examples(labelled, StoredMatrix(parts, blocks, columns), columns, target),
        chosen,
        Size(rows["train"], len(columns), rows["train"] * cells_per_row),
        reserve,
    )
    if trainer.reserve is None and (needs := spec.needs_reserve(label_type, as_asked=True)):
        raise DataError(
            f"model.{needs[0]} needs tuning rows with at least {_FEWEST_TUNING_CASES} of the "
            "rarer outcome, and the cohort has too few. Add subjects, or remove it."
        )
    tuned = search(spec, partial(trainer.merit, key)) if spec.tune else {}
    model = trainer.fit(spec.model_copy(update=tuned), "training")
    rules = _rules(parts, model, columns, blocks) if spec.is_rules else []
    return model.model_copy(update={"tuned": tuned, "rules": rules})


def _rules(
    parts: Parts, model: ModelRecord, columns: pl.DataFrame, blocks: Mapping[str, BlockRecord]
) -> list[LearnedRule]:
    families = {name: family_of(block.spec) for name, block in blocks.items()}
    words = [families[column["block"]].in_words(column) for column in columns.iter_rows(named=True)]
    named = columns.with_columns(words=pl.Series(words, dtype=pl.String))
    return Scorer(parts, model, threads=1).predictor.rules(named)


@dataclass(frozen=True)
class _Trainer:
    context: Context
    examples: Examples
    columns: Part
    size: Size
    reserve: Role | None  # The rows that can stop, calibrate and tune a model.

    def fit(self, spec: Learner, label: str, *, is_trial: bool = False) -> ModelRecord:
        """A trial of some settings is only ranked, so it needs no calibration or threshold."""
        cluster, examples, target = self.context.cluster, self.examples, self.examples.target
        stops = spec.stops_early
        needs = spec.needs_reserve(target.label_type)
        settles = not is_trial and ("calibrate" in needs or "threshold" in needs)
        # Rows are drawn from training only for what needs them more than a default threshold does.
        is_needed = stops or is_trial or (settles and spec.takes_a_reserve)
        reserve = self.reserve if is_needed or self.reserve == "tuning" else None
        roles: list[Role] = ["train"] if reserve == "drawn" else ["train", "drawn"]
        weights = self._weights(spec, label, roles, reserve)
        model = ModelRecord(
            spec=spec.model_dump(mode="json"),
            label_type=target.label_type,
            classes=target.classes,
            rounds=weights.rows,
            stopped_on=reserve if stops else None,
            columns=self.columns,
            weights=weights,
        )
        if reserve and settles:
            return examples.scored(cluster, "", model, reserve, partial(_settled, spec, model))
        if settles and isinstance(spec.threshold, str):
            threshold = cluster.call("", partial(_mean_risk, examples, model))
            return model.model_copy(update={"chosen_threshold": threshold})
        return model

    def _weights(self, spec: Learner, label: str, roles: list[Role], reserve: Role | None) -> Part:
        cluster, examples, parts = self.context.cluster, self.examples, self.context.backend.parts
        if isinstance(spec, Ensemble):
            each = [self._weights(member, label, roles, reserve) for member in spec.seeded]
            return cluster.call("", partial(_joined, spec, parts, each))
        if isinstance(spec, InMemory):
            load = partial(_prepare, spec, examples, roles, self.size)
            if spec.has_pilot:
                hint = cluster.fan_out(label, load, spec.fit, range(spec.shares), spec.hint)
                load = partial(load, hint=hint)
            store = partial(_store, spec, parts)
            return cluster.fan_out(label, load, spec.fit, range(spec.shares), store)
        assert isinstance(spec, Streaming)
        tuning = reserve if spec.stops_early else None
        member = partial(_member, spec, examples, roles, tuning, self.size)
        found = cluster.train(
            label, member, len(examples.labelled.cohort) if spec.is_collective else 1
        )
        assert found is not None
        return found

    def merit(self, key: str, spec: Learner) -> float:
        """How well these settings do on the rows in reserve, or on each inner fold's."""
        assert spec.tune
        trainers, folds = [self], spec.tune.folds
        if folds:
            spans = [(fold / folds, (fold + 1) / folds) for fold in range(folds)]
            inner = [replace(self.examples.labelled, drawn=span) for span in spans]
            each = [replace(self.examples, labelled=labelled) for labelled in inner]
            trainers = [replace(self, examples=examples, reserve="drawn") for examples in each]

        def compute() -> _Merit:
            return _Merit(values=[trainer._merit(spec) for trainer in trainers])

        found = self.context.backend.receipts.once(reuse_key(search, key, spec), _Merit, compute)
        return float(np.mean([value for value in found.values if value is not None] or [np.nan]))

    def _merit(self, spec: Learner) -> float | None:
        assert self.reserve
        judge = partial(_merit_of, self.examples.target)
        model = self.fit(spec, "", is_trial=True)
        return self.examples.scored(self.context.cluster, "", model, self.reserve, judge)


class _Merit(Record):
    values: list[float | None]


def _merit_of(target: Target, scored: Scored) -> float | None:
    metric = "rmse" if target.label_type == "number" else "auroc"
    merit = float(goodness(metric, replicate(target, *scored, 0.5, 0)[metric])[0])
    return None if np.isnan(merit) else merit


def _settled(spec: Learner, model: ModelRecord, scored: Scored) -> ModelRecord:
    positive, scores, found = scored[0]["label"].to_numpy(), scored[1], dict[str, Any]()
    if spec.calibrate:
        found["calibration"] = fit_calibration(spec.calibrate, scores, positive)
        scores = calibrated(scores, found["calibration"])
    if isinstance(spec.threshold, str):
        found["chosen_threshold"] = best_threshold(spec.threshold, scores, positive)
        if spec.threshold == "youden" and (scores >= found["chosen_threshold"]).all():
            # Flagging nobody does as well as flagging everybody, and costs no alert.
            found["chosen_threshold"] = float(scores.max()) + _JUST_ABOVE
    return model.model_copy(update=found)


def _mean_risk(examples: Examples, model: ModelRecord) -> float:
    """For calibrated risks, this threshold is the one that Youden's index would choose."""
    rows = examples.labelled.first("train", _ROWS_FOR_A_MEAN_RISK)
    scorer = Scorer(examples.labelled.parts, model, threads=1)
    batches = examples.matrix.batches(rows, _ROWS_FOR_A_MEAN_RISK)
    risks = np.concatenate([np.empty(0), *(scorer.scores(batch.values) for batch in batches)])
    # Just above, so that a model that gives everyone one risk flags nobody.
    return float(risks.mean()) + _JUST_ABOVE if len(risks) else 0.5


def _choose_columns(spec: Learner, parts: Parts, blocks: Mapping[str, BlockRecord]) -> Part:
    return parts.write_frame("columns", spec.choose_columns(read_columns(parts, blocks)))


def _prepare(
    spec: InMemory, examples: Examples, roles: list[Role], size: Size, hint: Array | None = None
) -> Prepared:
    spec.check(size, memory_limit())
    values, labels = examples.whole(roles)
    target = examples.target
    if target.label_type != "number" and len(set(labels)) < max(len(target.classes), 2):
        raise DataError("A class is so rare that no row of it is left to train on. Merge classes.")
    return replace(spec.prepare(values, labels, target, examples.columns), hint=hint)


def _store(spec: InMemory, parts: Parts, data: Prepared, shares: Sequence[Arrays]) -> Part:
    return parts.write_bytes("models", spec.suffix, spec.pack(data, shares), rows=0)


def _joined(spec: Ensemble, parts: Parts, members: Sequence[Part]) -> Part:
    content = spec.pack([bytes(parts.open(part).read()) for part in members])
    return parts.write_bytes("models", spec.suffix, content, rows=0)


def _member(
    spec: Streaming,
    examples: Examples,
    roles: list[Role],
    tuning: Role | None,
    size: Size,
    partitions: range,
    resources: Resources,
    on_round: Advance,
) -> Part | None:
    partitions = partitions if spec.is_collective else range(len(examples.labelled.cohort))
    trained = spec.train(
        examples.target,
        examples.columns,
        replace(size, cells=size.cells / partitions.step),
        partial(examples.feed, roles, partitions),
        partial(examples.feed, [tuning], partitions) if tuning else None,
        resources,
        on_round,
    )
    if partitions.start:
        return None  # Every member holds the same model, and the first one stores it.
    parts = examples.labelled.parts
    return parts.write_bytes("models", spec.suffix, trained.content, rows=trained.rounds)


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
