"""Leases keep garbage collection and runs apart.

Each side writes its own lease and then looks for the other's, so at least one of two
that start together sees the other. A run waits; a collector withdraws.
"""

import json
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Literal, Self

import psutil

from ehrscale.core.errors import DiskFullError, StoreError
from ehrscale.store.files import Files

LEASES = "leases"
LIFETIME_SECONDS = 120.0
Role = Literal["run", "gc", "edit"]


class Lease:
    """Held, and renewed in the background, inside a `with` block."""

    def __init__(self, files: Files, role: Role, purpose: str) -> None:
        self._files = files
        self._path = f"{LEASES}/{role}-{uuid.uuid4().hex}.json"
        holder = {"purpose": purpose, "machine": _machine(), "pid": os.getpid()}
        self._content = json.dumps(holder).encode()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)
        self._renewed = time.time()
        self._lapsed = False

    def __enter__(self) -> Self:
        self._renew()
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(StoreError):  # It expires by itself.
            self._files.delete([self._path])

    @property
    def unbroken(self) -> bool:
        """False once others may have taken it for expired, as after a laptop's sleep."""
        return not self._lapsed and time.time() - self._renewed < LIFETIME_SECONDS / 2

    def others(self, role: Role) -> list[str]:
        """The purposes of the other live leases of a role."""
        now = self.renew()
        purposes = []
        for name in self._files.names(LEASES):
            path = f"{LEASES}/{name}"
            if path == self._path or not name.startswith(role):
                continue
            with suppress(FileNotFoundError, ValueError):
                holder = json.loads(self._files.read(path) or "{}")
                dead = holder.get("machine") == _machine() and not _is_running(holder["pid"])
                if dead or now - self._files.modified(path) > LIFETIME_SECONDS:
                    self._files.delete([path])
                else:
                    purposes.append(holder.get("purpose", "a pipeline"))
        return purposes

    def renew(self) -> float:
        """Returns the time by the store's clock."""
        self._renew()
        return self._files.modified(self._path)

    def wait_for_gc(self) -> None:
        while self.others("gc"):
            time.sleep(0.2)

    def _keep_renewing(self) -> None:
        while not self._released.wait(LIFETIME_SECONDS / 12):
            with suppress(StoreError):  # The next attempt may work, and `unbroken` tells if not.
                self._renew()

    def _renew(self) -> None:
        try:
            self._files.replace(self._path, self._content)
        except DiskFullError:  # An empty file takes no space, and `gc` must be able to free some.
            self._files.overwrite(self._path, b"")
        self._lapsed = not self.unbroken
        self._renewed = time.time()


@contextmanager
def editing(files: Files) -> Iterator[None]:
    """Tags and drops take turns, so that no version is dropped as it is being tagged."""
    while True:
        with Lease(files, "edit", "edit") as lease:
            if not lease.others("edit"):
                yield
                return
        time.sleep(random.uniform(0.02, 0.2))


def _machine() -> str:
    """Where a process id means one process. Containers can share a host name."""
    namespace = "/proc/self/ns/pid"
    identity = os.stat(namespace).st_ino if os.path.exists(namespace) else 0
    return f"{socket.gethostname()}/{psutil.boot_time():.0f}/{identity}"


def _is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return bool(psutil.pid_exists(pid))
