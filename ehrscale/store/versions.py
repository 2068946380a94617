"""Numbered versions and their tags. A version exists from the moment its manifest does."""

import json
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from ehrscale.core.errors import DiskFullError, StoreError, did_you_mean
from ehrscale.core.spec import check_name, fingerprint
from ehrscale.store.files import Files
from ehrscale.store.keys import library_versions
from ehrscale.store.leases import editing
from ehrscale.store.manifest import FORMAT, Contents, Manifest, content_of
from ehrscale.store.parts import Parts

_VERSIONS, _TAGS = "versions", "tags"
# It takes the place of a dropped manifest, so that the number can never be given out again.
_TOMBSTONE = {"format": FORMAT, "dropped": True}


class Versions:
    def __init__(self, files: Files, parts: Parts) -> None:
        self._files, self._parts = files, parts

    def names(self) -> list[str]:
        return [name for name in self._files.names(_VERSIONS) if _is_name(name)]

    def numbers(self, name: str) -> list[int]:
        """Every number that a pipeline has given out, newest first, the dropped ones too."""
        return sorted(map(int, filter(str.isdecimal, self._stems(_VERSIONS, name))), reverse=True)

    def history(self, name: str) -> Iterator[Manifest]:
        """A pipeline's versions, newest first."""
        return filter(None, (self.read(name, number) for number in self.numbers(name)))

    def everything(self) -> Iterator[Manifest]:
        return (manifest for name in self.names() for manifest in self.history(name))

    def latest(self, name: str) -> Manifest | None:
        return next(self.history(name), None)

    def get(self, reference: str) -> Manifest:
        """The version that `NAME`, `NAME@N` or `NAME@TAG` stands for."""
        name, number = self.locate(reference)
        manifest = self.latest(name) if number is None else self.read(name, number)
        if manifest is None:
            which = reference if number else f"Every version of '{name}'"
            raise StoreError(f"{which} was dropped. `ehrscale ls` lists what is left.")
        return manifest

    def locate(self, reference: str) -> tuple[str, int | None]:
        """A reference's name and number. A bare name has no number."""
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

    def read(self, name: str, number: int) -> Manifest | None:
        """None if it was dropped."""
        url = self._files.url_of(_path(name, number))
        try:
            fields = json.loads(self._files.read(_path(name, number)))
            require_known_format(fields["format"], url)
            if fields == _TOMBSTONE:
                return None
            if fields.pop("checksum") != fingerprint(fields):
                raise ValueError
            return Manifest.model_validate(fields)
        except (ValueError, KeyError, TypeError, RecursionError):
            raise StoreError(
                f"{url} is truncated or altered. Restore it from a backup, or give it up with "
                f"`ehrscale drop {name}@{number}`."
            ) from None

    def publish(self, name: str, contents: Contents) -> tuple[Manifest, bool]:
        """Add a version unless the latest has the same contents. Says whether it was added."""
        if not self._parts.intact(list(contents.stored_parts())):
            raise StoreError(
                "Parts of this run were removed or damaged before it could publish. "
                "Run it again to rebuild them."
            )
        self._files.flush_names(part.path for part in contents.stored_parts())
        while True:
            numbers = self.numbers(name)
            latest = self.latest(name)
            if latest and self._holds(latest, contents):
                return latest, False
            manifest = Manifest(
                **dict(contents),
                format=FORMAT,
                name=name,
                version=max(numbers, default=0) + 1,
                created=datetime.now(UTC),
                writer=uuid.uuid4().hex,
                libraries=library_versions(),
            )
            if self._files.create(_path(name, manifest.version), _sealed(manifest), durable=True):
                return manifest, True

    def tags(self, name: str) -> dict[str, int]:
        tags = {}
        for tag in filter(_is_name, self._stems(_TAGS, name)):
            try:
                with suppress(FileNotFoundError):
                    tags[tag] = int(json.loads(self._files.read(_tag_path(name, tag)))["version"])
            except (ValueError, KeyError, TypeError):
                url = self._files.url_of(_tag_path(name, tag))
                raise StoreError(f"{url} is damaged. Remove it, and tag again.") from None
        return tags

    def tag(self, reference: str, tag: str, *, move: bool) -> Manifest:
        if not _is_name(tag) or tag.isdecimal():
            raise StoreError(
                f"'{tag}' cannot be a tag. Use letters, digits, '_', '-' and '.', and not "
                "digits alone."
            )
        with editing(self._files):
            manifest = self.get(reference)
            held = self.tags(manifest.name).get(tag, manifest.version)
            if held != manifest.version and not move:
                raise StoreError(f"'{tag}' is on {manifest.name}@{held}. Use --move to move it.")
            content = json.dumps({"version": manifest.version}).encode()
            self._files.replace(_tag_path(manifest.name, tag), content, durable=True)
        return manifest

    def untag(self, reference: str, tag: str) -> None:
        name = reference.partition("@")[0]
        if tag not in self.tags(name):
            raise StoreError(f"'{name}' has no tag '{tag}'.{did_you_mean(tag, self.tags(name))}")
        self._files.delete([_tag_path(name, tag)])

    def drop(self, versions: list[tuple[str, int]]) -> None:
        """Drop all of these versions or, if one has a tag, none."""
        with editing(self._files):
            for name in {name for name, _ in versions}:
                for tag, number in self.tags(name).items():
                    if (name, number) in versions:
                        raise StoreError(
                            f"{name}@{number} has the tag '{tag}', which keeps it. Remove that "
                            f"first: `ehrscale tag {name} {tag} --delete`."
                        )
            for name, number in versions:
                path, tombstone = _path(name, number), json.dumps(_TOMBSTONE).encode()
                try:
                    self._files.replace(path, tombstone, durable=True)
                except DiskFullError:  # Dropping is how space is freed.
                    self._files.overwrite(path, tombstone)

    def _holds(self, manifest: Manifest, contents: Contents) -> bool:
        return (
            list(manifest.features) == list(contents.features)
            and all(
                content_of(getattr(manifest, field)) == content_of(value)
                for field, value in contents
            )
            and self._parts.intact(list(manifest.stored_parts()))
        )

    def _stems(self, folder: str, name: str) -> list[str]:
        try:
            check_name(name)
        except ValueError as error:
            raise StoreError(str(error)) from None
        files = self._files.names(f"{folder}/{name}")
        return [file.removesuffix(".json") for file in files if file.endswith(".json")]


def require_known_format(found: int, url: str) -> None:
    if found > FORMAT:
        raise StoreError(
            f"{url} has store format {found}, and this ehrscale reads up to format {FORMAT}. "
            "Upgrade ehrscale."
        )


def _is_name(text: str) -> bool:
    with suppress(ValueError):
        return bool(check_name(text))
    return False


def _sealed(manifest: Manifest) -> bytes:
    fields = manifest.model_dump(mode="json")
    return json.dumps({"format": FORMAT, **fields, "checksum": fingerprint(fields)}).encode()


def _path(name: str, number: int) -> str:
    return f"{_VERSIONS}/{name}/{number}.json"


def _tag_path(name: str, tag: str) -> str:
    return f"{_TAGS}/{name}/{tag}.json"
