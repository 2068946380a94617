"""Fitting the families that learn, in passes over the training rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.spec import fingerprint
from ehrscale.features import Family
from ehrscale.features.training import Item, Sample, Shared, Summary, Training, summarise_rows
from ehrscale.stages.context import Context
from ehrscale.store.layout import read_events, read_state
from ehrscale.store.manifest import (
    CohortRecord,
    EventPartition,
    EventsRecord,
    Part,
    Record,
    content_of,
)
from ehrscale.store.parts import Parts


class _State(Record):
    parts: dict[str, Part]


def learn(
    context: Context,
    name: str,
    family: Family,
    state: dict[str, Part],
    events: EventsRecord,
    cohort: CohortRecord,
) -> dict[str, Part]:
    """The block's state, with what it learns from the cohort's training rows."""
    if family.needs_labels and not (
        cohort.label_type == "boolean" and cohort.splits["train"].labelled
    ):
        raise DataError(
            f"features.{name} learns from training labels that are true or false, and the cohort "
            "has none. Give it such labels, or remove the block."
        )
    jobs = list(zip(events.partitions, cohort.parts, strict=True))

    def fit() -> _State:
        counts = cohort.splits["train"]
        rows = counts.labelled if family.needs_labels else counts.rows
        learned = family.fitted(_Stored(context, f"fitting {name}", family, state, jobs, rows))
        parts = context.backend.parts
        return _State(parts={key: parts.write_frame("state", t) for key, t in learned.items()})

    key = fingerprint("state", family, family.extraction, content_of([state, jobs]))
    return state | context.backend.receipts.once(key, _State, fit).parts


@dataclass
class _Stored(Training):
    context: Context
    label: str
    family: Family
    state: dict[str, Part]
    jobs: list[tuple[EventPartition, Part]]
    rows: int

    def reduce(
        self, summarise: Callable[[Sample], Summary], merge: Callable[[list[Summary]], Summary]
    ) -> Summary:
        work = partial(
            _summarise, self.context.backend.parts, self.family, self.state, summarise, merge
        )
        found: Summary = self.context.cluster.map_and_merge(
            self.label, work, self.jobs, merge, _same
        )[1]
        return found

    def spread(
        self, work: Callable[[Shared, Item], Summary], shared: Shared, items: Sequence[Item]
    ) -> list[Summary]:
        return self.context.cluster.map(self.label, partial(work, shared), items)


def _summarise(
    parts: Parts,
    family: Family,
    state: dict[str, Part],
    summarise: Callable[[Sample], Summary],
    merge: Callable[[list[Summary]], Summary],
    job: tuple[EventPartition, Part],
) -> tuple[None, Summary]:
    rows = parts.read_frame(job[1]).filter(split="train")
    rows = (
        rows.drop_nulls("label") if family.needs_labels else rows.with_columns(label=pl.lit(False))
    )
    events = read_events(parts, job[0], family.event_columns)
    ancestry = read_state(parts, state).get("ancestry")
    return None, summarise_rows(family, ancestry, events, rows, summarise, merge)


def _same(value: Any) -> Any:
    return value
