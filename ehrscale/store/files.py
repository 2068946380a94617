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
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
# The stores whose exclusive create has been tested. The client's libraries can break it too, so
# each process tests for itself.
_exclusive_urls: set[str] = set()
TEMPORARY = "temporary"


def temporary_path() -> str:
    """Name a scratch file, which garbage collection removes if its writer does not.

    Returns:
        A path within a store that nobody else uses.
    """
    return f"{TEMPORARY}/{uuid.uuid4().hex}"


class Files:
    """The files of a store, on disk or in a bucket, each named by its path within the store.

    Every method raises a `StoreError` that names the file if the file system fails. Only reading a
    file that is not there raises `FileNotFoundError`, which callers explain in their own terms.

    Attributes:
        url: The store's root.
    """

    def __init__(self, url: str) -> None:
        self.url = url
        self._fs, self._root = resolve(url)
        self._is_local = isinstance(self._fs, LocalFileSystem)

    def __reduce__(self) -> tuple[type[Files], tuple[str]]:
        # Only the URL travels, so a worker uses the credentials of its own environment.
        return Files, (self.url,)

    def url_of(self, path: str) -> str:
        """Spell out where a file is, for a message.

        Args:
            path: Within the store.

        Returns:
            The store's URL, with the path added.
        """
        return f"{self.url}/{path}"

    def read(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        """Read a file, or a range of it.

        Args:
            path: Within the store.
            start: The offset of the first byte. None starts at the beginning.
            end: The offset after the last byte. None reads to the end.

        Returns:
            The bytes, unchecked. `Parts` checks data files against their checksums.
        """
        with self._explained("read", path):
            return bytes(self._fs.cat_file(self._absolute(path), start=start, end=end))

    def read_ranges(self, path: str, starts: list[int], ends: list[int]) -> list[bytes]:
        """Read several ranges of one file. Those of a bucket are fetched side by side.

        Args:
            path: Within the store.
            starts: The offset of each range's first byte.
            ends: The offset after its last.

        Returns:
            The bytes of each, unchecked.
        """
        absolute = self._absolute(path)
        with self._explained("read", path):
            if not self._is_local:
                paths = [absolute] * len(starts)
                return list(self._fs.cat_ranges(paths, starts, ends, on_error="raise"))
            with open(absolute, "rb") as file:
                contents = []
                for start, end in zip(starts, ends, strict=True):
                    file.seek(start)
                    contents.append(file.read(end - start))
                return contents

    def names(self, folder: str) -> list[str]:
        """List what lies directly in a folder.

        Args:
            folder: Its path within the store.

        Returns:
            The sorted names of its files and folders. A folder that does not exist has none.
        """
        with self._explained("list", folder), suppress(FileNotFoundError):
            paths = self._fs.ls(self._absolute(folder), detail=False)
            return sorted(posixpath.basename(path.rstrip("/")) for path in paths)
        return []

    def sizes(self, paths: Sequence[str]) -> list[int]:
        """Look up the sizes of several files, which must all exist.

        Args:
            paths: Within the store.

        Returns:
            Their sizes in bytes, in the same order.
        """
        with self._explained("read", posixpath.commonpath(paths) if paths else ""):
            return list(self._fs.sizes([self._absolute(path) for path in paths]))

    def sizes_under(self, folder: str) -> dict[str, int]:
        """List the files in a folder, at any depth.

        Args:
            folder: Its path within the store.

        Returns:
            Each file's size in bytes, by its path within the store.
        """
        with self._explained("list", folder):
            entries = self._fs.find(self._absolute(folder), detail=True)
        return {posixpath.relpath(path, self._root): info["size"] for path, info in entries.items()}

    def modified(self, path: str) -> float:
        """Look up when a file was last written.

        Args:
            path: Within the store.

        Returns:
            Seconds since 1970 by the store's own clock, which all its users share.
        """
        with self._explained("read", path):
            return float(self._fs.modified(self._absolute(path)).timestamp())

    @contextmanager
    def writing(self, path: str, *, durable: bool) -> Iterator[IO[bytes]]:
        """Stream into a new file that nothing refers to yet. A failure leaves none of it.

        Args:
            path: Within the store.
            durable: Whether a local file's content must be on disk when the block ends.

        Yields:
            The open file.
        """
        try:
            with self._explained("write", path), self._open(path, durable) as file:
                yield file
        except BaseException:
            with suppress(StoreError):
                self.delete([path])
            raise

    def flush_names(self, paths: Iterable[str]) -> None:
        """Put the names of local files on disk, and those of the folders above them.

        Args:
            paths: Within the store.
        """
        if self._is_local:
            folders = {str(folder) for path in paths for folder in PurePosixPath(path).parents}
            for folder in sorted(folders, reverse=True):
                with self._explained("write", folder):
                    flush_folder(self._absolute(folder))

    def require_exclusive_create(self) -> None:
        """Test that `create` leaves an existing file alone.

        Some servers, and older clients, take a conditional write for a plain one.

        Raises:
            StoreError: If a second `create` replaced the first one's file.
        """
        if self.url in _exclusive_urls:
            return
        path = temporary_path()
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
        _exclusive_urls.add(self.url)

    def create(self, path: str, content: bytes, *, durable: bool = False) -> bool:
        """Write a whole file unless it exists. Of several writers that race, exactly one wins.

        Args:
            path: Within the store.
            content: Readers see all of it or no file.
            durable: Whether a local file must be on disk before this returns.

        Returns:
            Whether the file now holds this content.
        """
        if not self._is_local and not _EXCLUSIVE_PROTOCOLS & set(self._protocols()):
            raise StoreError(
                f"Cannot write to {self.url}: its file system has no exclusive create, so two "
                "runs could overwrite each other. Use a local or mounted folder, S3, GCS or Azure."
            )
        with self._explained("write", path):
            try:
                if self._is_local:
                    # Opening with "x" would show readers a half-written file.
                    with self._temporary_copy(content, durable) as temporary:
                        os.link(temporary, self._with_folder(path))
                else:
                    self._fs.pipe_file(self._absolute(path), content, mode="create")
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
        """Write a whole file, over any that is there.

        Args:
            path: Within the store.
            content: Readers see all of it or all of the old content.
            durable: Whether a local file must be on disk before this returns.
        """
        with self._explained("write", path):
            if self._is_local:
                with self._temporary_copy(content, durable) as temporary:
                    os.replace(temporary, self._with_folder(path))
            else:
                self._fs.pipe_file(self._absolute(path), content)
        if durable:
            self.flush_names([path])

    def overwrite(self, path: str, content: bytes) -> None:
        """Write into the space that a local file already has, which works on a full disk.

        Args:
            path: Within the store.
            content: Unlike with `replace`, a reader may see only some of it.
        """
        with self._explained("write", path):
            file = os.open(self._with_folder(path), os.O_WRONLY | os.O_CREAT, 0o666)
            try:
                if content:
                    os.write(file, content)
                os.ftruncate(file, len(content))
                os.fsync(file)
            finally:
                os.close(file)
            os.utime(self._absolute(path))

    def delete(self, paths: Sequence[str]) -> None:
        """Remove files. One that is already gone is no error.

        Args:
            paths: Within the store.
        """
        for path in paths:
            with self._explained("delete", path), suppress(FileNotFoundError):
                self._fs.rm_file(self._absolute(path))

    @contextmanager
    def _temporary_copy(self, content: bytes, durable: bool) -> Iterator[str]:
        """Write a scratch file for the length of a block, and give its absolute path."""
        path = temporary_path()
        try:
            with self._open(path, durable) as file:
                file.write(content)
            yield self._absolute(path)
        finally:
            self.delete([path])

    @contextmanager
    def _explained(self, action: str, path: str) -> Iterator[None]:
        """Turn the file system's errors into a `StoreError` that names the action and the file."""
        try:
            yield
        except Exception as error:
            if isinstance(error, FileNotFoundError) and action == "read":
                raise
            if not is_io_error(error):
                raise
            cause = cause_of(error)
            is_full = self._is_local and getattr(error, "errno", None) in _NO_SPACE
            error_type = DiskFullError if is_full else StoreError
            raise error_type(
                f"Cannot {action} {self.url_of(path)}: {cause}. Check the store's address, "
                "permissions and free space. Published versions are not affected."
            ) from error

    def _open(self, path: str, durable: bool) -> IO[bytes]:
        if self._is_local and durable:
            return FlushedFile(self._with_folder(path))
        file: IO[bytes] = self._fs.open(self._with_folder(path), "wb")
        return file

    def _protocols(self) -> Sequence[str]:
        protocol = self._fs.protocol
        return [protocol] if isinstance(protocol, str) else list(protocol)

    def _absolute(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _with_folder(self, path: str) -> str:
        """Make the folder that a local file needs, and give the file's absolute path."""
        if self._is_local:
            os.makedirs(posixpath.dirname(self._absolute(path)), exist_ok=True)
        return self._absolute(path)
