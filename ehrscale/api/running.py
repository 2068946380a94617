"""The calls that make versions: `run`, `compare` and `submit`, and `init` for a first pipeline."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from importlib import resources
from typing import Any

import polars as pl
lazy from distributed import Client

from ehrscale.api.store import Store
from ehrscale.cluster.base import Cluster, Threads
from ehrscale.cluster.progress import Progress, shown_progress
from ehrscale.core.errors import SpecError
from ehrscale.core.locations import PathLike, absolute
from ehrscale.pipeline.file import load_pipeline, load_spec
from ehrscale.pipeline.run import PublishedRun, run_pipeline
from ehrscale.pipeline.spec import Pipeline, Stage
from ehrscale.query.events import EventSet
from ehrscale.query.export import replacing
from ehrscale.query.features import FeatureSet
from ehrscale.query.model import Model
from ehrscale.sources.readers.files import exists
from ehrscale.store.backend import Backend
from ehrscale.store.jobs import Job
lazy from ehrscale.cluster.connection import connect
lazy from ehrscale.cluster.remote import Remote
lazy from ehrscale.pipeline import driver
lazy from ehrscale.sources.drafting.draft import draft
lazy from ehrscale.studies.results import StudyResults
lazy from ehrscale.studies.run import run_study
lazy from ehrscale.studies.spec import Study

# The pipeline file that `ehrscale demo` runs.
DEMO = str(resources.files("ehrscale") / "demo.yaml")


@dataclass(frozen=True, repr=False)
class Result(PublishedRun):
    """The version that `run` published. Print it for a summary of every stage.

    Attributes:
        manifest: The version's record.
        is_new: False if the run gave the same as the latest version, and so made no new one.
        seconds: How long each stage took.
        store: The store that holds it.
    """

    store: Store

    @property
    def name(self) -> str:
        """The pipeline's `name`, under which the version is numbered."""
        return self.manifest.name

    @property
    def version(self) -> int:
        """The version's number, from 1."""
        return self.manifest.version

    @property
    def metrics(self) -> dict[str, float | None]:
        """The model's metrics on held-out rows, if any. One that is undefined there is None."""
        return self.manifest.held_out.metrics if self.manifest.held_out else {}

    @property
    def events(self) -> EventSet:
        """The version's events, as from `Store.events`."""
        return self.store.events(self.name, self.version)

    @property
    def attrition(self) -> pl.DataFrame:
        """Each `rule` of the cohort in turn, with the `rows` and `subjects` that it leaves."""
        steps = self.manifest.cohort.attrition if self.manifest.cohort else []
        return pl.DataFrame([step.model_dump() for step in steps])

    @property
    def features(self) -> FeatureSet:
        """The version's features. It raises `StoreError` if the run ended before them."""
        return self.store.features(self.name, self.version)

    @property
    def model(self) -> Model:
        """The version's trained model. It raises `StoreError` if there is none."""
        return self.store.model(self.name, self.version)


