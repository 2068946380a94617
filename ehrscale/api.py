"""The Python API. The CLI is a thin skin over it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import polars as pl

from ehrscale.cluster.base import Cluster, Threads
from ehrscale.cluster.progress import Bars, Progress
from ehrscale.core.errors import SpecError, unknown
from ehrscale.core.locations import absolute, store_url
from ehrscale.pipeline.file import load_pipeline, load_spec
from ehrscale.pipeline.run import PublishedRun, run_pipeline
from ehrscale.pipeline.spec import Pipeline, Stage
from ehrscale.pipeline.summary import Summary, lineage, summarise
from ehrscale.query.diff import Difference, diff
from ehrscale.query.events import EventSet
from ehrscale.query.export import replacing
from ehrscale.query.features import FeatureSet
from ehrscale.query.model import Model
from ehrscale.query.protection import refuse_overwriting
from ehrscale.sources.base import SET_ASIDE
from ehrscale.sources.readers.files import exists
from ehrscale.store.backend import Backend
from ehrscale.store.jobs import Job
from ehrscale.store.layout import read_state
from ehrscale.store.manifest import Manifest
from ehrscale.store.upkeep import Collected, Verified, collect_garbage, holds_subject, verify
from ehrscale.store.versions import Versions

if TYPE_CHECKING:
    from distributed import Client

    from ehrscale.studies.results import StudyResults
    from ehrscale.studies.spec import Study

Path = str | os.PathLike[str]

DEMO = os.path.join(os.path.dirname(__file__), "demo.yaml")


class Store:
    """A store at a path or an fsspec URL: `EHRSCALE_STORE` or `./ehrscale-store` by default.

    Methods take `NAME`, for the latest version, `NAME@N` or `NAME@TAG`.
    """

    def __init__(self, url: Path | None = None) -> None:
        self.url = store_url(url)
        self._backend = Backend(self.url)

    def __repr__(self) -> str:
        return f"Store({self.url!r})"

    def manifest(self, name: str, version: int | str | None = None) -> Manifest:
        return self._versions.get(name if version is None else f"{name}@{version}")

    def features(self, name: str, version: int | str | None = None) -> FeatureSet:
        return FeatureSet.of(self._backend.parts, self.manifest(name, version))

    def model(self, name: str, version: int | str | None = None) -> Model:
        return Model(self._backend.parts, self.manifest(name, version))

    def study(self, name: str, version: int | str | None = None) -> "StudyResults":
        from ehrscale.studies.results import StudyResults

        return StudyResults(self._backend.parts, self.manifest(name, version))

    def learned(self, name: str, block: str) -> dict[str, pl.DataFrame]:
        """The tables that a block has learned, such as its shapelets, weights or cuts."""
        blocks = self.manifest(name).features
        if block not in blocks:
            raise SpecError(unknown("block", block, blocks))
        return dict(read_state(self._backend.parts, blocks[block].state))

    def report(self, name: str, output: Path | None = None, *, min_count: int = 11) -> str:
        """One self-contained HTML page on a run or a study, also written to any `output`."""
        from ehrscale.report.page import render

        if output:
            self.check_output(name, output)
        page = render(self._backend.parts, self.manifest(name), min_count)
        if output:
            with replacing(output) as file:
                file.write(page.encode())
        return page

    def check_output(self, name: str, output: Path) -> None:
        """Refuse an export that would replace or join a source, or lie among the store's files.

        Args:
            name: The version to be exported, as `NAME` or `NAME@N`.
            output: The file or folder to be written.

        Raises:
            EhrscaleError: If writing there would do harm.
        """
        refuse_overwriting(output, self._backend.files, self.manifest(name))

    def events(self, name: str, version: int | str | None = None) -> EventSet:
        return EventSet(self._backend.parts, self.manifest(name, version))

    def set_aside(self, name: str, version: int | str | None = None) -> pl.DataFrame:
        """The source rows that could not be used, with their file, line and reason."""
        sources = self.manifest(name, version).events.sources
        frames = [self._backend.parts.read_frame(p) for s in sources for p in s.set_aside_parts]
        return pl.concat([pl.DataFrame(schema=SET_ASIDE), *frames], how="diagonal")

    def ls(self, name: str | None = None, *, subject: int | str | None = None) -> list[Summary]:
        """A summary of each version: all, one pipeline's, or those that hold a subject."""
        if not (name or self._backend.exists()):
            return []
        versions, summaries = self._versions, []
        for each in [versions.locate(name)[0]] if name else versions.names():
            tags = versions.tags(each)
            summaries += [
                _tagged(m, tags)
                for m in reversed(list(versions.history(each)))
                if subject is None or holds_subject(self._backend.parts, m, subject)
            ]
        return summaries

    def describe(self, name: str, version: int | str | None = None) -> Summary:
        """A version's summary, with its tags, lineage, spec and library versions."""
        manifest = self.manifest(name, version)
        return _tagged(manifest, self._versions.tags(manifest.name)) | {
            "lineage": lineage(manifest),
            "spec": manifest.spec,
            "libraries": manifest.libraries,
        }

    def diff(self, a: str, b: str) -> Difference:
        return diff(self._backend.parts, self.manifest(a), self.manifest(b))

    def tag(self, reference: str, tag: str, *, move: bool = False) -> str:
        """Returns the tagged version as `NAME@N`."""
        return self._versions.tag(reference, tag, move=move).reference

    def untag(self, name: str, tag: str) -> None:
        self._versions.untag(name, tag)

    def verify(self, reference: str | None = None) -> Verified:
        """Check one version, a bare name's versions, or the whole store."""
        located = [self._versions.locate(reference)] if reference else []
        located = located or [(name, None) for name in self._versions.names()]
        return verify(self._backend, [(n, i) for n, one in located for i in self._numbers(n, one)])

    def drop(self, *references: str, all_versions: bool = False) -> list[str]:
        """Drop versions for good. Their files stay until `gc`."""
        chosen = []
        for name, number in map(self._versions.locate, references):
            if number is None and not all_versions:
                raise SpecError(f"Say which version to drop, as in {name}@1, or give --all.")
            chosen += [(name, each) for each in self._numbers(name, number)]
        self._versions.drop(chosen)
        return [f"{name}@{number}" for name, number in sorted(set(chosen))]

    def gc(self, *, dry_run: bool = False) -> Collected:
        """Remove the parts that no version needs. It refuses while a run is in flight."""
        self._backend.require()
        return collect_garbage(self._backend, dry_run=dry_run)

    def jobs(self) -> list[Job]:
        """The submitted jobs, oldest first."""
        return Job.all(self._backend.files) if self._backend.exists() else []

    def job(self, id: str) -> Job:
        self._backend.require()
        return Job(self._backend.files, id)

    @property
    def _versions(self) -> Versions:
        self._backend.require()
        return self._backend.versions

    def _numbers(self, name: str, number: int | None) -> list[int]:
        return [number] if number else self._versions.numbers(name)


