"""Applying a version's fitted features and model to other data."""

from collections.abc import Iterable
from dataclasses import dataclass

from ehrscale.core.errors import DataError, StoreError
from ehrscale.features.compatibility import load_block
from ehrscale.pipeline.spec import Fitted
from ehrscale.sources.base import Source, SourceTable
from ehrscale.sources.mapping.labels import split_table
from ehrscale.stages.blocks import Block, store_ancestry
from ehrscale.stages.cohort_update import without_deltas
from ehrscale.stages.context import RunContext
from ehrscale.stages.features import materialise
from ehrscale.store.backend import Backend
from ehrscale.store.manifest import Origin, PipelineContents, PipelineManifest
from ehrscale.store.matrix import read_columns
from ehrscale.store.records import BlockRecord, CohortRecord, EventsRecord
from ehrscale.store.units import FittedUnits, units_by_code


@dataclass(frozen=True)
class StoredFit:
    """A version whose features and model a pipeline applies as they are.

    Attributes:
        spec: The pipeline's `fitted`.
        manifest: The version.
        origin: Where its fit was learned, which is another version if it only applies one too.
    """

    spec: Fitted
    manifest: PipelineManifest
    origin: Origin

    @classmethod
    def of(cls, context: RunContext, spec: Fitted) -> StoredFit:
        """Find the version that a pipeline names.

        Args:
            context: The store and the cluster.
            spec: The pipeline's `fitted`.

        Returns:
            The fit.
        """
        manifest = context.backend.versions.get(spec.version).as_pipeline()
        if manifest.cohort is None or not manifest.features:
            raise StoreError(f"fitted: {manifest.reference} has no features. Name another version.")
        origin = manifest.origin or Origin(
            reference=manifest.reference,
            spec=manifest.spec,
            sources=[
                file.model_copy(update={"set_aside_parts": []}) for file in manifest.source_files
            ],
            cohort=without_deltas(context, manifest.cohort).parts,
        )
        return cls(spec, manifest, origin)

    def split_tables(self, backend: Backend) -> list[SourceTable]:
        """Give the fit's splits, so that a subject that was learned is not scored as held out.

        Args:
            backend: The store.

        Returns:
            A table of subjects and splits, or none if the subjects are other people.
        """
        if self.spec.other_subjects:
            return []
        for part in self.origin.cohort:
            backend.parts.verify(part)
        urls = [backend.files.url_of(part.path) for part in self.origin.cohort]
        return [split_table(Origin.TABLE, urls)]

    def materialise(
        self,
        context: RunContext,
        source: Source,
        events: EventsRecord,
        cohort: CohortRecord,
        earlier: Iterable[PipelineContents],
    ) -> dict[str, BlockRecord]:
        """Compute and store the fitted blocks for other rows.

        Args:
            context: The store and the cluster.
            source: Where the other events came from.
            events: Those events.
            cohort: The other rows.
            earlier: Versions whose cells may be built on.

        Returns:
            Each block's record, with the columns of the fit.
        """
        model = self.manifest.model
        fitted = self.manifest.features
        if model and cohort.label_type not in (None, model.label_type):
            raise DataError(
                f"{self.manifest.reference} predicts {model.label_type} labels, and this cohort "
                f"has {cohort.label_type} labels. Set cohort.label or cohort.label_type."
            )
        wanted = {}
        for name, block in fitted.items():
            family = load_block(context.backend.parts, self.manifest, name).family
            state = dict(block.state)
            if known := state.get("ancestry"):  # A new code may lie under a fitted ancestor.
                state["ancestry"] = store_ancestry(context, family, source, events, known)
            wanted[name] = Block(family, state, block.columns)
        used = read_columns(context.backend.parts, fitted)["code"].unique()
        units = units_by_code(events.sources)
        pairs = [(code, unit) for code in units for unit in units[code]]
        FittedUnits(self.manifest, used).check(pairs)
        blocks = materialise(context, wanted, events, cohort, earlier)
        if all(len(block.absent_codes) == block.codes for block in blocks.values()):
            examples = [code for block in blocks.values() for code in block.absent_codes[:3]]
            raise DataError(
                f"None of the codes that {self.manifest.reference} was fitted on is in these "
                f"events. Map them to its codes, which look like: {', '.join(examples)}."
            )
        return blocks
