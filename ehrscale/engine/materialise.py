"""Feature blocks, computed in one pass over each partition's events."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial

from ehrscale.engine.context import Context
from ehrscale.errors import SpecError
from ehrscale.features import Family
from ehrscale.features.columns import Usage, UsageCounter, choose_columns
from ehrscale.features.history import HISTORY_COLUMNS, History
from ehrscale.spec import fingerprint
from ehrscale.store.layout import read_cells, read_events, write_cells
from ehrscale.store.manifest import BlockRecord, CohortRecord, EventPartition, EventsRecord, Part
from ehrscale.store.storage import Storage


def check_codes(storage: Storage, blocks: Mapping[str, Family], events: EventsRecord) -> None:
    codes = storage.parts.read_frame(events.codes, ["code"]).to_series()
    for name, family in blocks.items():
        family.check_codes(codes, f"features.{name}")


def materialise(
    context: Context, blocks: Mapping[str, Family], events: EventsRecord, cohort: CohortRecord
) -> dict[str, BlockRecord]:
    """Compute and fit the blocks that the store does not already hold."""
    storage = context.storage
    training_rows = cohort.splits["train"].rows
    if not training_rows:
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
    specs = {name: family.model_dump(mode="json") for name, family in blocks.items()}
    keys = {
        name: fingerprint("block", name, specs[name], family.extraction, data)
        for name, family in blocks.items()
    }
    records = {name: r for name in blocks if (r := storage.receipts.find(keys[name], BlockRecord))}
    if missing := {name: family for name, family in blocks.items() if name not in records}:
        parts, columns = context.cluster.map_and_merge(
            "computing features",
            _Extractor(storage, missing).extract,
            partitions,
            _merge,
            partial(_fit, storage, missing, training_rows, events.codes),
        )
        for name in missing:
            record = BlockRecord(
                spec=specs[name], columns=columns[name], parts=[part[name] for part in parts]
            )
            records[name] = storage.receipts.record(keys[name], record)
    return {name: records[name] for name in blocks}


def _data_key(events: EventPartition, cohort: Part) -> tuple[str, str]:
    return events.events.checksum, cohort.checksum


@dataclass(frozen=True)
class _Extractor:
    storage: Storage
    blocks: Mapping[str, Family]

    def extract(self, job: tuple[EventPartition, Part]) -> tuple[dict[str, Part], dict[str, Usage]]:
        parts, receipts = self.storage.parts, self.storage.receipts
        rows = parts.read_frame(job[1])
        is_training = (rows["split"] == "train").to_numpy(writable=True)

        @cache
        def history() -> History:
            text = ["text_value"] if any(f.needs_text for f in self.blocks.values()) else []
            return History.of(read_events(parts, job[0], [*HISTORY_COLUMNS, *text]), rows)

        written, usages = {}, {}
        for name, family in self.blocks.items():
            key = fingerprint("cells", family.extraction, _data_key(*job))
            measures = [measure.name for measure in family.measures]
            counter = UsageCounter(family, is_training)
            if part := receipts.find(key, Part):
                deque(counter.counting(read_cells(parts, part, measures)), maxlen=0)
            else:
                cells = counter.counting(family.extract(history()))
                part = receipts.record(key, write_cells(parts, measures, cells))
            written[name], usages[name] = part, counter.usage()
        return written, usages


def _merge(usages: list[dict[str, Usage]]) -> dict[str, Usage]:
    return {name: Usage.merge([usage[name] for usage in usages]) for name in usages[0]}


def _fit(
    storage: Storage,
    blocks: Mapping[str, Family],
    training_rows: int,
    codes: Part,
    usages: dict[str, Usage],
) -> dict[str, Part]:
    descriptions = storage.parts.read_frame(codes, ["code", "description"])
    return {
        name: storage.parts.write_frame(
            "columns", choose_columns(name, family, usages[name], training_rows, descriptions)
        )
        for name, family in blocks.items()
    }
