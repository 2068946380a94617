"""Numbered versions. One exists from the moment its manifest does."""

import json
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata

from ehrscale.errors import StoreError, did_you_mean
from ehrscale.spec import check_name, fingerprint
from ehrscale.store.files import Files
from ehrscale.store.manifest import FORMAT, Contents, Manifest, content_of
from ehrscale.store.parts import Parts

_VERSIONS = "versions"
_LIBRARIES = ("ehrscale", "dask", "numba", "numpy", "polars", "pyarrow", "xgboost", "xgboost-cpu")


class Versions:
    def __init__(self, files: Files, parts: Parts) -> None:
        self._files, self._parts = files, parts

    def names(self) -> list[str]:
        return [name for name in self._files.names(_VERSIONS) if not name.startswith(".")]

    def history(self, name: str) -> Iterator[Manifest]:
        """A pipeline's versions, newest first."""
        return (self._read(name, number) for number in self._numbers(name))

    def latest(self, name: str) -> Manifest | None:
        return next(self.history(name), None)

    def get(self, reference: str) -> Manifest:
        """The version that `NAME` or `NAME@N` stands for."""
        name, at, version = reference.partition("@")
        numbers = self._numbers(name)
        if not numbers:
            advice = did_you_mean(name, self.names()) or " `ehrscale ls` lists what it has."
            raise StoreError(f"The store {self._files.url} has no pipeline '{name}'.{advice}")
        if at and not (version.isdecimal() and int(version) in numbers):
            raise StoreError(f"There is no {reference}. The latest is {name}@{numbers[0]}.")
        return self._read(name, int(version) if at else numbers[0])

    def publish(self, name: str, contents: Contents) -> tuple[Manifest, bool]:
        """Add a version unless the latest has the same contents. Says whether it was added."""
        if not self._parts.intact(list(contents.stored_parts())):
            raise StoreError(
                "Parts of this run were removed or damaged before it could publish. "
                "Run it again to rebuild them."
            )
        while True:
            numbers = self._numbers(name)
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
            if self._files.create(_path(name, manifest.version), _sealed(manifest)):
                return manifest, True

    def _holds(self, manifest: Manifest, contents: Contents) -> bool:
        return all(
            content_of(getattr(manifest, field)) == content_of(value) for field, value in contents
        ) and self._parts.intact(list(manifest.stored_parts()))

    def _numbers(self, name: str) -> list[int]:
        try:
            check_name(name)
        except ValueError as error:
            raise StoreError(str(error)) from None
        stems = (file.removesuffix(".json") for file in self._files.names(f"{_VERSIONS}/{name}"))
        return sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True)

    def _read(self, name: str, number: int) -> Manifest:
        url = self._files.url_of(_path(name, number))
        try:
            fields = json.loads(self._files.read(_path(name, number)))
            require_known_format(fields["format"], url)
            if fields.pop("checksum") != fingerprint(fields):
                raise ValueError
            return Manifest.model_validate(fields)
        except (ValueError, KeyError, TypeError):
            raise StoreError(f"{url} is truncated or altered. Restore it from a backup.") from None


def require_known_format(found: int, url: str) -> None:
    if found > FORMAT:
        raise StoreError(
            f"{url} has store format {found}, and this ehrscale reads up to format {FORMAT}. "
            "Upgrade ehrscale."
        )


def library_versions() -> dict[str, str]:
    return {
        name: found.version
        for name in _LIBRARIES
        for found in list(metadata.distributions(name=name))[:1]
    }


def _sealed(manifest: Manifest) -> bytes:
    fields = manifest.model_dump(mode="json")
    return json.dumps({"format": FORMAT, **fields, "checksum": fingerprint(fields)}).encode()


def _path(name: str, number: int) -> str:
    return f"{_VERSIONS}/{name}/{number}.json"
