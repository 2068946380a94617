"""The store's folder, with the one guarantee that all else rests on: create-if-absent."""

import os
import posixpath
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

from fsspec.implementations.local import LocalFileSystem

from ehrscale.errors import StoreError
from ehrscale.locations import cause_of, is_io_error, resolve

# Back ends whose `pipe_file(mode="create")` has exactly one winner.
_EXCLUSIVE_PROTOCOLS = {"s3", "gs", "abfs", "memory"}
TEMPORARY = "temporary"


class Files:
    """Files named by their path within the store."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._fs, self._root = resolve(url)
        self._local = isinstance(self._fs, LocalFileSystem)

    def __reduce__(self) -> tuple[type["Files"], tuple[str]]:
        # Only the URL travels, so a worker uses the credentials of its own environment.
        return Files, (self.url,)

    def url_of(self, path: str) -> str:
        return f"{self.url}/{path}"

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Raises FileNotFoundError, which callers explain in their own terms."""
        with self._explained("read", path):
            return bytes(self._fs.cat_file(self._full(path), start=start, end=end))

    def names(self, folder: str) -> list[str]:
        with self._explained("list", folder), suppress(FileNotFoundError):
            paths = self._fs.ls(self._full(folder), detail=False)
            return sorted(posixpath.basename(path.rstrip("/")) for path in paths)
        return []

    def sizes(self, paths: Sequence[str]) -> list[int]:
        with self._explained("read", posixpath.commonpath(paths) if paths else ""):
            return list(self._fs.sizes([self._full(path) for path in paths]))

    def sizes_under(self, folder: str) -> dict[str, int]:
        with self._explained("list", folder):
            found = self._fs.find(self._full(folder), detail=True)
        return {posixpath.relpath(path, self._root): info["size"] for path, info in found.items()}

    def modified(self, path: str) -> float:
        """Seconds by the store's own clock, which all its users share."""
        with self._explained("read", path):
            return float(self._fs.modified(self._full(path)).timestamp())

    @contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        """Write a file that nothing refers to yet. A failure leaves none of it."""
        try:
            with self._explained("write", path), self._fs.open(self._prepared(path), "wb") as file:
                yield file
        except BaseException:
            with suppress(StoreError):
                self.delete([path])
            raise

    def create(self, path: str, content: bytes) -> bool:
        """Write a whole file unless it exists. Returns whether it now holds this content."""
        if not self._local and not _EXCLUSIVE_PROTOCOLS & set(self._protocols()):
            raise StoreError(
                f"Cannot write to {self.url}: its file system has no exclusive create, so two "
                "runs could overwrite each other. Use a local or mounted folder, S3, GCS or Azure."
            )
        with self._explained("write", path):
            try:
                if self._local:
                    # Opening with "x" would show readers a half-written file.
                    with self._staged(content) as staged:
                        os.link(staged, self._prepared(path))
                else:
                    self._fs.pipe_file(self._full(path), content, mode="create")
            except OSError as error:
                # Servers report a lost race in several ways, and a retry can lose to itself.
                try:
                    return self.read(path) == content
                except FileNotFoundError:
                    if isinstance(error, FileExistsError):  # The winner's file is gone again.
                        return False
                    raise error from None
        return True

    def replace(self, path: str, content: bytes) -> None:
        """Write a whole file, over any that is there."""
        with self._explained("write", path):
            if self._local:
                with self._staged(content) as staged:
                    os.replace(staged, self._prepared(path))
            else:
                self._fs.pipe_file(self._full(path), content)

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with self._explained("delete", path), suppress(FileNotFoundError):
                self._fs.rm_file(self._full(path))

    @contextmanager
    def _staged(self, content: bytes) -> Iterator[str]:
        path = f"{TEMPORARY}/{uuid.uuid4().hex}"
        try:
            self._fs.pipe_file(self._prepared(path), content)
            yield self._full(path)
        finally:
            self.delete([path])

    @contextmanager
    def _explained(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, FileNotFoundError) and action == "read":
                raise
            if not is_io_error(error):
                raise
            cause = cause_of(error)
            raise StoreError(
                f"Cannot {action} {self.url_of(path)}: {cause}. Check the store's address, "
                "permissions and free space. Published versions are not affected."
            ) from error

    def _protocols(self) -> Sequence[str]:
        protocol = self._fs.protocol
        return [protocol] if isinstance(protocol, str) else list(protocol)

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _prepared(self, path: str) -> str:
        if self._local:
            os.makedirs(posixpath.dirname(self._full(path)), exist_ok=True)
        return self._full(path)
