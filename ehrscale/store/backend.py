"""One store, as the stages see it: its files, parts, receipts and versions."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from ehrscale.core.errors import StoreError
from ehrscale.store.files import Files
from ehrscale.store.leases import Lease
from ehrscale.store.manifest import FORMAT
from ehrscale.store.parts import Parts
from ehrscale.store.receipts import Receipts
from ehrscale.store.versions import Versions, require_known_format

_MARKER = "ehrscale-store.json"


class Backend:
    """The store at a URL. Making the object reads and writes nothing.

    Attributes:
        files: Its folder, as plain files.
        parts: Its data files, with their checksums.
        receipts: Its finished work, by reuse key.
        versions: Its published manifests, and their tags.
    """

    def __init__(self, url: str) -> None:
        self.files = Files(url)
        self.parts = Parts(self.files)
        self.receipts = Receipts(self.files, self.parts)
        self.versions = Versions(self.files, self.parts)

    def exists(self) -> bool:
        """Look for a store at this URL.

        Returns:
            Whether the file that marks a store is there.

        Raises:
            StoreError: If that file is damaged, or the store has a newer format than this release.
        """
        try:
            format_number = json.loads(self.files.read(_MARKER))["format"]
        except FileNotFoundError:
            return False
        except ValueError, KeyError, TypeError:
            raise StoreError(
                f"{self.files.url_of(_MARKER)} is damaged. Restore it from a backup."
            ) from None
        require_known_format(format_number, self.files.url)
        return True

    def require(self) -> None:
        """Raise a `StoreError` unless there is a store at this URL."""
        if not self.exists():
            raise StoreError(
                f"There is no store at {self.files.url}. Run a pipeline first, or name "
                "your store with --store or EHRSCALE_STORE."
            )

    def create(self) -> None:
        """Make the store unless it exists, and check that several runs can write to it safely.

        Raises:
            StoreError: If it cannot be written to, or its file system has no exclusive create.
        """
        existed = self.exists()
        self.files.require_exclusive_create()
        if not existed:
            self.files.create(_MARKER, json.dumps({"format": FORMAT}).encode(), durable=True)

    @contextmanager
    def running(self, purpose: str) -> Iterator[Lease]:
        """Open the store for writing, and keep garbage collection out while the block runs.

        Args:
            purpose: The pipeline's name, which a refused `gc` shows to its user.

        Yields:
            The run's lease, once no garbage collection is under way.
        """
        self.create()
        with Lease(self.files, "run", purpose) as lease:
            lease.wait_for_gc()
            yield lease
