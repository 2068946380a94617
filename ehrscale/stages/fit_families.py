"""Fitting the families that learn, in passes over the training rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from ehrscale.core.arrays import to_numpy_filled
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.subjects import subject_hashes
from ehrscale.features.expansion import expanded
from ehrscale.features.fitted import event_columns
from ehrscale.features.history import History
from ehrscale.features.plugin_validation import naming_faulty_lines
from ehrscale.features.selection import chosen_codes
from ehrscale.features.training import Sample, Training
from ehrscale.kernels.hashing import hash_integers
from ehrscale.models.targets import has_risk_labels
from ehrscale.stages.blocks import Block
from ehrscale.stages.context import Context
from ehrscale.store.keys import reuse_key
from ehrscale.store.layout import read_events
from ehrscale.store.manifest import CohortRecord, EventPartition, EventsRecord, Part, Record
from ehrscale.store.parts import Parts


class _Learned(Record):
    parts: dict[str, Part]


def fit_families(
    context: Context, blocks: Mapping[str, Block], events: EventsRecord, cohort: CohortRecord
) -> dict[str, Block]:
    """Run `fit` for each block that learns, unless it was fitted elsewhere.

    Args:
        context: The store and the cluster.
        blocks: The blocks by name.
        events: The stored events.
        cohort: The stored rows, of which `fit` sees those in training.

    Returns:
        The blocks, with what they have learned added to their state.
    """
    partitions = list(zip(events.partitions, cohort.parts, strict=True))
    counts = cohort.splits["train"]
    has_boolean_labels = has_risk_labels(cohort.label_type) and counts.labelled > 0
    fitted = dict(blocks)
    for name, block in blocks.items():
        if block.is_fitted_elsewhere or not block.family.learns:
            continue
        if block.family.needs_labels and not has_boolean_labels:
            raise DataError(
                f"features.{name} learns from training labels that are true or false, and the "
                "rows have none. Give the cohort such labels (or the transformer such a y), or "
                "remove the block."
            )
        rows = counts.labelled if block.family.needs_labels else counts.rows
        training = _StoredTraining(context, f"fitting {name}", block, partitions, rows)
        key = reuse_key(fit_families, block, partitions)
        learned = context.backend.receipts.once(key, _Learned, training.fit)
        fitted[name] = replace(block, state=block.state | learned.parts)
    return fitted


@dataclass
class _StoredTraining(Training):
    context: Context
    label: str
    block: Block
    partitions: list[tuple[EventPartition, Part]]
    rows: int

    def fit(self) -> _Learned:
        family = self.block.family
        parts = self.context.backend.parts
        with naming_faulty_lines(family):
            state = family.fit(self)
        if not isinstance(state, Mapping) or not all(
            isinstance(table, pl.DataFrame) for table in state.values()
        ):
            raise SpecError(
                f"The family '{family.kind}' must return a dict of Polars tables from `fit`."
            )
        return _Learned(parts={name: parts.write_frame("state", state[name]) for name in state})

    def reduce[SummaryT](
        self, summarise: Callable[[Sample], SummaryT], merge: Callable[[list[SummaryT]], SummaryT]
    ) -> SummaryT:
        task = partial(_summarise, self.context.backend.parts, self.block, summarise, merge)
        summary: SummaryT
        _, summary = self.context.cluster.map_and_merge(
            self.label, task, self.partitions, merge, _unchanged
        )
        return summary

    def spread[SharedT, ItemT, SummaryT](
        self, work: Callable[[SharedT, ItemT], SummaryT], shared: SharedT, items: Sequence[ItemT]
    ) -> list[SummaryT]:
        return self.context.cluster.map(self.label, partial(work, shared), items)


def _summarise[SummaryT](
    parts: Parts,
    block: Block,
    summarise: Callable[[Sample], SummaryT],
    merge: Callable[[list[SummaryT]], SummaryT],
    partition: tuple[EventPartition, Part],
) -> tuple[None, SummaryT]:
    return None, merge([summarise(sample) for sample in _samples(parts, block, *partition)])


def _samples(parts: Parts, block: Block, events: EventPartition, cohort: Part) -> Iterator[Sample]:
    """One partition's training rows. With none, it gives one empty sample."""
    family = block.family
    rows = parts.read_frame(cohort).filter(split="train")
    if family.needs_labels:
        rows = rows.drop_nulls("label")
    else:
        rows = rows.with_columns(label=pl.lit(False))
    history = History.of(read_events(parts, events, event_columns([family])), rows)
    labels = rows["label"].to_numpy(writable=True)
    times = to_numpy_filled(rows["prediction_time"], 0).copy()
    keys = subject_hashes(rows["subject_id"]) ^ hash_integers(times)
    if rows.is_empty():
        yield Sample(replace(history, chosen=chosen_codes(family, history.codes)), labels, keys)
        return
    for first, seen in expanded(family, history, block.load(parts).state.get("ancestry")):
        run = slice(first, first + len(seen.rows.time))
        yield Sample(seen, labels[run], keys[run])


def _unchanged[SummaryT](summary: SummaryT) -> SummaryT:
    return summary
