"""Applying a version's fitted features and model to other data."""

from dataclasses import dataclass

from ehrscale.core.errors import DataError, StoreError
from ehrscale.features.compatibility import load_block
from ehrscale.features.matrix import read_columns
from ehrscale.pipeline.spec import Fitted, Pipeline
from ehrscale.sources import Omop
from ehrscale.sources.base import Piece, Source, SourceTable
from ehrscale.sources.mapping.labels import LabelReader
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.units import FittedUnits, units_by_code
from ehrscale.stages.blocks import Block, store_ancestry
from ehrscale.stages.context import RunContext
from ehrscale.stages.features import materialise
from ehrscale.store.backend import Backend
from ehrscale.store.manifest import BlockRecord, CohortRecord, EventsRecord, Manifest, Origin


def read_as_fitted(pipeline: Pipeline, backend: Backend) -> Pipeline:
    """OMOP's units are part of its codes, so they are named as they were for the fit."""
    source = pipeline.events
    if not (pipeline.fitted and isinstance(source, Omop)) or "units" in source.model_fields_set:
        return pipeline
    manifest = backend.versions.get(pipeline.fitted.version)
    events = manifest.spec["events"]
    is_older = manifest.events.read_by_first_release
    if events["format"] == "omop" and (is_older or events.get("units") == "source"):
        source = source.model_copy(update={"units": "source"})
    return pipeline.model_copy(update={"events": source})


@dataclass(frozen=True)
class Application:
    spec: Fitted
    manifest: Manifest
    origin: Origin

    @classmethod
    def of(cls, backend: Backend, spec: Fitted) -> "Application":
        manifest = backend.versions.get(spec.version)
        if manifest.cohort is None or not manifest.features:
            raise StoreError(f"fitted: {manifest.reference} has no features. Name another version.")
        origin = manifest.origin or Origin(
            reference=manifest.reference,
            spec=manifest.spec,
            sources=[s.model_copy(update={"set_aside_parts": []}) for s in manifest.source_files],
            cohort=manifest.cohort.parts,
        )
        return cls(spec, manifest, origin)

    def split_tables(self, backend: Backend) -> list[SourceTable]:
        """The splits of the fit, so that a subject that was learned is not scored as held out."""
        if self.spec.other_subjects:
            return []
        for part in self.origin.cohort:
            backend.parts.verify(part)
        reader = LabelReader(Layout.of(subject="subject_id", split="split"))
        pieces = [Piece.file(backend.files.url_of(part.path)) for part in self.origin.cohort]
        return [SourceTable(Origin.TABLE, pieces, reader)]

    def materialise(
        self, context: RunContext, source: Source, events: EventsRecord, cohort: CohortRecord
    ) -> dict[str, BlockRecord]:
        model, fitted = self.manifest.model, self.manifest.features
        if model and cohort.label_type not in (None, model.label_type):
            raise DataError(
                f"{self.manifest.reference} predicts {model.label_type} labels, and this cohort "
                f"has {cohort.label_type} labels. Set cohort.label or cohort.label_type."
            )
        given = {}
        for name, block in fitted.items():
            family = load_block(context.backend.parts, self.manifest, name).family
            state = dict(block.state)
            if known := state.get("ancestry"):  # A new code may lie under a fitted ancestor.
                state["ancestry"] = store_ancestry(context, family, source, events, known)
            given[name] = Block(family, state, block.columns)
        used = read_columns(context.backend.parts, fitted)["code"].unique()
        units = units_by_code(events.sources).items()
        FittedUnits(self.manifest, used).check((code, u) for code, names in units for u in names)
        blocks = materialise(context, given, events, cohort)
        if all(len(block.absent_codes) == block.codes for block in blocks.values()):
            examples = [code for block in blocks.values() for code in block.absent_codes[:3]]
            raise DataError(
                f"None of the codes that {self.manifest.reference} was fitted on is in these "
                f"events. Map them to its codes, which look like: {', '.join(examples)}."
            )
        return blocks
