"""Keeping one TLS connection's failure from breaking the others.

OpenSSL queues errors by thread, and Python's `ssl` module leaves a broken pipe in that queue. Dask
serves all connections from one thread, so the healthy ones would then fail too, and one closed
connection could cut a scheduler off from all its workers.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any


def isolate_tls_failures(address: str) -> None:
    """Have this process's TLS sockets empty OpenSSL's queue of errors whenever they fail.

    Args:
        address: A Dask address of the cluster. Unless it is encrypted, nothing is changed.
    """
    if address.startswith("tls://"):
        _patch_sockets()


def dask_setup(server: object) -> None:
    """Do the same from the start of a process that has `--preload ehrscale.cluster.tls`.

    Args:
        server: The scheduler, worker or nanny.
    """
    _patch_sockets()


@cache
def _patch_sockets() -> None:
    for name in ("read", "send", "do_handshake"):
        setattr(ssl.SSLSocket, name, _clearing_errors(getattr(ssl.SSLSocket, name)))


def _clearing_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except ssl.SSLError:
            raise  # Python has emptied the queue.
        except OSError:
            # No call only empties the queue, but refusing a list of ciphers does that too.
            with suppress(ssl.SSLError):
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no such cipher")
            raise

    return call
