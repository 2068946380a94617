"""The features stage: every block's cells, in one pass over each partition's events.

As a task writes its cells, it counts what the training rows see. Those counts are merged, and
choose the block's columns. So the choice of columns needs no second pass, and changes no cell.
"""

from collections.abc import Mapping
from functools import partial

import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.features.columns import choose_columns, count_unfilled
from ehrscale.features.compatibility import behaviour_fingerprint, extraction_key
from ehrscale.features.fitted import FittedFeatures, require_stays
from ehrscale.features.usage import Usage, UsageCounter
from ehrscale.stages.blocks import Block
from ehrscale.stages.context import Context
from ehrscale.stages.fit_families import fit_families
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.layout import read_cells, read_events, read_state, write_cells
from ehrscale.store.manifest import BlockRecord, CohortRecord, EventPartition, EventsRecord, Part
from ehrscale.store.parts import Parts

# One partition's events, and its rows of the cohort.
_Partition = tuple[EventPartition, Part]
_Usages = dict[str, Usage]  # By block.
_WHO_AND_WHEN = ("subject_id", "prediction_time", "stay_start")


def materialise(
    context: Context, blocks: Mapping[str, Block], events: EventsRecord, cohort: CohortRecord
) -> dict[str, BlockRecord]:
    """Compute and store the blocks that the store does not hold yet.

    Args:
        context: The store and the cluster.
        blocks: The blocks by name. Any that was not fitted elsewhere is fitted here.
        events: The stored events.
        cohort: The stored rows.

    Returns:
        Each block's record.
    """
    receipts = context.backend.receipts
    blocks = _fit(context, blocks, events, cohort)
    partitions = list(zip(events.partitions, cohort.parts, strict=True))
    # A block's record has one receipt, and each partition's cells have another. So new labels
    # make a new record from the same cells.
    record_keys = {
        name: reuse_key(materialise, name, block, events.codes, partitions)
        for name, block in blocks.items()
    }
    records = {}
    for name, key in record_keys.items():
        if record := receipts.find(key, BlockRecord):
            records[name] = record
    if missing := {name: block for name, block in blocks.items() if name not in records}:
        extraction_keys = {
            name: reuse_key(_store_cells, extraction_key(block.family), block.state)
            for name, block in missing.items()
        }
        parts_by_partition, new_records = context.cluster.map_and_merge(
            "computing features",
            partial(_store_cells, context.backend, missing, extraction_keys),
            partitions,
            _merge_usages,
            partial(_choose_columns_and_record, context.backend.parts, missing, events, cohort),
        )
        for name, record in new_records.items():
            cell_parts = [parts[name] for parts in parts_by_partition]
            whole = record.model_copy(update={"parts": cell_parts})
            records[name] = receipts.record(record_keys[name], whole)
    return {name: records[name] for name in blocks}


def fit_features(
    context: Context, blocks: Mapping[str, Block], events: EventsRecord, cohort: CohortRecord
) -> FittedFeatures:
    """Fit blocks as `materialise` does, and store none of their cells.

    Args:
        context: The store and the cluster.
        blocks: The blocks by name.
        events: The stored events.
        cohort: The stored rows.

    Returns:
        The fitted features, in memory.
    """
    parts = context.backend.parts
    blocks = _fit(context, blocks, events, cohort)
    _, records = context.cluster.map_and_merge(
        "choosing columns",
        partial(_count_cells, parts, blocks),
        list(zip(events.partitions, cohort.parts, strict=True)),
        _merge_usages,
        partial(_choose_columns_and_record, parts, blocks, events, cohort),
    )
    columns = pl.concat(parts.read_frame(record.columns) for record in records.values())
    return FittedFeatures({name: block.load(parts) for name, block in blocks.items()}, columns)


def _fit(
    context: Context, blocks: Mapping[str, Block], events: EventsRecord, cohort: CohortRecord
) -> dict[str, Block]:
    for name, block in blocks.items():
        if not (cohort.splits["train"].rows or block.is_fitted_elsewhere):
            raise SpecError(
                "The cohort has no training rows, and a block's columns are chosen from those. "
                "Give the labels a `split` column, or set `cohort.splits: {train: 1}`."
            )
        require_stays(name, block.family, has_stays=cohort.has_stays)
    return fit_families(context, blocks, events, cohort)


