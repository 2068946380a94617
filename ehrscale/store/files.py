"""The store's folder, with the one guarantee that all else rests on: create-if-absent."""

import errno
import os
import posixpath
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import IO

from fsspec.implementations.local import LocalFileSystem

from ehrscale.core.errors import DiskFullError, StoreError
from ehrscale.core.locations import cause_of, is_io_error, resolve
from ehrscale.store.flushing import FlushedFile, flush_folder

# Back ends whose `pipe_file(mode="create")` has exactly one winner.
_EXCLUSIVE_PROTOCOLS = {"s3", "gs", "abfs", "memory"}
_PROVED_EXCLUSIVE: set[str] = set()  # By this process, whose libraries take part in it.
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
    def writing(self, path: str, *, durable: bool) -> Iterator[IO[bytes]]:
        """Write a file that nothing refers to yet. A failure leaves none of it."""
        try:
            with self._explained("write", path), self._open(path, durable) as file:
                yield file
        except BaseException:
            with suppress(StoreError):
                self.delete([path])
            raise

    def flush_names(self, paths: Iterable[str]) -> None:
        """Put the names of these files on disk, and those of their folders."""
        if self._local:
            folders = {str(folder) for path in paths for folder in PurePosixPath(path).parents}
            for folder in sorted(folders, reverse=True):
                with self._explained("write", folder):
                    flush_folder(self._full(folder))

    def prove_exclusive(self) -> None:
        """Some servers, and older clients, take a conditional write for a plain one."""
        if self.url in _PROVED_EXCLUSIVE:
            return
        path = f"{TEMPORARY}/{uuid.uuid4().hex}"
        try:
            self.create(path, b"first")
            self.create(path, b"second")
            with self._explained("write", path):
                is_exclusive = self.read(path) == b"first"
        finally:
            self.delete([path])
        if not is_exclusive:
            raise StoreError(
                f"Cannot write to {self.url}: creating a file that exists replaced it, so two runs "
                "could overwrite each other's versions. Upgrade fsspec and its driver, such as "
                "s3fs, or use a server that honours conditional writes (If-None-Match)."
            )
        _PROVED_EXCLUSIVE.add(self.url)

    def create(self, path: str, content: bytes, *, durable: bool = False) -> bool:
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
                    with self._staged(content, durable) as staged:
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
        if durable:
            self.flush_names([path])
        return True

    def replace(self, path: str, content: bytes, *, durable: bool = False) -> None:
        """Write a whole file, over any that is there."""
        with self._explained("write", path):
            if self._local:
                with self._staged(content, durable) as staged:
                    os.replace(staged, self._prepared(path))
            else:
                self._fs.pipe_file(self._full(path), content)
        if durable:
            self.flush_names([path])

    def overwrite(self, path: str, content: bytes) -> None:
        """Write into the space that a local file has, as a full disk allows. It is not atomic."""
        with self._explained("write", path):
            file = os.open(self._prepared(path), os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                if content:
                    os.write(file, content)
                os.ftruncate(file, len(content))
                os.fsync(file)
            finally:
                os.close(file)
            os.utime(self._full(path))

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with self._explained("delete", path), suppress(FileNotFoundError):
                self._fs.rm_file(self._full(path))

    @contextmanager
    def _staged(self, content: bytes, durable: bool) -> Iterator[str]:
        path = f"{TEMPORARY}/{uuid.uuid4().hex}"
        try:
            with self._open(path, durable) as file:
                file.write(content)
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
            is_full = self._local and getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            raise (DiskFullError if is_full else StoreError)(
                f"Cannot {action} {self.url_of(path)}: {cause}. Check the store's address, "
                "permissions and free space. Published versions are not affected."
            ) from error

    def _open(self, path: str, durable: bool) -> IO[bytes]:
        if self._local and durable:
            return FlushedFile(self._prepared(path))
        file: IO[bytes] = self._fs.open(self._prepared(path), "wb")
        return file

    def _protocols(self) -> Sequence[str]:
        protocol = self._fs.protocol
        return [protocol] if isinstance(protocol, str) else list(protocol)

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _prepared(self, path: str) -> str:
        if self._local:
            os.makedirs(posixpath.dirname(self._full(path)), exist_ok=True)
        return self._full(path)
