"""Blocks of features before they are computed: checked against the events, and given ancestors."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import polars as pl

from ehrscale.cohorts import Cohort
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.globs import matches
from ehrscale.features import Family
from ehrscale.features.ancestry import extend_ancestry, find_ancestry
from ehrscale.features.fitted import FittedBlock
from ehrscale.features.hierarchy import look_like_concept_ids
from ehrscale.features.hindsight import hindsight_codes
from ehrscale.features.selection import (
    chosen_codes,
    hierarchy_tables,
    refuse_ambiguous_icd,
)
from ehrscale.sources.base import Source
from ehrscale.sources.readers.files import stamp
from ehrscale.stages.context import Context
from ehrscale.store.backend import Backend
from ehrscale.store.cells import read_state
from ehrscale.store.keys import reuse_key
from ehrscale.store.parts import Parts
from ehrscale.store.records import EventsRecord, Part, Record
from ehrscale.store.units import (
    refuse_code_with_several_units,
    refuse_codes_that_differ_in_unit,
)


@dataclass(frozen=True)
class Block:
    """A block as it travels to workers, with its tables still in the store.

    Attributes:
        family: Its settings.
        state: The tables that it needs besides the events.
        columns: Its table of columns, if it was fitted elsewhere.
    """

    family: Family
    state: dict[str, Part]
    columns: Part | None = None

    @property
    def is_fitted_elsewhere(self) -> bool:
        """Whether its columns and its state are those of another version."""
        return self.columns is not None

    def load(self, parts: Parts) -> FittedBlock:
        """Read its tables.

        Args:
            parts: The store's parts.

        Returns:
            The block, ready to compute cells.
        """
        return FittedBlock(self.family, read_state(parts, self.state))


class _Ancestry(Record):
    part: Part


def prepare_blocks(
    context: Context,
    families: Mapping[str, Family],
    source: Source,
    cohort: Cohort | None,
    events: EventsRecord,
) -> dict[str, Block]:
    """Check the families against the events, and settle what the source and the cohort decide.

    Args:
        context: The store and the cluster.
        families: The pipeline's `features`.
        source: Where the events came from.
        cohort: The cohort, which may bar the codes that define its outcome.
        events: The stored events.

    Returns:
        The blocks by name, each with its ancestry if it has a hierarchy.
    """
    codes = context.backend.parts.read_frame(events.codes, ["code"]).to_series()
    barred = cohort.barred_globs(codes) if cohort else []
    blocks = {}
    for name, family in families.items():
        place = f"features.{name}"
        refuse_ambiguous_icd(family, codes, place)
        if not family.hierarchy:  # With one, its globs may name ancestors, and are checked later.
            family.check_codes(codes, place)
        _refuse_mixed_units(family, events, codes, place)
        _refuse_conflicting_facts(family, events, place)
        family = _with_defaults(family, source, codes)
        state = {}
        if family.hierarchy:
            state["ancestry"] = store_ancestry(context, family, source, events, place=place)
            if not state["ancestry"].rows:
                raise SpecError(
                    f"{place}.hierarchy: none of the block's codes has an ancestor in it. "
                    "Check that it writes codes as the events do. For ICD codes under a prefix of "
                    "your own, name them with `codes`. OMOP's concepts need `hierarchy: source`."
                )
        excluded = (*family.exclude, *barred, *hindsight_codes(family, codes))
        blocks[name] = Block(family.model_copy(update={"exclude": excluded}), state)
    return blocks


def store_ancestry(
    context: Context,
    family: Family,
    source: Source,
    events: EventsRecord,
    fitted: Part | None = None,
    place: str | None = None,
) -> Part:
    """Look up the ancestors of the events' codes, on a worker.

    Args:
        context: The store and the cluster.
        family: A family with a `hierarchy`.
        source: Where the events came from.
        events: The stored events.
        fitted: The ancestry of a fit elsewhere, to be extended.
        place: The block's place in a pipeline. With it, the block's globs must match something.

    Returns:
        The part that holds the ancestry.
    """
    look_up = partial(_store_ancestry, context.backend, family, source, events, fitted, place)
    return context.cluster.call(None, look_up)


def _store_ancestry(
    backend: Backend,
    family: Family,
    source: Source,
    events: EventsRecord,
    fitted: Part | None,
    place: str | None,
) -> Part:
    parts = backend.parts

    def look_up() -> _Ancestry:
        codes = parts.read_frame(events.codes, ["code"]).to_series()
        ancestry = find_ancestry(family, source, codes, place)
        if fitted:
            ancestry = extend_ancestry(parts.read_frame(fitted), ancestry)
        return _Ancestry(part=parts.write_frame("state", ancestry))

    tables = stamp([url for table in hierarchy_tables(family) for url in table.files()])
    # The key of the events covers the source's own vocabulary.
    key = reuse_key(find_ancestry, family, tables, events.request, fitted)
    return backend.receipts.once(key, _Ancestry, look_up).part


def _with_defaults(family: Family, source: Source, codes: pl.Series) -> Family:
    """Settle the options that default by the source, so that a stored block keeps them."""
    levels = source.has_levels() if family.levels is None else family.levels
    settled = {
        "levels": levels and family.takes_levels,
        "descendants": bool(family.hierarchy) and family.descendants is not False,
    }
    if family.hierarchy and family.concept_ids is None:
        settled["concept_ids"] = source.has_concept_ids() or look_like_concept_ids(codes)
    return family.model_copy(update=settled)


def _refuse_mixed_units(family: Family, events: EventsRecord, codes: pl.Series, place: str) -> None:
    if not family.needs_values:
        return
    used = codes.filter(chosen_codes(family, codes))
    if family.reads_only_facts:
        static = {code for source in events.sources for code in source.static_codes}
        used = used.filter(used.is_in(static))
    refuse_code_with_several_units(events.sources, used, place)
    allowed = codes.filter(~matches(codes, family.exclude))
    for group, globs in family.groups.items():
        members = allowed.filter(matches(allowed, globs))
        refuse_codes_that_differ_in_unit(events.sources, members, f"{place}.groups.{group}")


def _refuse_conflicting_facts(family: Family, events: EventsRecord, place: str) -> None:
    codes = pl.Series(sorted(events.conflicting_facts), dtype=pl.String)
    if family.reads_only_facts and len(used := codes.filter(chosen_codes(family, codes))):
        raise DataError(
            f"{place}: a subject has several values for the static fact '{used[0]}'. A fact that "
            "changes needs a time. Give it one in the source, or leave it out with `exclude`."
        )
