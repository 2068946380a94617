"""One store's files, parts, receipts and versions."""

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
    def __init__(self, url: str) -> None:
        self.files = Files(url)
        self.parts = Parts(self.files)
        self.receipts = Receipts(self.files, self.parts)
        self.versions = Versions(self.files, self.parts)

    def exists(self) -> bool:
        """Whether there is a store here. One of a newer format is refused."""
        try:
            found = json.loads(self.files.read(_MARKER))["format"]
        except FileNotFoundError:
            return False
        except (ValueError, KeyError, TypeError):
            raise StoreError(
                f"{self.files.url_of(_MARKER)} is damaged. Restore it from a backup."
            ) from None
        require_known_format(found, self.files.url)
        return True

    def require(self) -> None:
        if not self.exists():
            raise StoreError(
                f"There is no store at {self.files.url}. Run a pipeline first, or name "
                "your store with --store or EHRSCALE_STORE."
            )

    def create(self) -> None:
        is_there = self.exists()
        self.files.prove_exclusive()
        if not is_there:
            self.files.create(_MARKER, json.dumps({"format": FORMAT}).encode(), durable=True)

    @contextmanager
    def running(self, purpose: str) -> Iterator[Lease]:
        """Open the store for writing, with garbage collection kept out."""
        self.create()
        with Lease(self.files, "run", purpose) as lease:
            lease.wait_for_gc()
            yield lease
