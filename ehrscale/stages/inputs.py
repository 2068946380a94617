"""Knowing source files by their content, so that one that is already stored is not read again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ehrscale.core.fingerprints import fingerprint
from ehrscale.sources.base import Piece, Reader
from ehrscale.sources.readers import files
from ehrscale.stages.context import Context
from ehrscale.store.backend import Backend
from ehrscale.store.keys import reuse_key
from ehrscale.store.records import Reading, Record, SourceFile


class InputIdentity(NamedTuple):
    """All that decides which rows an input gives. Equal identities mean equal rows."""

    table: str
    url: str
    reader_key: str
    checksum: str

    @classmethod
    def of(cls, source: SourceFile) -> InputIdentity:
        """Identify an input that an earlier run stored.

        Args:
            source: Its record in that run's manifest.

        Returns:
            The identity that it had then.
        """
        return cls(source.table, source.url, source.reader, source.checksum)


@dataclass(frozen=True)
class FileContent:
    """What a piece's files held when they were checksummed.

    Attributes:
        size: Their total size, in bytes.
        checksum: A hash of their bytes.
        stamp: A hash of their metadata, which is cheap to take again and shows any later change.
    """

    size: int
    checksum: str
    stamp: str


@dataclass(frozen=True)
class Input:
    """A piece of a table, which one task reads.

    Attributes:
        table: The name of the table that it belongs to.
        piece: Its files.
        reader: What turns those into rows.
        reader_key: A reuse key of the reader's settings, and of the code that stores its rows.
        content: Its checksum. For a generated piece, which has no files, it is blank.
    """

    table: str
    piece: Piece
    reader: Reader
    reader_key: str
    content: FileContent

    @property
    def identity(self) -> InputIdentity:
        """What to compare with stored inputs, and to put into reuse keys."""
        return InputIdentity(self.table, self.piece.url, self.reader_key, self.content.checksum)

    def id_under(self, reading: Reading) -> str:
        """Give the `id` of the rows that it yields.

        Args:
            reading: How its table writes dates and numbers.

        Returns:
            A short hash.
        """
        return fingerprint(self.identity, reading.day_first, reading.decimal or ".")[:16]


def checksum_pieces(context: Context, pieces: Sequence[Piece]) -> list[FileContent]:
    """Checksum files on the workers. One whose metadata has not changed is not read again.

    Args:
        context: The store that remembers checksums, and the cluster.
        pieces: Each gets one task.

    Returns:
        Their contents, in the same order.
    """
    return context.cluster.map(None, partial(_checksum_once, context.backend), pieces)


class _Checksum(Record):
    size: int
    checksum: str


def _checksum_once(backend: Backend, piece: Piece) -> FileContent:
    def read() -> _Checksum:
        size, checksum = files.checksum(piece.read)
        return _Checksum(size=size, checksum=checksum)

    stamp = files.stamp(piece.read)
    recorded = backend.receipts.once(reuse_key(files.checksum, stamp), _Checksum, read)
    return FileContent(recorded.size, recorded.checksum, stamp)
