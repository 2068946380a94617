"""`Store`: reading, browsing and looking after the versions that runs have published."""

from collections.abc import Mapping

lazy import polars as pl

from ehrscale.core.errors import SpecError, unknown_name_message
from ehrscale.core.locations import PathLike, store_url
from ehrscale.pipeline.summary import Summary, lineage, summarise
from ehrscale.store.backend import Backend
from ehrscale.store.manifest import AnyManifest
from ehrscale.store.versions import Versions
lazy from ehrscale.query.diff import Difference, diff
lazy from ehrscale.query.events import EventSet
lazy from ehrscale.query.export import replacing
lazy from ehrscale.query.features import FeatureSet
lazy from ehrscale.query.model import Model
lazy from ehrscale.query.protection import refuse_overwriting
lazy from ehrscale.query.search import search
lazy from ehrscale.report.page import render
lazy from ehrscale.sources.batches import SET_ASIDE
lazy from ehrscale.store.cells import read_state
lazy from ehrscale.store.jobs import Job
lazy from ehrscale.store.upkeep import (
    GcResult,
    VerifyResult,
    collect_garbage,
    holds_subject,
    verify,
)
lazy from ehrscale.studies.results import StudyResults


class Store:
    """A store of versions: what every run of a pipeline or a study has published.

    A version is named `NAME@N` or `NAME@TAG`, and a bare `NAME` is the latest. Opening a store
    reads and creates nothing. A method raises `StoreError` if the version is not there.

    Args:
        url: A path or an fsspec URL. By default `EHRSCALE_STORE`, or else `./ehrscale-store`.

    Attributes:
        url: Its absolute path or URL.

    Example:
        >>> store = ehrscale.Store()
        >>> training = store.features("demo").select(split="train").to_polars()
        >>> predictions = store.model("demo@1").predict(split="held_out")
    """

    def __init__(self, url: PathLike | None = None) -> None:
        self.url = store_url(url)
        self._backend = Backend(self.url)

    def __repr__(self) -> str:
        return f"Store({self.url!r})"

    # Reading one version.

    def features(self, name: str, version: int | str | None = None) -> FeatureSet:
        """Open a version's features, to select from and export.

        Args:
            name: `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
            version: A number or a tag, in place of the part after `@`.

        Returns:
            All its rows and columns. No values are read yet.

        Raises:
            StoreError: If its run ended before the features.
        """
        return FeatureSet.of(self._backend.parts, self.manifest(name, version).as_pipeline())

    def model(self, name: str, version: int | str | None = None) -> Model:
        """Open a version's trained model, to predict for its cohort or to score new events.

        Args:
            name: `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
            version: A number or a tag, in place of the part after `@`.

        Returns:
            The model. Keep it between calls, since its first prediction loads what later ones need.

        Raises:
            StoreError: If the version has no model.
        """
        return Model(self._backend.parts, self.manifest(name, version).as_pipeline())

    def events(self, name: str, version: int | str | None = None) -> EventSet:
        """Open a version's events, to profile, stream or export.

        Args:
            name: `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
            version: A number or a tag, in place of the part after `@`.

        Returns:
            The events of all its subjects, whether or not they are in the cohort. For a study,
            they are those of its first data set.
        """
        return EventSet(self._backend.parts, self.manifest(name, version))

    def study(self, name: str, version: int | str | None = None) -> StudyResults:
        """Open the results of a study.

        Args:
            name: `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
            version: A number or a tag, in place of the part after `@`.

        Returns:
            The same as `compare` returned.

        Raises:
            StoreError: If the version is that of a pipeline.
        """
        return StudyResults(self._backend.parts, self.manifest(name, version))

    def learned(self, name: str, block: str) -> dict[str, pl.DataFrame]:
        """Read what a block has learned or looked up, such as its shapelets, weights or cuts.

        Args:
            name: `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
            block: Its key under `features` in the pipeline.

        Returns:
            Tables by name. There are none for a block that needs only the events.
        """
        blocks = self.manifest(name).as_pipeline().features
        if block not in blocks:
            raise SpecError(unknown_name_message("block", block, blocks))
        return dict(read_state(self._backend.parts, blocks[block].state))

    def set_aside(self, name: str, version: int | str | None = None) -> pl.DataFrame:
        """List the rows of a version's source that could not be used.

        Args:
            name: `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
            version: A number or a tag, in place of the part after `@`.

        Returns:
            Each row's `file`, `line` and `reason`, the text of the `row`, and its `subject` and
            `code` where those could be read. This is patient data.
        """
        frames = [pl.DataFrame(schema=SET_ASIDE)]
        for source in self.manifest(name, version).as_pipeline().events.sources:
            frames += map(self._backend.parts.read_frame, source.set_aside_parts)
        return pl.concat(frames, how="diagonal")

    def report(self, name: str, output: PathLike | None = None, *, min_count: int = 11) -> str:
        """Make one self-contained HTML page about a run or a study. It shows no patient's data.

        Args:
            name: `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
            output: A path or a URL to write the page to, as well as returning it.
            min_count: Counts of fewer subjects are hidden, as is whatever would give them away.
                1 hides nothing.

        Returns:
            The HTML.

        Raises:
            StoreError: If the version has no cohort.

        Example:
            `ehrscale.Store().report("demo", "demo.html")`
        """
        if output:
            self.check_output(name, output)
        page = render(self._backend.parts, self.manifest(name), min_count)
        if output:
            with replacing(output) as file:
                file.write(page.encode())
        return page

    def check_output(self, name: str, output: PathLike) -> None:
        """Refuse an export that would replace or join a source, or lie among the store's files.

        ehrscale's own exports check this by themselves.

        Args:
            name: The version to be exported, as `NAME`, `NAME@N` or `NAME@TAG`.
            output: The file or folder to be written.

        Raises:
            SpecError: If writing there would do harm.
        """
        refuse_overwriting(output, self._backend.files, self.manifest(name))

    def manifest(self, name: str, version: int | str | None = None) -> AnyManifest:
        """Read a version's whole record.

        Args:
            name: `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
            version: A number or a tag, in place of the part after `@`.

        Returns:
            Its spec, its counts and the files of each stage, as `docs/format.md` describes them.
        """
        return self._versions.get(name if version is None else f"{name}@{version}")

    # Browsing versions.

    def ls(self, name: str | None = None, *, subject: int | str | None = None) -> list[Summary]:
        """List versions.

        Args:
            name: List only those of this pipeline or study.
            subject: List only those that hold this subject's data or were fitted on it, which are
                the ones to drop to erase a patient.

        Returns:
            A summary of each, by name and then oldest first, as `ehrscale ls --json` prints it.

        Example:
            >>> first = ehrscale.Store().ls("demo")[0]
            >>> first["version"], list(first["features"])
            (1, ['who', 'history', 'labs'])
        """
        if not name and not self._backend.exists():
            return []
        versions = self._versions
        if name:
            bare_name, _ = versions.locate(name)
            names = [bare_name]
        else:
            names = versions.names()
        summaries = []
        for pipeline in names:
            tags = versions.tags(pipeline)
            for manifest in reversed(list(versions.history(pipeline))):
                if subject is None or holds_subject(self._backend.parts, manifest, subject):
                    summaries.append(_summary_with_tags(manifest, tags))
        return summaries

    def search(self, text: str) -> pl.DataFrame:
        """Find codes and features in the latest version of every pipeline and study.

        Args:
            text: Words that must all occur in the name or the description, in any letter case.

        Returns:
            Each match's `version`, `kind` (`code` or `feature`), `name` and `description`. A code
            has its number of stored `events`, and a feature its `prevalence`. Codes come first,
            and the most common of each kind.

        Example:
            >>> ehrscale.Store().search("visit emergency")["name"][0]
            'VISIT//emergency'
        """
        return search(self._backend.parts, self._versions.latest_of_each(), text)

    def describe(self, name: str, version: int | str | None = None) -> Summary:
        """Say what a version holds and how it was made.

        Args:
            name: `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
            version: A number or a tag, in place of the part after `@`.

        Returns:
            Its summary from `ls`, with its `spec`, the versions of the `libraries` that made it,
            and its `lineage` from the model back to each source file and its checksum.
        """
        manifest = self.manifest(name, version)
        return _summary_with_tags(manifest, self._versions.tags(manifest.name)) | {
            "lineage": lineage(manifest),
            "spec": manifest.spec,
            "libraries": manifest.libraries,
        }

    def diff(self, a: str, b: str) -> Difference:
        """Compare two versions, which may be of different pipelines.

        Args:
            a: The version to compare from, as `NAME`, `NAME@N` or `NAME@TAG`.
            b: The version to compare to.

        Returns:
            What changed in the spec, files, rows, columns and metrics, and which features drifted.

        Example:
            >>> small = {"name": "small", "events.subjects": 500}
            >>> result = ehrscale.run(ehrscale.DEMO, overrides=small)
            >>> sorted(ehrscale.Store().diff("demo", "small").spec)
            ['events.subjects', 'name']
        """
        before = self.manifest(a).as_pipeline()
        after = self.manifest(b).as_pipeline()
        return diff(self._backend.parts, before, after)

    # Upkeep.

    def tag(self, reference: str, tag: str, *, move: bool = False) -> str:
        """Let `NAME@TAG` stand for a version. A version that has a tag cannot be dropped.

        Args:
            reference: The version, as `NAME`, `NAME@N` or `NAME@TAG`.
            tag: Letters, digits, `_`, `-` and `.`, but not digits alone.
            move: Take the tag from the version that has it now. Otherwise that is an error.

        Returns:
            The version, as `NAME@N`.

        Example:
            >>> store = ehrscale.Store()
            >>> store.tag("demo@1", "approved")
            'demo@1'
            >>> model = store.model("demo@approved")
        """
        return self._versions.tag(reference, tag, move=move).reference

    def untag(self, name: str, tag: str) -> None:
        """Remove a tag. Its version stays.

        Args:
            name: The pipeline or study. Any part after `@` is ignored.
            tag: One of its tags.
        """
        self._versions.untag(name, tag)

    def verify(self, reference: str | None = None) -> VerifyResult:
        """Read every stored byte against its checksum.

        Args:
            reference: `NAME@N` or `NAME@TAG` for one version, `NAME` for all of that name, or None
                for the whole store.

        Returns:
            What was checked, and any `faults`. Damage is reported there, and raises no error.

        Example:
            >>> ehrscale.Store().verify("demo").faults
            []
        """
        if reference:
            name, number = self._versions.locate(reference)
            return verify(self._backend, self._one_or_all(name, number))
        everything = []
        for name in self._versions.names():
            everything += self._one_or_all(name, None)
        return verify(self._backend, everything)

    def drop(self, *references: str, all_versions: bool = False) -> list[str]:
        """Drop versions for good. Their files stay until `gc`, and their numbers are never reused.

        Args:
            *references: The versions, as `NAME@N`.
            all_versions: Let a bare `NAME` stand for every version of that name.

        Returns:
            The dropped versions, as `NAME@N`.

        Raises:
            SpecError: If a name is bare, without `all_versions`.
            StoreError: If one of the versions has a tag. Then none is dropped.
        """
        to_drop = []
        for reference in references:
            name, number = self._versions.locate(reference)
            if number is None and not all_versions:
                raise SpecError(f"Say which version to drop, as in {name}@1, or give --all.")
            to_drop += self._one_or_all(name, number)
        self._versions.drop(to_drop)
        return [f"{name}@{number}" for name, number in sorted(set(to_drop))]

    def gc(self, *, dry_run: bool = False) -> GcResult:
        """Remove the files that no version needs: those of dropped versions and unfinished runs.

        Args:
            dry_run: Only say what would be removed.

        Returns:
            The files and their total size.

        Raises:
            StoreError: If a run is using the store. Then nothing is removed.
        """
        self._backend.require()
        return collect_garbage(self._backend, dry_run=dry_run)

    # Jobs.

    def jobs(self) -> list[Job]:
        """List the jobs that have been submitted to run in this store.

        Returns:
            All of them, finished or not, oldest first.
        """
        return Job.all(self._backend.files) if self._backend.exists() else []

    def job(self, id: str) -> Job:
        """Find a submitted job again, from any process.

        Args:
            id: The `id` of the job that `submit` returned.

        Returns:
            The job. An unknown id raises `StoreError` only when the job is first used.
        """
        self._backend.require()
        return Job(self._backend.files, id)

    @property
    def _versions(self) -> Versions:
        self._backend.require()
        return self._backend.versions

    def _one_or_all(self, name: str, number: int | None) -> list[tuple[str, int]]:
        """One version, or with no number every version of the name."""
        numbers = [number] if number else self._versions.numbers(name)
        return [(name, number) for number in numbers]


def _summary_with_tags(manifest: AnyManifest, tags: Mapping[str, int]) -> Summary:
    its_tags = [tag for tag, version in tags.items() if version == manifest.version]
    return summarise(manifest) | {"tags": its_tags}
