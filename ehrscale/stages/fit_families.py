"""Fitting the families that learn, in passes over the training rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.revisions import latest_revisions
from ehrscale.core.subjects import row_keys
from ehrscale.core.terms import has_risk_labels
from ehrscale.features.fitted import reads_text
from ehrscale.features.history import History
from ehrscale.features.plugin_validation import naming_faulty_lines
from ehrscale.features.selection import chosen_codes
from ehrscale.features.training import Sample, Training
from ehrscale.stages.blocks import Block
from ehrscale.stages.context import Context
from ehrscale.store.events import StoredEvents
from ehrscale.store.keys import reuse_key
from ehrscale.store.records import CohortRecord, EventsRecord, Part, Record
from ehrscale.store.rows import StoredRows, row_partitions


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
    stored = StoredEvents.of(context.backend.parts, events)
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
        training = _StoredTraining(context, f"fitting {name}", block, stored, cohort, rows)
        key = reuse_key(fit_families, block, stored.content, cohort.parts, cohort.deltas)
        learned = context.backend.receipts.once(key, _Learned, training.fit)
        fitted[name] = replace(block, state=block.state | learned.parts)
    return fitted


@dataclass
class _StoredTraining(Training):
    context: Context
    label: str
    block: Block
    events: StoredEvents
    cohort: CohortRecord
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
        task = partial(_summarise, self.events, self.block, summarise, merge)
        summary: SummaryT
        _, summary = self.context.cluster.map_and_merge(
            self.label, task, row_partitions(self.cohort), merge, _unchanged
        )
        return summary

    def spread[SharedT, ItemT, SummaryT](
        self, work: Callable[[SharedT, ItemT], SummaryT], shared: SharedT, items: Sequence[ItemT]
    ) -> list[SummaryT]:
        return self.context.cluster.map(self.label, partial(work, shared), items)


def _summarise[SummaryT](
    events: StoredEvents,
    block: Block,
    summarise: Callable[[Sample], SummaryT],
    merge: Callable[[list[SummaryT]], SummaryT],
    partition: StoredRows,
) -> tuple[None, SummaryT]:
    return None, merge([summarise(sample) for sample in _samples(events, block, partition)])


def _samples(stored: StoredEvents, block: Block, partition: StoredRows) -> Iterator[Sample]:
    """One partition's training rows. With none, it gives one empty sample."""
    family = block.family
    rows = partition.read(stored.parts).filter(split="train")
    if family.needs_labels:
        rows = rows.drop_nulls("label")
    else:
        rows = rows.with_columns(label=pl.lit(False))
    events = stored.of_subjects(partition.subjects).read(text=reads_text([family]))
    labels = rows["label"].to_numpy(writable=True)
    keys = row_keys(rows)
    if rows.is_empty():
        history = History.of(latest_revisions(events), rows)
        yield Sample(replace(history, chosen=chosen_codes(family, history.codes)), labels, keys)
        return
    first = 0
    for history in block.load(stored.parts).histories(events, rows):
        run = slice(first, first + len(history.rows.time))
        yield Sample(history, labels[run], keys[run])
        first = run.stop


def _unchanged[SummaryT](summary: SummaryT) -> SummaryT:
    return summary
