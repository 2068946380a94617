"""A version's fitted features for events that are not in the store, with nothing refitted."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.events import sort_events
from ehrscale.core.revisions import resolve_revisions
from ehrscale.features.ancestry import extend_ancestry, find_ancestry
from ehrscale.features.compatibility import load_block
from ehrscale.features.fitted import FittedBlock, FittedFeatures
from ehrscale.features.hierarchy import structural_pairs
from ehrscale.features.selection import hierarchy_tables
from ehrscale.query.given_events import GivenEvents
from ehrscale.query.requests import Moment, RequestReader
from ehrscale.query.zones import mark_utc
from ehrscale.sources import source_of
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.matrix import FeatureBatch
from ehrscale.store.parts import Parts

_log = logging.getLogger(__name__)


class OnlineFeatures:
    """The readers and the fitted features of a batch job, in this process.

    Args:
        parts: The store's parts.
        manifest: The version.
        columns: Those of its columns that are to be computed.
    """

    def __init__(self, parts: Parts, manifest: PipelineManifest, columns: pl.DataFrame) -> None:
        self._manifest = manifest
        self._source = source_of(manifest.spec["events"])
        self._events = GivenEvents(manifest, self._source, columns["code"].unique())
        self._requests = RequestReader(manifest)
        names = columns["block"].unique(maintain_order=True)
        blocks = {name: load_block(parts, manifest, name) for name in names}
        self._features = FittedFeatures(blocks, columns)
        self._stored_codes = set(parts.read_frame(manifest.events.codes, ["code"])["code"])
        self._known_codes = self._stored_codes | set(columns["code"])

    def compute(
        self,
        events: Any,
        at: Moment | Iterable[Moment],
        stay_start: Moment | Iterable[Moment] | None,
    ) -> FeatureBatch:
        """Compute the columns for each subject of the events, at each time.

        Args:
            events: As for `GivenEvents.read`.
            at: One or more prediction times.
            stay_start: The start of the stay: one for all times, or one for each.

        Returns:
            The rows, by subject and time, and their values.
        """
        history = resolve_revisions(sort_events(self._events.read(events)))
        codes = set(history.codes.gather(np.unique(history["code"])))
        features = self._with_ancestors_of(codes - self._stored_codes)
        if codes and not self._knows_any(codes, features):
            raise DataError(
                "None of these events has a code that the version knows. Give codes as they are "
                f"stored, such as '{min(self._known_codes)}'."
            )
        subjects = history.ids.to_frame()
        if subjects.is_empty():  # A patient with no events is still scored.
            subjects = pl.DataFrame({"subject_id": [0]})
        rows = subjects.join(self._times(at, stay_start), how="cross", maintain_order="left_right")
        return FeatureBatch(mark_utc(rows, self._manifest), features.transform(history, rows))

    def _times(
        self, at: Moment | Iterable[Moment], stay_start: Moment | Iterable[Moment] | None
    ) -> pl.DataFrame:
        times = self._requests.times(at, "at", "earliest").to_frame("prediction_time")
        if stay_start is not None:
            starts = self._requests.times(stay_start, "stay_start", "earliest")
            if len(starts) == 1:
                starts = starts.new_from_index(0, len(times))
            if len(starts) != len(times):
                raise SpecError(
                    f"stay_start: give one time, or one for each of the {len(times)} in `at`."
                )
            times = times.with_columns(stay_start=starts)
        return times.sort("prediction_time", maintain_order=True)

    def _with_ancestors_of(self, new_codes: set[str]) -> FittedFeatures:
        """A code that the fit never saw may lie under an ancestor that it did."""
        blocks = dict(self._features.blocks)
        codes = pl.Series("code", sorted(new_codes), pl.String)
        looked_up = [name for name, block in blocks.items() if _reads_tables(block)]
        if not (new_codes and looked_up):
            return self._features
        for name in looked_up:
            family, state = blocks[name].family, blocks[name].state
            try:
                found = find_ancestry(family, self._source, codes)
            except DataError:
                # A model must score where only the store is at hand.
                _log.warning(
                    "The hierarchy of the block '%s' cannot be read here, so %d codes that the "
                    "fit never saw count under none of its tables' ancestors.",
                    name,
                    len(codes),
                )
                continue
            ancestry = extend_ancestry(state["ancestry"], found)
            blocks[name] = FittedBlock(family, {**state, "ancestry": ancestry})
        return replace(self._features, blocks=blocks)

    def _knows_any(self, codes: set[str], features: FittedFeatures) -> bool:
        """Whether the version has one of these codes, or one of their ancestors."""
        if not self._known_codes.isdisjoint(codes):
            return True
        given = pl.Series("code", sorted(codes), pl.String)
        for block in features.blocks.values():
            parents = set(structural_pairs(block.family, given)["parent"])
            if "ancestry" in block.state:
                parents |= set(
                    block.state["ancestry"].filter(pl.col("code").is_in(codes))["parent"]
                )
            if not self._known_codes.isdisjoint(parents):
                return True
        return False


def _reads_tables(block: FittedBlock) -> bool:
    """The structure of ICD and ATC codes is read as cells are computed, and needs no table."""
    return bool(hierarchy_tables(block.family)) or "source" in block.family.hierarchy
