"""The features stage: every block's cells, in one pass over the events of the rows that need any.

As a task writes its cells (`cell_update.py`), it counts what the training rows see. Those counts
are merged, and choose the block's columns. So the choice of columns needs no second pass, and
changes no cell.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.core.subjects import Subjects, power_of_two
from ehrscale.features.columns import choose_columns, count_unfilled
from ehrscale.features.compatibility import behaviour_fingerprint, extraction_key
from ehrscale.features.fitted import FittedFeatures, reads_text, require_stays
from ehrscale.features.usage import Usage, UsageCounter
from ehrscale.stages.blocks import Block
from ehrscale.stages.cell_update import CellUpdate, NewCells, key_columns, weighted_keys
from ehrscale.stages.context import Context
from ehrscale.stages.fit_families import fit_families
from ehrscale.store.cell_merging import merge_layers
from ehrscale.store.cells import read_state
from ehrscale.store.changes import are_comparable
from ehrscale.store.events import StoredEvents
from ehrscale.store.keys import reuse_key
from ehrscale.store.layers import first_layer_to_merge
from ehrscale.store.manifest import PipelineContents
from ehrscale.store.parts import Parts
from ehrscale.store.records import (
    BlockRecord,
    CellFile,
    CohortRecord,
    EventsRecord,
    Part,
    content_of,
)
from ehrscale.store.rows import StoredRows
from ehrscale.store.streams import read_index, write_index

_FEWEST_MERGING_TASKS = 4
_Usages = dict[str, Usage]  # By block.
_Layers = list[list[CellFile]]


def materialise(
    context: Context,
    blocks: Mapping[str, Block],
    events: EventsRecord,
    cohort: CohortRecord,
    earlier: Iterable[PipelineContents] = (),
) -> dict[str, BlockRecord]:
    """Compute and store the cells that the store does not hold yet.

    Args:
        context: The store and the cluster.
        blocks: The blocks by name. Any that was not fitted elsewhere is fitted here.
        events: The stored events.
        cohort: The stored rows.
        earlier: Other versions. Each block builds on the first that has cells of its kind.

    Returns:
        Each block's record.
    """
    parts, receipts = context.backend.parts, context.backend.receipts
    blocks = _fit(context, blocks, events, cohort)
    data = StoredEvents.of(parts, events).content, events.codes, cohort.parts, cohort.deltas
    record_keys = {name: reuse_key(materialise, name, blocks[name], data) for name in blocks}
    records = {}
    for name, key in record_keys.items():
        if record := receipts.find(key, BlockRecord):
            records[name] = record

    def compute(names: Iterable[str], base: PipelineContents | None) -> None:
        some = {name: blocks[name] for name in names}
        for name, record in _compute(context, some, events, cohort, base).items():
            records[name] = receipts.record(record_keys[name], record)

    versions = iter(earlier)  # They are read only for as long as some block is missing.
    while len(records) < len(blocks) and (version := next(versions, None)):
        missing = {name: block for name, block in blocks.items() if name not in records}
        if bases := _bases_in(parts, version, missing, events, cohort):
            compute(bases, version.model_copy(update={"features": bases}))
    if len(records) < len(blocks):
        compute([name for name in blocks if name not in records], base=None)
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
        partial(_count_cells, StoredEvents.of(parts, events), cohort, blocks),
        Subjects.shared_out(len(cohort.parts)),
        _merge_usages,
        partial(_choose_columns_and_record, parts, blocks, events, cohort, {}),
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


def _patch_key(block: Block, cohort: CohortRecord) -> str:
    """The key of all that decides a block's cells and usage, but for its state and the data."""
    keys = key_columns(block.family, cohort)
    return reuse_key(CellUpdate, extraction_key(block.family), keys, block.is_fitted_elsewhere)


def _bases_in(
    parts: Parts,
    version: PipelineContents,
    blocks: Mapping[str, Block],
    events: EventsRecord,
    cohort: CohortRecord,
) -> dict[str, BlockRecord]:
    """For each block that can build on one of a version's, whatever its name there, that one."""
    if not (version.cohort and are_comparable(version.events, events)):
        return {}
    bases = {}
    for name, block in blocks.items():
        key = _patch_key(block, cohort)
        for record in version.features.values():
            if record.patch_key == key and _has_same_state(
                parts, record.state, block.state, version.events
            ):
                bases[name] = record
    needed = [version.events, version.cohort, *bases.values()]
    if bases and parts.intact([part for record in needed for part in record.stored_parts()]):
        return bases
    return {}


