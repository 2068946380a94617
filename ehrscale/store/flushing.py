"""Getting local files onto the disk, so that a power cut cannot take what a manifest names."""

import io
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_BYTES_PER_FLUSH = 1 << 22


class FlushedFile(io.FileIO):
    """A new file that is on disk once it is closed.

    The disk takes each piece while the next is computed, so closing waits only for the last.
    """

    def __init__(self, path: str) -> None:
        self._flusher = ThreadPoolExecutor(1)
        self._flush: Future[None] | None = None
        self._unflushed = 0
        super().__init__(path, "wb")

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        size = len(rest)
        while rest:
            rest = rest[super().write(rest) :]
        self._unflushed += size
        if self._unflushed >= _BYTES_PER_FLUSH and (not self._flush or self._flush.done()):
            self._wait()
            self._flush, self._unflushed = self._flusher.submit(os.fsync, self.fileno()), 0
        return size

    def close(self) -> None:
        try:
            if not self.closed:
                self._wait()
                os.fsync(self.fileno())
        finally:
            self._flusher.shutdown()
            super().close()

    def _wait(self) -> None:
        if self._flush:
            self._flush.result()  # The system reports a failed write only once.


def flush_folder(path: str) -> None:
    """A file's name is on disk only once its folder is. Windows cannot open a folder."""
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
