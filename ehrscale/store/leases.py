"""Leases keep garbage collection and runs apart.

Each side writes its own lease and then looks for the other's, so at least one of two
that start together sees the other. A run then waits, and garbage collection gives up.
"""

import json
import logging
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self

lazy import psutil

from ehrscale.core.errors import DiskFullError, StoreError
from ehrscale.store.files import Files

_log = logging.getLogger(__name__)

_LEASES = "leases"
LIFETIME_SECONDS = 120.0  # A lease that has not been renewed for so long has expired.
_RENEWAL_SECONDS = LIFETIME_SECONDS / 12
LeaseRole = Literal["run", "gc", "edit"]


class Lease:
    """A file that tells others what a process is doing to the store.

    It is held, and renewed in the background, inside a `with` block.

    Args:
        files: The store.
        role: `run` writes parts, `gc` removes them, and `edit` tags or drops versions.
        purpose: What others are told about the holder, such as a pipeline's name.
    """

    def __init__(self, files: Files, role: LeaseRole, purpose: str) -> None:
        self._files = files
        self._path = f"{_LEASES}/{role}-{uuid.uuid4().hex}.json"
        holder = {"purpose": purpose, "machine": _machine(), "pid": os.getpid()}
        self._content = json.dumps(holder).encode()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewed_at = time.time()
        self._has_lapsed = False

    def __enter__(self) -> Self:
        self._write()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(StoreError):  # It expires by itself.
            self._files.delete([self._path])

    @property
    def is_unbroken(self) -> bool:
        """False for good once others may have taken it for expired, as after a laptop's sleep."""
        return not self._has_lapsed and time.time() - self._renewed_at < LIFETIME_SECONDS / 2

    def others(self, role: LeaseRole) -> list[str]:
        """Look for other holders, and remove the leases of those that have died or expired.

        Args:
            role: Which kind of lease to look for.

        Returns:
            The purpose of each live lease of that role, apart from this one.
        """
        now = self.renew()
        purposes = []
        for name in self._files.names(_LEASES):
            path = f"{_LEASES}/{name}"
            if path == self._path or not name.startswith(role):
                continue
            with suppress(FileNotFoundError, ValueError):
                # A lease that was written on a full disk is empty.
                holder = json.loads(self._files.read(path) or "{}")
                is_dead = holder.get("machine") == _machine() and not _is_running(holder["pid"])
                if is_dead or now - self._files.modified(path) > LIFETIME_SECONDS:
                    _log.info("Removing %s, whose holder has died or stopped renewing it.", path)
                    self._files.delete([path])
                else:
                    purposes.append(holder.get("purpose", "a pipeline"))
        return purposes

    def renew(self) -> float:
        """Renew the lease now.

        Returns:
            The time in seconds by the store's clock, to compare with the times of its files.
        """
        self._write()
        return self._files.modified(self._path)

    def wait_for_gc(self) -> None:
        """Return once no garbage collection holds a lease."""
        if not self.others("gc"):
            return
        _log.info("Waiting for garbage collection to end.")
        while self.others("gc"):
            time.sleep(0.2)

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            # The next attempt may work, and `is_unbroken` tells if none did in time.
            with suppress(StoreError):
                self._write()

    def _write(self) -> None:
        try:
            self._files.replace(self._path, self._content)
        except DiskFullError:  # An empty file takes no space, and `gc` must be able to free some.
            self._files.overwrite(self._path, b"")
        self._has_lapsed = not self.is_unbroken
        self._renewed_at = time.time()


@contextmanager
def editing(files: Files) -> Iterator[None]:
    """Take turns at tagging and dropping, so that no version is dropped as it is being tagged.

    Args:
        files: The store.
    """
    while True:
        with Lease(files, "edit", "edit") as lease:
            if not lease.others("edit"):
                yield
                return
        # Two that saw each other have both withdrawn. A random pause lets one go first.
        time.sleep(random.uniform(0.02, 0.2))


def _machine() -> str:
    """Name the place where a process id means one process. Containers can share a host name."""
    path = "/proc/self/ns/pid"
    namespace = os.stat(path).st_ino if os.path.exists(path) else 0
    return f"{socket.gethostname()}/{psutil.boot_time():.0f}/{namespace}"


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return bool(psutil.pid_exists(pid))
