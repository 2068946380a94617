"""Feature blocks, computed in one pass over each partition's events."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import polars as pl

from ehrscale.engine.context import Context
from ehrscale.errors import SpecError
from ehrscale.features import Family
from ehrscale.features.columns import Usage, UsageCounter, choose_columns, count_unfilled
from ehrscale.features.history import HISTORY_COLUMNS, History
from ehrscale.features.probe import behaviour
from ehrscale.spec import fingerprint
from ehrscale.store.layout import read_cells, read_events, write_cells
from ehrscale.store.manifest import (
    BlockRecord,
    CohortRecord,
    EventPartition,
    EventsRecord,
    Part,
    content_of,
)
from ehrscale.store.storage import Storage


def check_codes(storage: Storage, blocks: Mapping[str, Family], events: EventsRecord) -> None:
    codes = storage.parts.read_frame(events.codes, ["code"]).to_series()
    for name, family in blocks.items():
        family.check_codes(codes, f"features.{name}")


def materialise(
    context: Context,
    blocks: Mapping[str, Family],
    events: EventsRecord,
    cohort: CohortRecord,
    fitted: Mapping[str, BlockRecord] | None = None,
) -> dict[str, BlockRecord]:
    """Compute the blocks that the store does not hold, and fit them unless they are `fitted`."""
    storage = context.storage
    training_rows = cohort.splits["train"].rows
    if not (training_rows or fitted):
        raise SpecError(
            "The cohort has no training rows, and a block's columns are chosen from those. "
            "Give the labels a `split` column, or set `cohort.splits: {train: 1}`."
        )
    for name, family in blocks.items():
        if family.needs_stays and not cohort.has_stays:
            raise SpecError(
                f"features.{name}: the window `stay` needs the start of each row's stay. "
                "Give the labels a `stay_start` column."
            )
    partitions = list(zip(events.partitions, cohort.parts, strict=True))
    data = fingerprint(events.codes.checksum, [_data_key(*partition) for partition in partitions])
    fits = {name: block.columns for name, block in (fitted or {}).items()}
    keys = {
        name: fingerprint(
            "block", name, family, family.extraction, data, content_of(fits.get(name))
        )
        for name, family in blocks.items()
    }
    records = {name: r for name in blocks if (r := storage.receipts.find(keys[name], BlockRecord))}
    if missing := {name: family for name, family in blocks.items() if name not in records}:
        parts, finished = context.cluster.map_and_merge(
            "computing features",
            _Extractor(storage, missing, counts_every_row=bool(fitted)).extract,
            partitions,
            _merge,
            _Fitter(storage, missing, training_rows, events.codes, fits).finish,
        )
        for name, record in finished.items():
            whole = record.model_copy(update={"parts": [part[name] for part in parts]})
            records[name] = storage.receipts.record(keys[name], whole)
    return {name: records[name] for name in blocks}


def _data_key(events: EventPartition, cohort: Part) -> tuple[str, str]:
    return events.events.checksum, cohort.checksum


@dataclass(frozen=True)
class _Extractor:
    storage: Storage
    blocks: Mapping[str, Family]
    counts_every_row: bool

    def extract(self, job: tuple[EventPartition, Part]) -> tuple[dict[str, Part], dict[str, Usage]]:
        parts, receipts = self.storage.parts, self.storage.receipts
        rows = parts.read_frame(job[1])
        counted = ((rows["split"] == "train") | self.counts_every_row).to_numpy(writable=True)

        @cache
        def history() -> History:
            text = ["text_value"] if any(f.needs_text for f in self.blocks.values()) else []
            return History.of(read_events(parts, job[0], [*HISTORY_COLUMNS, *text]), rows)

        written, usages = {}, {}
        for name, family in self.blocks.items():
            key = fingerprint("cells", family.extraction, _data_key(*job))
            measures = [measure.name for measure in family.measures]
            counter = UsageCounter(family, counted)
            if part := receipts.find(key, Part):
                deque(counter.counting(read_cells(parts, part, measures)), maxlen=0)
            else:
                cells = counter.counting(family.extract(history()))
                part = receipts.record(key, write_cells(parts, measures, cells))
            written[name], usages[name] = part, counter.usage()
        return written, usages


def _merge(usages: list[dict[str, Usage]]) -> dict[str, Usage]:
    return {name: Usage.merge([usage[name] for usage in usages]) for name in usages[0]}


@dataclass(frozen=True)
class _Fitter:
    storage: Storage
    blocks: Mapping[str, Family]
    training_rows: int
    codes: Part
    fitted: Mapping[str, Part]

    def finish(self, usages: dict[str, Usage]) -> dict[str, BlockRecord]:
        """Each block's record, still without its parts."""
        parts = self.storage.parts
        codes = parts.read_frame(self.codes, ["code", "description"])
        records = {}
        for name, family in self.blocks.items():
            if part := self.fitted.get(name):
                columns = parts.read_frame(part)
            else:
                columns = choose_columns(name, family, usages[name], self.training_rows, codes)
                part = parts.write_frame("columns", columns)
            by_prevalence = columns.sort("prevalence", descending=True, maintain_order=True)
            used = by_prevalence["code"].unique(maintain_order=True)
            # A family may make codes of its own, such as a static fact's levels.
            present = pl.concat([codes["code"], usages[name].codes["code"]])
            records[name] = BlockRecord(
                spec=family.model_dump(mode="json"),
                kernels=family.extraction,
                behaviour=behaviour(family),
                columns=part,
                codes=len(used),
                absent_codes=used.filter(~used.is_in(present.implode())).to_list(),
                unfilled_columns=count_unfilled(columns, usages[name]) if self.fitted else 0,
                parts=[],
            )
        return records
