"""Feature blocks, computed in one pass over each partition's events."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import polars as pl

from ehrscale.cohorts import Cohort
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.globs import matches
from ehrscale.core.schema import OBSERVATION_END
from ehrscale.core.spec import fingerprint
from ehrscale.features import Family
from ehrscale.features.columns import Usage, UsageCounter, choose_columns, count_unfilled
from ehrscale.features.compatibility import behaviour
from ehrscale.features.hierarchy import show_concept_ids
from ehrscale.features.history import History
from ehrscale.sources.base import Source
from ehrscale.sources.mapping.units import (
    refuse_code_with_several_units,
    refuse_codes_that_differ_in_unit,
)
from ehrscale.stages.ancestry import find_ancestry
from ehrscale.stages.context import Context
from ehrscale.stages.fit_families import learn
from ehrscale.store.backend import Backend
from ehrscale.store.layout import read_cells, read_events, read_state, write_cells
from ehrscale.store.manifest import (
    BlockRecord,
    CohortRecord,
    EventPartition,
    EventsRecord,
    Part,
    Record,
    content_of,
)

# Which of these starts a visit of OMOP tells, on arrival, whether it will end in an admission.
_EMERGENCY, _EMERGENCY_THEN_ADMITTED = "VISIT//9203", "VISIT//262"


@dataclass(frozen=True)
class Block:
    family: Family
    state: dict[str, Part]  # The tables that it needs besides the events.
    columns: Part | None = None  # Given if it was fitted elsewhere.

    @property
    def extraction(self) -> str:
        return fingerprint(self.family.extraction, content_of(self.state))


class _Ancestry(Record):
    part: Part


def prepare_blocks(
    context: Context,
    families: Mapping[str, Family],
    source: Source,
    cohort: Cohort | None,
    events: EventsRecord,
) -> dict[str, Block]:
    """Check the families against the events, and settle what the source and cohort decide."""
    codes = context.backend.parts.read_frame(events.codes, ["code"]).to_series()
    barred, blocks = cohort.barred(codes) if cohort else [], {}
    for name, family in families.items():
        place = f"features.{name}"
        family.check_icd_versions(codes, place)
        if not family.hierarchy:
            family.check_codes(codes, place)
        _refuse_mixed_units(family, events, codes, place)
        _refuse_torn_facts(family, events, place)
        levels = source.has_levels() if family.levels is None else family.levels
        settled = {
            "levels": levels and family.takes_levels,
            "descendants": bool(family.hierarchy) and family.descendants is not False,
        }
        if family.hierarchy and family.concept_ids is None:
            settled["concept_ids"] = source.has_concept_ids() or show_concept_ids(codes)
        family = family.model_copy(update=settled)
        hidden = [*barred, *_telling_of_the_future(family, codes)]
        state = {}
        if family.hierarchy:
            state["ancestry"] = ancestry(context, family, source, events, place=place)
            if not state["ancestry"].rows:
                raise SpecError(
                    f"features.{name}.hierarchy: none of the block's codes has an ancestor in it. "
                    "Check that it writes codes as the events do. For ICD codes under a prefix of "
                    "your own, name them with `codes`. OMOP's concepts need `hierarchy: source`."
                )
        blocks[name] = Block(
            family.model_copy(update={"exclude": (*family.exclude, *hidden)}), state
        )
    return blocks


def _telling_of_the_future(family: Family, codes: pl.Series) -> list[str]:
    """The codes that only hindsight gives, unless the block names them."""
    # An observation period often ends with the last record.
    telling = [OBSERVATION_END] if OBSERVATION_END in codes else []
    if _EMERGENCY_THEN_ADMITTED in codes:
        starts = pl.Series([_EMERGENCY, _EMERGENCY_THEN_ADMITTED])
        grouped = [glob for globs in family.groups.values() for glob in globs]
        telling += starts.filter(~matches(starts, grouped)).to_list()
    return [code for code in telling if code not in family.codes]


def ancestry(
    context: Context,
    family: Family,
    source: Source,
    events: EventsRecord,
    known: Part | None = None,
    place: str | None = None,
) -> Part:
    """The ancestors of these events' codes, and those that are `known` from a fit elsewhere."""
    return context.cluster.call(
        "", partial(_ancestry, context.backend, family, source, events, known, place)
    )


def _ancestry(
    backend: Backend,
    family: Family,
    source: Source,
    events: EventsRecord,
    known: Part | None,
    place: str | None,
) -> Part:
    def find() -> _Ancestry:
        codes = backend.parts.read_frame(events.codes, ["code"]).to_series()
        found = find_ancestry(family, source, codes, place)
        if known:
            fitted = backend.parts.read_frame(known)
            found = pl.concat([fitted, found.join(fitted, on="code", how="anti")])
        return _Ancestry(part=backend.parts.write_frame("state", found))

    inputs = family.extraction, family.hierarchy_stamp(), events.request, content_of(known)
    return backend.receipts.once(fingerprint("ancestry", inputs), _Ancestry, find).part