def _has_same_state(
    parts: Parts, old: Mapping[str, Part], new: Mapping[str, Part], old_events: EventsRecord
) -> bool:
    """Whether two states give the old events the same cells. New codes' ancestors do not count."""
    differing = {
        name for name in {*old, *new} if content_of(old.get(name)) != content_of(new.get(name))
    }
    if differing != {"ancestry"}:
        return not differing
    codes = parts.read_frame(old_events.codes, ["code"])
    before, now = (
        parts.read_frame(state["ancestry"], ["code", "parent"]).join(codes, "code").sort(pl.all())
        for state in (old, new)
    )
    return before.equals(now)


def _compute(
    context: Context,
    blocks: Mapping[str, Block],
    events: EventsRecord,
    cohort: CohortRecord,
    base: PipelineContents | None,
) -> dict[str, BlockRecord]:
    keys = {
        name: reuse_key(CellUpdate, extraction_key(block.family), block.state)
        for name, block in blocks.items()
    }
    update = CellUpdate(context.backend, blocks, keys, events, cohort, base)
    old = base.features if base else {}
    by_task, records = context.cluster.map_and_merge(
        "computing features",
        update.run,
        update.tasks(),
        _merge_usages,
        partial(_choose_columns_and_record, context.backend.parts, blocks, events, cohort, old),
    )
    whole = {}
    for name, record in records.items():
        added = [new_cells[name] for new_cells in by_task]
        layers = _add_layer_and_compact(
            context, blocks[name], cohort, old[name].layers if base else [], added
        )
        whole[name] = record.model_copy(update={"layers": layers})
    return whole


def _add_layer_and_compact(
    context: Context, block: Block, cohort: CohortRecord, old: _Layers, added: Sequence[NewCells]
) -> _Layers:
    """Lay new cells over the old, and merge the newest layers if that is due."""
    new_layer = [file for new_cells in added for file in new_cells.files]
    layers = [*old, new_layer] if new_layer else old
    sizes = [sum(file.cells.rows for file in layer) for layer in layers]
    if new_layer and sizes[-1] == cohort.rows:  # It hides every older cell.
        return [new_layer]
    due = [first_layer_to_merge(sizes), *(new_cells.outdated_layer for new_cells in added)]
    first = min((position for position in due if position is not None), default=None)
    if first is None:
        return layers
    share = min(sum(sizes[first:]) / cohort.rows, 1)
    # Even a small merge looks through all the cohort's rows, so it is shared out among a few tasks.
    count = power_of_two(max(2 * share * len(cohort.parts), _FEWEST_MERGING_TASKS))
    tasks = Subjects.shared_out(min(count, len(cohort.parts)))
    keys = key_columns(block.family, cohort)
    merge = partial(merge_layers, context.backend.parts, layers[first:], cohort, keys)
    merged = [
        file for files in context.cluster.map("merging features", merge, tasks) for file in files
    ]
    return [*layers[:first], merged] if merged else layers[:first]


def _count_cells(
    events: StoredEvents, cohort: CohortRecord, blocks: Mapping[str, Block], subjects: Subjects
) -> tuple[None, _Usages]:
    rows = StoredRows.of(cohort, subjects).read(events.parts)
    history = events.of_subjects(subjects).read(text=reads_text(b.family for b in blocks.values()))
    usages = {}
    for name, block in blocks.items():
        keys = weighted_keys(rows, key_columns(block.family, cohort), counts_all=False)
        counter = UsageCounter(block.family)
        cells = block.load(events.parts).cells(history, keys)
        for _ in counter.counting(cells, keys["weight"].to_numpy()):
            pass
        usages[name] = counter.usage()
    return None, usages


def _merge_usages(partitions: list[_Usages]) -> _Usages:
    return {name: Usage.merge([usages[name] for usages in partitions]) for name in partitions[0]}


def _choose_columns_and_record(
    parts: Parts,
    blocks: Mapping[str, Block],
    events: EventsRecord,
    cohort: CohortRecord,
    bases: Mapping[str, BlockRecord],
    usages: _Usages,
) -> dict[str, BlockRecord]:
    """Choose each block's columns, and make its record, still without its cells."""
    codes = parts.read_frame(events.codes, ["code", "description"])
    training_rows = cohort.splits["train"].rows
    records = {}
    for name, block in blocks.items():
        family = block.family
        counts = [usages[name]]
        if name in bases and (stored := bases[name].usage):
            counts.append(Usage(**read_index(parts, stored)))
        usage = Usage.merge(counts)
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
            measures=[measure.name for measure in family.measures],
            usage=write_index(parts, usage.tables()),
            patch_key=_patch_key(block, cohort),
        )
    return records