@dataclass(frozen=True, repr=False)
class Result(PublishedRun):
    """An outcome, with the way to its features and its model."""

    store: Store

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def metrics(self) -> dict[str, float | None]:
        return self.manifest.held_out.metrics if self.manifest.held_out else {}

    @property
    def events(self) -> EventSet:
        return self.store.events(self.name, self.version)

    @property
    def attrition(self) -> pl.DataFrame:
        """The rows and subjects that each of the cohort's rules leaves."""
        steps = self.manifest.cohort.attrition if self.manifest.cohort else []
        return pl.DataFrame([step.model_dump() for step in steps])

    @property
    def features(self) -> FeatureSet:
        return self.store.features(self.name, self.version)

    @property
    def model(self) -> Model:
        return self.store.model(self.name, self.version)


def run(
    pipeline: Pipeline | Mapping[str, Any] | Path,
    *,
    store: Store | Path | None = None,
    client: "Client | None" = None,
    scheduler: Path | None = None,
    tls: Path | None = None,
    workers: int | None = None,
    until: Stage = "model",
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Result:
    """Run a pipeline and publish its version.

    It runs on `client`, or on the cluster at `scheduler`, or else on `workers` threads here.
    """
    spec = load_pipeline(pipeline, overrides).until(until)
    store = _opened(store)
    with _cluster(client, scheduler, tls, workers, progress) as cluster:
        outcome = run_pipeline(spec, Backend(store.url), cluster)
    return Result(**vars(outcome), store=store)


def compare(
    study: "Study | Mapping[str, Any] | Path",
    *,
    store: Store | Path | None = None,
    client: "Client | None" = None,
    scheduler: Path | None = None,
    tls: Path | None = None,
    workers: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> "StudyResults":
    """Run a study, where `run` would, and publish its results as a version."""
    from ehrscale.studies.run import run_study
    from ehrscale.studies.spec import Study

    spec = load_spec(Study, study, overrides)
    store = _opened(store)
    with _cluster(client, scheduler, tls, workers, progress) as cluster:
        manifest, _ = run_study(spec, Backend(store.url), cluster)
    return store.study(manifest.name, manifest.version)


def submit(
    pipeline: Pipeline | Mapping[str, Any] | Path,
    *,
    store: Store | Path | None = None,
    client: "Client | None" = None,
    scheduler: Path | None = None,
    tls: Path | None = None,
    until: Stage = "model",
    overrides: Mapping[str, Any] | None = None,
) -> Job:
    """Check a pipeline and hand it to a cluster, where it runs on after this process exits."""
    from ehrscale.pipeline import driver

    spec = load_pipeline(pipeline, overrides).until(until)
    store = _opened(store)
    with _connected(client, scheduler, tls) as connected:
        return driver.submit(spec, Backend(store.url), connected)


def init(*files: Path, output: Path | None = None, expand: bool = False) -> str:
    """Draft a pipeline from these files or folders, and write it to `output` if that is given."""
    from ehrscale.sources.drafting.draft import draft

    if output and exists(absolute(output)):
        raise SpecError(f"{output} exists. Name a new file, or remove that one.")
    text = draft(files, os.path.dirname(absolute(output)) if output else os.getcwd(), expand=expand)
    if output:
        with replacing(output) as file:
            file.write(text.encode())
    return text


def _opened(store: Store | Path | None) -> Store:
    return store if isinstance(store, Store) else Store(store)


def _tagged(manifest: Manifest, tags: dict[str, int]) -> Summary:
    return summarise(manifest) | {"tags": [tag for tag in tags if tags[tag] == manifest.version]}


@contextmanager
def _cluster(
    client: "Client | None",
    scheduler: Path | None,
    tls: Path | None,
    workers: int | None,
    progress: bool,
) -> Iterator[Cluster]:
    if workers is not None and (client or scheduler):
        raise SpecError("Give either workers or a scheduler: a cluster has its own workers.")
    if workers is not None and workers < 1:
        raise SpecError(f"workers: give at least 1, not {workers}.")
    bars = Bars() if progress else Progress()
    if client or scheduler:
        from ehrscale.cluster.remote import Remote

        with _connected(client, scheduler, tls) as connected:
            yield Remote(bars, connected)
    else:
        yield Threads(bars, workers)


def _connected(
    client: "Client | None", scheduler: Path | None, tls: Path | None
) -> AbstractContextManager["Client"]:
    from ehrscale.cluster.connection import connect

    if client and not scheduler:
        return nullcontext(client)
    if scheduler and not client:
        return connect(scheduler, tls)
    raise SpecError("Give either a scheduler or a client.")