def _refuse_mixed_units(family: Family, events: EventsRecord, codes: pl.Series, place: str) -> None:
    if not family.needs_values:
        return
    used = codes.filter(family.chosen(codes))
    if family.reads_only_facts:
        used = used.filter(used.is_in({code for s in events.sources for code in s.static_codes}))
    refuse_code_with_several_units(events.sources, used, place)
    allowed = codes.filter(~matches(codes, family.exclude))
    for group, globs in family.groups.items():
        members = allowed.filter(matches(allowed, globs))
        refuse_codes_that_differ_in_unit(events.sources, members, f"{place}.groups.{group}")


def _refuse_torn_facts(family: Family, events: EventsRecord, place: str) -> None:
    torn = {code for partition in events.partitions for code in partition.torn_facts}
    codes = pl.Series(sorted(torn), dtype=pl.String)
    if family.reads_only_facts and len(used := codes.filter(family.chosen(codes))):
        raise DataError(
            f"{place}: a subject has several values for the static fact '{used[0]}'. A fact that "
            "changes needs a time. Give it one in the source, or leave it out with `exclude`."
        )


def materialise(
    context: Context,
    blocks: Mapping[str, Block],
    events: EventsRecord,
    cohort: CohortRecord,
    same_rows: CohortRecord | None = None,
) -> dict[str, BlockRecord]:
    """Compute the blocks that the store does not hold, and fit those that have no columns.

    A fold shares its cells with the cohort that has the `same_rows`.
    """
    backend, training_rows = context.backend, cohort.splits["train"].rows
    for name, block in blocks.items():
        if not (training_rows or block.columns):
            raise SpecError(
                "The cohort has no training rows, and a block's columns are chosen from those. "
                "Give the labels a `split` column, or set `cohort.splits: {train: 1}`."
            )
        if block.family.needs_stays and not cohort.has_stays:
            raise SpecError(
                f"features.{name}: the window `stay` needs the start of each row's stay. "
                "Give the labels a `stay_start` column, or the cohort `stay_start`."
            )
    blocks = {
        name: replace(b, state=learn(context, name, b.family, b.state, events, cohort))
        if b.family.learns and not b.columns
        else b
        for name, b in blocks.items()
    }
    partitions = list(
        zip(events.partitions, cohort.parts, (same_rows or cohort).parts, strict=True)
    )
    data = fingerprint(events.codes.checksum, content_of(partitions))
    keys = {
        name: fingerprint("block", name, b.family, b.extraction, data, content_of(b.columns))
        for name, b in blocks.items()
    }
    records = {name: r for name in blocks if (r := backend.receipts.find(keys[name], BlockRecord))}
    if missing := {name: block for name, block in blocks.items() if name not in records}:
        parts, finished = context.cluster.map_and_merge(
            "computing features",
            partial(_extract, backend, missing),
            partitions,
            _merge,
            partial(_finish, backend, missing, training_rows, events.codes),
        )
        for name, record in finished.items():
            whole = record.model_copy(update={"parts": [part[name] for part in parts]})
            records[name] = backend.receipts.record(keys[name], whole)
    return {name: records[name] for name in blocks}


def _extract(
    backend: Backend, blocks: Mapping[str, Block], job: tuple[EventPartition, Part, Part]
) -> tuple[dict[str, Part], dict[str, Usage]]:
    parts, receipts = backend.parts, backend.receipts
    rows = parts.read_frame(job[1])

    @cache
    def history() -> History:
        columns = sorted({name for b in blocks.values() for name in b.family.event_columns})
        return History.of(read_events(parts, job[0], columns), rows)

    written, usages = {}, {}
    for name, block in blocks.items():
        key = fingerprint("cells", block.extraction, job[0].events.checksum, job[2].checksum)
        measures = [measure.name for measure in block.family.measures]
        counted = rows["split"].eq_missing("train") | (block.columns is not None)
        counter = UsageCounter(block.family, counted.to_numpy(writable=True))
        if part := receipts.find(key, Part):
            deque(counter.counting(read_cells(parts, part, measures)), maxlen=0)
        else:
            cells = block.family.cells(history(), read_state(parts, block.state))
            part = receipts.record(key, write_cells(parts, measures, counter.counting(cells)))
        written[name], usages[name] = part, counter.usage()
    return written, usages


def _merge(usages: list[dict[str, Usage]]) -> dict[str, Usage]:
    return {name: Usage.merge([usage[name] for usage in usages]) for name in usages[0]}


def _finish(
    backend: Backend,
    blocks: Mapping[str, Block],
    training_rows: int,
    stored_codes: Part,
    usages: dict[str, Usage],
) -> dict[str, BlockRecord]:
    """Each block's record, still without its parts."""
    parts, records = backend.parts, {}
    codes = parts.read_frame(stored_codes, ["code", "description"])
    for name, block in blocks.items():
        family, usage = block.family, usages[name]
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
            kernels=family.extraction,
            behaviour=behaviour(family),
            state=block.state,
            facts=family.facts(state),
            columns=part,
            codes=len(used),
            absent_codes=used.filter(~used.is_in(present.implode())).to_list(),
            unfilled_columns=count_unfilled(columns, usage) if block.columns else 0,
            parts=[],
        )
    return records