def _store_cells(
    backend: Backend,
    blocks: Mapping[str, Block],
    extraction_keys: Mapping[str, str],
    partition: _Partition,
) -> tuple[dict[str, Part], _Usages]:
    """The task for one partition. Cells that the store holds are only counted again."""
    parts = backend.parts
    receipts = backend.receipts
    events, cohort_part = partition
    rows = parts.read_frame(cohort_part)
    # Cells depend on who is predicted when. Labels and splits can change at no cost.
    when = rows.select(name for name in _WHO_AND_WHEN if name in rows)
    inputs_key = reuse_key(_store_cells, events.events, when)
    cell_keys = {
        name: reuse_key(_store_cells, extraction_keys[name], inputs_key) for name in blocks
    }
    stored = {name: receipts.find(key, Part) for name, key in cell_keys.items()}
    missing = {name: block.load(parts) for name, block in blocks.items() if not stored[name]}
    features = FittedFeatures(missing)
    computed = {}
    if features.blocks:
        computed = features.cells(read_events(parts, events, features.event_columns), rows)
    written, usages = {}, {}
    for name, block in blocks.items():
        measures = [measure.name for measure in block.family.measures]
        counter = _counter(block, rows)
        if part := stored[name]:
            counter.count(read_cells(parts, part, measures))
        else:
            part = write_cells(parts, measures, counter.counting(computed[name]))
            part = receipts.record(cell_keys[name], part)
        written[name] = part
        usages[name] = counter.usage()
    return written, usages


def _count_cells(
    parts: Parts, blocks: Mapping[str, Block], partition: _Partition
) -> tuple[None, _Usages]:
    events, cohort_part = partition
    rows = parts.read_frame(cohort_part)
    features = FittedFeatures({name: block.load(parts) for name, block in blocks.items()})
    computed = features.cells(read_events(parts, events, features.event_columns), rows)
    usages = {}
    for name, block in blocks.items():
        counter = _counter(block, rows)
        counter.count(computed[name])
        usages[name] = counter.usage()
    return None, usages


def _counter(block: Block, rows: pl.DataFrame) -> UsageCounter:
    """A block that was fitted elsewhere counts every row, to say which columns stay empty."""
    is_counted = rows["split"].eq_missing("train") | block.is_fitted_elsewhere
    return UsageCounter(block.family, is_counted.to_numpy(writable=True))


def _merge_usages(partitions: list[_Usages]) -> _Usages:
    return {name: Usage.merge([usages[name] for usages in partitions]) for name in partitions[0]}


def _choose_columns_and_record(
    parts: Parts,
    blocks: Mapping[str, Block],
    events: EventsRecord,
    cohort: CohortRecord,
    usages: _Usages,
) -> dict[str, BlockRecord]:
    """Choose each block's columns, and make its record, still without the parts of its cells."""
    codes = parts.read_frame(events.codes, ["code", "description"])
    training_rows = cohort.splits["train"].rows
    records = {}
    for name, block in blocks.items():
        family = block.family
        usage = usages[name]
        state = read_state(parts, block.state)
        if part := block.columns:
            columns = parts.read_frame(part)
        else:
            columns = choose_columns(name, family, usage, training_rows, codes, state)
            part = parts.write_frame("columns", columns)
        by_prevalence = columns.sort("prevalence", descending=True, maintain_order=True)
        used = by_prevalence["code"].unique(maintain_order=True)
        # A family may make codes of its own, such as a static fact's levels.
        present = pl.concat([codes["code"], usage.codes["code"]])
        records[name] = BlockRecord(
            spec=family.model_dump(mode="json"),
            kernels=extraction_key(family),
            behaviour=behaviour_fingerprint(family),
            state=block.state,
            facts=family.facts(state),
            columns=part,
            codes=len(used),
            absent_codes=used.filter(~used.is_in(present.implode())).to_list(),
            unfilled_columns=count_unfilled(columns, usage) if block.is_fitted_elsewhere else 0,
            parts=[],
        )
    return records
