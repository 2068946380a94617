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
        self._unflushed_bytes = 0
        super().__init__(path, "wb")

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        size = len(rest)
        while rest:
            rest = rest[super().write(rest) :]
        self._unflushed_bytes += size
        is_flushing = self._flush is not None and not self._flush.done()
        if self._unflushed_bytes >= _BYTES_PER_FLUSH and not is_flushing:
            self._finish_flush()
            self._flush = self._flusher.submit(os.fsync, self.fileno())
            self._unflushed_bytes = 0
        return size

    def close(self) -> None:
        try:
            if not self.closed:
                self._finish_flush()
                os.fsync(self.fileno())
        finally:
            self._flusher.shutdown()
            super().close()

    def _finish_flush(self) -> None:
        # The system reports a failed write only once, so no flush's error may be dropped.
        if self._flush:
            self._flush.result()


def flush_folder(path: str) -> None:
    """Put a folder's entries on disk. Until then, a power cut can lose a new file's name.

    Args:
        path: The local folder.
    """
    if os.name == "posix":  # Windows cannot open a folder.
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
