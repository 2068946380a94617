"""Numbered versions and their tags. A version exists from the moment that its manifest does."""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from ehrscale.core.errors import DiskFullError, StoreError, did_you_mean
from ehrscale.core.fingerprints import fingerprint
from ehrscale.core.spec import check_name
from ehrscale.store.files import Files
from ehrscale.store.format_1 import migrated
from ehrscale.store.keys import library_versions
from ehrscale.store.leases import editing
from ehrscale.store.manifest import (
    FORMAT,
    AnyManifest,
    PipelineContents,
    Publication,
    StudyContents,
    manifest_from,
)
from ehrscale.store.parts import Parts
from ehrscale.store.records import content_of

_VERSIONS = "versions"
_TAGS = "tags"
# It takes the place of a dropped manifest, so that the number can never be given out again.
_TOMBSTONE = {"format": 1, "dropped": True}


class Versions:
    """The versions of a store's pipelines and studies, which share one set of names.

    A reference is `NAME` for the latest version, `NAME@N` or `NAME@TAG`.
    """

    def __init__(self, files: Files, parts: Parts) -> None:
        self._files = files
        self._parts = parts

    def names(self) -> list[str]:
        """List the pipelines and studies.

        Returns:
            Every name that has had a version, even if all are dropped.
        """
        return [name for name in self._files.names(_VERSIONS) if _is_name(name)]

    def numbers(self, name: str) -> list[int]:
        """List the numbers that have been given out.

        Args:
            name: One that the store lacks has none.

        Returns:
            Newest first, with those of dropped versions.
        """
        stems = self._json_stems(_VERSIONS, name)
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def history(self, name: str) -> Iterator[AnyManifest]:
        """Read the versions under one name.

        Args:
            name: One that the store lacks has none.

        Yields:
            Newest first, without the dropped ones.
        """
        for number in self.numbers(name):
            if manifest := self.read(name, number):
                yield manifest

    def everything(self) -> Iterator[AnyManifest]:
        """Read all versions of the store.

        Yields:
            The history of each name in turn.
        """
        for name in self.names():
            yield from self.history(name)

    def latest(self, name: str) -> AnyManifest | None:
        """Read the newest version that is not dropped.

        Args:
            name: Without `@`.

        Returns:
            None if there is none.
        """
        return next(self.history(name), None)

    def latest_of_each(self, *, but: str | None = None) -> Iterator[AnyManifest]:
        """Read the newest version under every name.

        Args:
            but: A name to pass over.

        Yields:
            One after another. Another pipeline's damaged manifest is no reason to stop.
        """
        for name in self.names():
            latest = None
            with suppress(StoreError):
                latest = self.latest(name) if name != but else None
            if latest:
                yield latest

    def get(self, reference: str) -> AnyManifest:
        """Read the version that a reference stands for.

        Args:
            reference: `NAME`, `NAME@N` or `NAME@TAG`.

        Returns:
            A pipeline's manifest or a study's. `as_pipeline` gives events and a cohort of either.

        Raises:
            StoreError: If it does not exist, was dropped or is damaged.
        """
        name, number = self.locate(reference)
        manifest = self.latest(name) if number is None else self.read(name, number)
        if manifest is None:
            which = reference if number else f"Every version of '{name}'"
            raise StoreError(f"{which} was dropped. `ehrscale ls` lists what is left.")
        return manifest

    def locate(self, reference: str) -> tuple[str, int | None]:
        """Resolve a reference without reading its manifest.

        Args:
            reference: `NAME`, `NAME@N` or `NAME@TAG`.

        Returns:
            The name and the number, which is None for a bare name.

        Raises:
            StoreError: If the store never had that name, number or tag.
        """
        name, at, version = reference.partition("@")
        numbers = self.numbers(name)
        if not numbers:
            advice = did_you_mean(name, self.names()) or " `ehrscale ls` lists what it has."
            raise StoreError(f"The store {self._files.url} has no pipeline '{name}'.{advice}")
        if not at:
            return name, None
        number = int(version) if version.isdecimal() else self.tags(name).get(version)
        if number not in numbers:
            raise StoreError(f"There is no {reference}. `ehrscale ls {name}` lists what there is.")
        return name, number

    def read(self, name: str, number: int) -> AnyManifest | None:
        """Read one version, and check it against its checksum.

        Args:
            name: Without `@`.
            number: One of its `numbers`.

        Returns:
            None if it was dropped.

        Raises:
            StoreError: If it is damaged, or of a newer format.
        """
        path = _manifest_path(name, number)
        url = self._files.url_of(path)
        try:
            fields = json.loads(self._files.read(path))
            require_known_format(fields["format"], url)
            if fields == _TOMBSTONE:
                return None
            checksum = fields.pop("checksum")
            if checksum != fingerprint(fields):
                raise ValueError("The checksum differs.")
            return manifest_from(migrated(fields) if fields["format"] == 1 else fields)
        except ValueError, KeyError, TypeError, RecursionError:
            raise StoreError(
                f"{url} is truncated or altered. Restore it from a backup, or give it up with "
                f"`ehrscale drop {name}@{number}`."
            ) from None

    def publish(
        self, name: str, contents: PipelineContents | StudyContents
    ) -> tuple[AnyManifest, bool]:
        """Add a version, unless the latest has the same contents.

        Args:
            name: The pipeline's or the study's.
            contents: All of their parts must be written already.

        Returns:
            The version that has these contents, and whether it is new.

        Raises:
            StoreError: If one of the parts is missing or damaged.
        """
        if not self._parts.intact(list(contents.stored_parts())):
            raise StoreError(
                "Parts of this run were removed or damaged before it could publish. "
                "Run it again to rebuild them."
            )
        self._files.flush_names(part.path for part in contents.stored_parts())
        # Of writers that race for a number, one creates its file. The others try the next.
        while True:
            numbers = self.numbers(name)
            latest = self.latest(name)
            if latest and self._has_contents(latest, contents):
                return latest, False
            publication = Publication(
                format=FORMAT,
                name=name,
                version=max(numbers, default=0) + 1,
                created=datetime.now(UTC),
                writer=uuid.uuid4().hex,
                libraries=library_versions(),
            )
            manifest = contents.published(publication)
            path = _manifest_path(name, manifest.version)
            if self._files.create(path, _with_checksum(manifest), durable=True):
                return manifest, True

    def tags(self, name: str) -> dict[str, int]:
        """Read the tags under one name.

        Args:
            name: Without `@`.

        Returns:
            By tag, the number of the version that it is on.
        """
        tags = {}
        for tag in filter(_is_name, self._json_stems(_TAGS, name)):
            path = _tag_path(name, tag)
            try:
                tags[tag] = int(json.loads(self._files.read(path))["version"])
            except FileNotFoundError:
                continue  # It was removed after the listing.
            except ValueError, KeyError, TypeError:
                url = self._files.url_of(path)
                raise StoreError(f"{url} is damaged. Remove it, and tag again.") from None
        return tags

    def tag(self, reference: str, tag: str, *, move: bool) -> AnyManifest:
        """Put a tag on a version, which keeps it from being dropped.

        Args:
            reference: The version.
            tag: Any valid name but a number.
            move: Take the tag from another version that has it, which is otherwise an error.

        Returns:
            The tagged version.
        """
        if not _is_name(tag) or tag.isdecimal():
            raise StoreError(
                f"'{tag}' cannot be a tag. Use letters, digits, '_', '-' and '.', and not "
                "digits alone."
            )
        with editing(self._files):
            manifest = self.get(reference)
            tagged = self.tags(manifest.name).get(tag, manifest.version)
            if tagged != manifest.version and not move:
                raise StoreError(f"'{tag}' is on {manifest.name}@{tagged}. Use --move to move it.")
            content = json.dumps({"version": manifest.version}).encode()
            self._files.replace(_tag_path(manifest.name, tag), content, durable=True)
        return manifest

    def untag(self, reference: str, tag: str) -> None:
        """Remove a tag from whichever version has it.

        Args:
            reference: Only its name counts.
            tag: It must exist.
        """
        name = reference.partition("@")[0]
        tags = self.tags(name)
        if tag not in tags:
            raise StoreError(f"'{name}' has no tag '{tag}'.{did_you_mean(tag, tags)}")
        self._files.delete([_tag_path(name, tag)])

    def drop(self, versions: list[tuple[str, int]]) -> None:
        """Drop versions for good. Their parts stay until gc.

        Args:
            versions: The name and number of each.

        Raises:
            StoreError: If one has a tag. Then none is dropped.
        """
        tombstone = json.dumps(_TOMBSTONE).encode()
        with editing(self._files):
            self._refuse_tagged(versions)
            for name, number in versions:
                path = _manifest_path(name, number)
                try:
                    self._files.replace(path, tombstone, durable=True)
                except DiskFullError:  # Dropping is how space is freed, so it must still work.
                    self._files.overwrite(path, tombstone)

    def _refuse_tagged(self, versions: list[tuple[str, int]]) -> None:
        for name in dict.fromkeys(name for name, _ in versions):
            for tag, number in self.tags(name).items():
                if (name, number) in versions:
                    raise StoreError(
                        f"{name}@{number} has the tag '{tag}', which keeps it. Remove that "
                        f"first: `ehrscale tag {name} {tag} --delete`."
                    )

    def _has_contents(
        self, manifest: AnyManifest, contents: PipelineContents | StudyContents
    ) -> bool:
        """Whether a version holds these same contents, in parts that are intact."""
        if isinstance(manifest, StudyContents) != isinstance(contents, StudyContents):
            return False
        for field, value in contents:
            stored = getattr(manifest, field)
            if content_of(stored) != content_of(value):
                return False
            # Equal dicts may differ in order, and that of the blocks is that of the columns.
            if field == "features" and list(stored) != list(value):
                return False
        return self._parts.intact(list(manifest.stored_parts()))

    def _json_stems(self, folder: str, name: str) -> list[str]:
        """The names of the JSON files in `folder/name`, without their ending."""
        try:
            check_name(name)
        except ValueError as error:
            raise StoreError(str(error)) from None
        files = self._files.names(f"{folder}/{name}")
        return [file.removesuffix(".json") for file in files if file.endswith(".json")]


def require_known_format(store_format: int, url: str) -> None:
    """Refuse a file that a newer release wrote.

    Args:
        store_format: The format that the file states.
        url: The file, for the message.
    """
    if store_format > FORMAT:
        raise StoreError(
            f"{url} has store format {store_format}, and this ehrscale reads up to format "
            f"{FORMAT}. Upgrade ehrscale."
        )


def _is_name(text: str) -> bool:
    try:
        check_name(text)
    except ValueError:
        return False
    return True


def _with_checksum(manifest: AnyManifest) -> bytes:
    fields = manifest.stored_fields()
    return json.dumps({"format": FORMAT, **fields, "checksum": fingerprint(fields)}).encode()


def _manifest_path(name: str, number: int) -> str:
    return f"{_VERSIONS}/{name}/{number}.json"


def _tag_path(name: str, tag: str) -> str:
    return f"{_TAGS}/{name}/{tag}.json"