def run(
    pipeline: Pipeline | Mapping[str, Any] | PathLike,
    *,
    store: Store | PathLike | None = None,
    client: Client | None = None,
    scheduler: PathLike | None = None,
    tls: PathLike | None = None,
    workers: int | None = None,
    until: Stage = "model",
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Result:
    """Run a pipeline, and publish what it makes as a version in the store.

    Only what the store lacks is computed, so a second run resumes or reuses the first. It runs on
    this process's threads unless it is given a cluster.

    Args:
        pipeline: The path or URL of a YAML file, the same keys as a mapping, or a `Pipeline`.
        store: A `Store`, a path or an fsspec URL. By default, the same as for `Store()`.
        client: A `dask.distributed` client to run on. Its workers need the same ehrscale.
        scheduler: In place of `client`: a scheduler's address, or a scheduler file.
        tls: For `scheduler`: the folder of certificates. By default, `EHRSCALE_TLS`.
        workers: Without a cluster, how many threads to use. By default, one for each core.
        until: The last stage to run: `events`, `cohort`, `features` or `model`.
        overrides: Settings that replace the pipeline's, by dotted key.
        progress: Show progress on standard error.

    Returns:
        The version, with its events, features, model and metrics.

    Raises:
        SpecError: If the pipeline is not valid.
        DataError: If a source or a label file cannot be read as the pipeline describes it.
        StoreError: If the store cannot be written.
        ClusterError: If the cluster cannot be reached, or cannot run this work.

    Example:
        >>> small = {"name": "small", "events.subjects": 500}
        >>> result = ehrscale.run(ehrscale.DEMO, overrides=small)
        >>> auroc = result.metrics["auroc"]
        >>> len(result.features.rows())
        500
    """
    spec = load_pipeline(pipeline, overrides).until(until)
    store = _as_store(store)
    with _cluster(client, scheduler, tls, workers, progress) as cluster:
        published = run_pipeline(spec, Backend(store.url), cluster)
    return Result(**vars(published), store=store)


def compare(
    study: Study | Mapping[str, Any] | PathLike,
    *,
    store: Store | PathLike | None = None,
    client: Client | None = None,
    scheduler: PathLike | None = None,
    tls: PathLike | None = None,
    workers: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> StudyResults:
    """Run a study: cross-validate variants of a pipeline on the same folds.

    The results are published as a version, under the study's name.

    Args:
        study: The path or URL of a YAML file, the same keys as a mapping, or a `Study`.
        store: A `Store`, a path or an fsspec URL. By default, the same as for `Store()`.
        client: A `dask.distributed` client to run on. Its workers need the same ehrscale.
        scheduler: In place of `client`: a scheduler's address, or a scheduler file.
        tls: For `scheduler`: the folder of certificates. By default, `EHRSCALE_TLS`.
        workers: Without a cluster, how many threads to use. By default, one for each core.
        overrides: Settings that replace the study's, by dotted key.
        progress: Show progress on standard error.

    Returns:
        Each candidate's metrics and predictions, and tests of the differences between them.

    Raises:
        EhrscaleError: For the same causes as `run`.

    Example:
        `ehrscale.compare("study.yaml").table()`
    """
    spec = load_spec(Study, study, overrides)
    store = _as_store(store)
    with _cluster(client, scheduler, tls, workers, progress) as cluster:
        manifest, _ = run_study(spec, Backend(store.url), cluster)
    return store.study(manifest.name, manifest.version)


def submit(
    pipeline: Pipeline | Mapping[str, Any] | PathLike,
    *,
    store: Store | PathLike | None = None,
    client: Client | None = None,
    scheduler: PathLike | None = None,
    tls: PathLike | None = None,
    until: Stage = "model",
    overrides: Mapping[str, Any] | None = None,
) -> Job:
    """Check a pipeline and hand it to a cluster, where it runs on after this process exits.

    Give either `client` or `scheduler`. Every path must mean the same on the workers.

    Args:
        pipeline: The path or URL of a YAML file, the same keys as a mapping, or a `Pipeline`.
        store: A `Store`, a path or an fsspec URL. By default, the same as for `Store()`.
        client: A `dask.distributed` client to run on. Its workers need the same ehrscale.
        scheduler: In place of `client`: a scheduler's address, or a scheduler file.
        tls: For `scheduler`: the folder of certificates. By default, `EHRSCALE_TLS`.
        until: The last stage to run: `events`, `cohort`, `features` or `model`.
        overrides: Settings that replace the pipeline's, by dotted key.

    Returns:
        The job, to wait for or to cancel. `Store.job` finds it again by its `id`.

    Raises:
        SpecError: If the pipeline is not valid.
        ClusterError: If the cluster cannot be reached, or cannot run this work.

    Example:
        `ehrscale.submit("pipeline.yaml", scheduler="scheduler.json").wait()`
    """
    spec = load_pipeline(pipeline, overrides).until(until)
    store = _as_store(store)
    with _connection(client, scheduler, tls) as connected:
        return driver.submit(spec, Backend(store.url), connected)


def init(*files: PathLike, output: PathLike | None = None, expand: bool = False) -> str:
    """Draft a pipeline from a look at your files. Read the draft through before you run it.

    Args:
        *files: Tables of events and labels, or folders of them.
        output: A new file to write the draft to, as well as returning it.
        expand: For MIMIC or OMOP, write out the mapping of every table, so that you can adapt it.

    Returns:
        The pipeline, as YAML with comments.

    Raises:
        SpecError: If `output` exists.

    Example:
        `ehrscale.init("labs.csv", "labels.csv", output="pipeline.yaml")`
    """
    if not output:
        return draft(files, os.getcwd(), expand=expand)
    if exists(absolute(output)):
        raise SpecError(f"{output} exists. Name a new file, or remove that one.")
    text = draft(files, os.path.dirname(absolute(output)), expand=expand)
    with replacing(output) as file:
        file.write(text.encode())
    return text


def _as_store(store: Store | PathLike | None) -> Store:
    return store if isinstance(store, Store) else Store(store)


@contextmanager
def _cluster(
    client: Client | None,
    scheduler: PathLike | None,
    tls: PathLike | None,
    workers: int | None,
    progress: bool,
) -> Iterator[Cluster]:
    if workers is not None and (client or scheduler):
        raise SpecError("Give either workers or a scheduler: a cluster has its own workers.")
    if workers is not None and workers < 1:
        raise SpecError(f"workers: give at least 1, not {workers}.")
    shown = shown_progress() if progress else Progress()
    if client or scheduler:
        with _connection(client, scheduler, tls) as connected:
            yield Remote(shown, connected)
    else:
        yield Threads(shown, workers)


def _connection(
    client: Client | None, scheduler: PathLike | None, tls: PathLike | None
) -> AbstractContextManager[Client]:
    """A caller's own client stays open afterwards, and one that is made here is closed."""
    if client and not scheduler:
        return nullcontext(client)
    if scheduler and not client:
        return connect(scheduler, tls)
    raise SpecError("Give either a scheduler or a client.")
