"""Manifests. One is all that a reader needs to find a version's data.

A version is a pipeline's (`PipelineManifest`) or a study's (`StudyManifest`). The names of all
fields here are keys in stored JSON, so none can be renamed, and a new one needs a default.
"""

from datetime import datetime
from typing import Any, ClassVar

from ehrscale.store.records import (
    BlockRecord,
    CohortRecord,
    EventsRecord,
    Part,
    Record,
    SourceFile,
)
from ehrscale.store.results import (
    Evaluation,
    ModelRecord,
    StudyRecord,
)

# Raise it for any new key that refers to parts, because an older release's gc would delete them.
FORMAT = 2


class Origin(Record):
    """Where a fit was learned, for a version that only applies it. It outlives that source.

    Attributes:
        reference: The version that learned it, as `NAME@N`.
        spec: That version's pipeline.
        sources: That version's files.
        cohort: That version's rows, which say who was trained on.
    """

    TABLE: ClassVar[str] = "fitted"  # The name of its splits among a cohort's sources.

    reference: str
    spec: dict[str, Any]
    sources: list[SourceFile]
    cohort: list[Part]


class Publication(Record):
    """When and as what a version was published.

    Attributes:
        format: The store format in which it was written.
        name: Its pipeline's or study's.
        version: Counts from 1 under that name.
        created: In UTC.
        writer: Random, so that a writer recognises its own manifest.
        libraries: The versions of the libraries that made it.
    """

    format: int
    name: str
    version: int
    created: datetime
    writer: str
    libraries: dict[str, str]

    @property
    def reference(self) -> str:
        """The version as `NAME@N`."""
        return f"{self.name}@{self.version}"


class PipelineContents(Record):
    """What a pipeline's run made. Stages that it did not reach are None or empty.

    Attributes:
        spec: The pipeline as it was written.
        events: Every version has them.
        cohort: The rows to predict for.
        features: By block, in the pipeline's order.
        model: Trained by this run, or taken from `origin`.
        held_out: The model's evaluation, if there are labelled held-out rows.
        origin: Only for a version that applies another's fit.
        built_on: The version whose events, or whose features too, it took as they were.
    """

    spec: dict[str, Any]
    events: EventsRecord
    cohort: CohortRecord | None = None
    features: dict[str, BlockRecord] = {}
    model: ModelRecord | None = None
    held_out: Evaluation | None = None
    origin: Origin | None = None
    built_on: str | None = None

    @property
    def source_files(self) -> list[SourceFile]:
        """The user's files: those of the events, and then those of the cohort."""
        cohort_files = self.cohort.sources if self.cohort else []
        user_files = [file for file in cohort_files if file.table != Origin.TABLE]
        return [*self.events.sources, *user_files]

    @property
    def all_events(self) -> list[EventsRecord]:
        """Every set of events that the version holds. A pipeline has one."""
        return [self.events]

    @property
    def all_cohorts(self) -> list[CohortRecord]:
        """Every cohort that the version holds. A pipeline has at most one."""
        return [self.cohort] if self.cohort else []

    @property
    def all_specs(self) -> list[dict[str, Any]]:
        """Every spec that names a source of the version."""
        return [self.spec]

    def published(self, publication: Publication) -> PipelineManifest:
        """Make the manifest of a version with these contents.

        Args:
            publication: The name and number that it is to have.

        Returns:
            The manifest, which is not yet written.
        """
        return PipelineManifest(**dict(self), **dict(publication))


class StudyContents(Record):
    """What a study made.

    Attributes:
        spec: The pipeline of its first data set, as far as the cohort.
        study: Its design, data sets and results.
    """

    spec: dict[str, Any]
    study: StudyRecord

    @property
    def all_events(self) -> list[EventsRecord]:
        """The events of each data set."""
        return [dataset.events for dataset in self.study.datasets]

    @property
    def all_cohorts(self) -> list[CohortRecord]:
        """The cohort of each data set."""
        return [dataset.cohort for dataset in self.study.datasets]

    @property
    def all_specs(self) -> list[dict[str, Any]]:
        """Every spec that names a source of the version."""
        return [self.spec, self.study.spec]

    def published(self, publication: Publication) -> StudyManifest:
        """Make the manifest of a version with these contents.

        Args:
            publication: The name and number that it is to have.

        Returns:
            The manifest, which is not yet written.
        """
        return StudyManifest(**dict(self), **dict(publication))


class PipelineManifest(Publication, PipelineContents):
    """A pipeline's version."""

    def as_pipeline(self) -> PipelineManifest:
        """Give this version itself. See `StudyManifest.as_pipeline`.

        Returns:
            A pipeline's manifest, with the same name and number.
        """
        return self

    def stored_fields(self) -> dict[str, Any]:
        """Give the JSON that the store holds for this version.

        Returns:
            Plain data without the checksum. Both kinds of version have the same keys.
        """
        return self.model_dump(mode="json") | {"study": None}


class StudyManifest(Publication, StudyContents):
    """A study's version."""

    def as_pipeline(self) -> PipelineManifest:
        """Give the study's first data set, as a pipeline's version that ends at its cohort.

        This is what a study's name stands for where a command wants events or a cohort.

        Returns:
            A pipeline's manifest, with the same name and number.
        """
        first = self.study.datasets[0]
        contents = PipelineContents(spec=self.spec, events=first.events, cohort=first.cohort)
        publication = {name: getattr(self, name) for name in Publication.model_fields}
        return contents.published(Publication(**publication))

    def stored_fields(self) -> dict[str, Any]:
        """Give the JSON that the store holds for this version.

        The format requires a pipeline's keys of every version, so they repeat the first data set.

        Returns:
            Plain data without the checksum. Both kinds of version have the same keys.
        """
        return self.as_pipeline().stored_fields() | {"study": self.study.model_dump(mode="json")}


AnyManifest = PipelineManifest | StudyManifest


def manifest_from(fields: dict[str, Any]) -> AnyManifest:
    """Make a manifest of the right kind from its stored JSON.

    Args:
        fields: As `stored_fields` gives them.

    Returns:
        A study's manifest if `study` is set, and otherwise a pipeline's.

    Raises:
        ValueError: If the fields are not those of a manifest.
    """
    kind = PipelineManifest if fields.get("study") is None else StudyManifest
    return kind.model_validate(fields)
