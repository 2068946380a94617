"""Connecting to a scheduler, over mutual TLS where it asks for that."""

import json
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from distributed import Client, Security

from ehrscale.cluster.tls import isolate_tls_failures
from ehrscale.core.errors import ClusterError
from ehrscale.core.locations import cause_of

_SECONDS_TO_CONNECT = 10


@contextmanager
def connect(
    scheduler: str | os.PathLike[str], tls: str | os.PathLike[str] | None
) -> Iterator[Client]:
    """Connect to a scheduler for the length of a `with` block.

    Args:
        scheduler: Its address, such as `tls://host:8786`, or the path of its scheduler file.
        tls: The folder that `ehrscale certificates` made. None falls back on `EHRSCALE_TLS`,
            and then on Dask's own configuration.

    Yields:
        A client that does not become Dask's default one.

    Raises:
        ClusterError: If the scheduler cannot be reached, or the certificates do not fit it.
    """
    address = _address(os.fspath(scheduler))
    tls = tls or os.environ.get("EHRSCALE_TLS")
    security = _security(Path(tls)) if tls else Security()
    has_certificate = security.get_tls_config_for_role("client")["cert"]
    if "://" not in address:
        address = f"{'tls' if has_certificate else 'tcp'}://{address}"
    if address.startswith("tls://") and not has_certificate:
        raise ClusterError(
            f"{address} needs a client certificate. Give the folder that `ehrscale certificates` "
            "made with --tls or EHRSCALE_TLS."
        )
    if tls and not address.startswith("tls://"):
        raise ClusterError(f"{address} is not encrypted, but certificates are given. Use tls://.")
    isolate_tls_failures(address)
    try:
        client = Client(
            address, security=security, timeout=_SECONDS_TO_CONNECT, set_as_default=False
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise ClusterError(
            f"Cannot reach a Dask scheduler at {address}: {cause_of(error)}. Check the address "
            "and its tcp:// or tls://, that the scheduler runs, and that the certificates are "
            "this cluster's."
        ) from None
    with client:
        yield client


def _address(scheduler: str) -> str:
    """Take an address as it is, or read one from a scheduler file."""
    if ":" in scheduler and not os.path.exists(scheduler):
        return scheduler
    # A scheduler that is just starting has yet to write its file, so it gets three seconds.
    for _ in range(30):
        with suppress(OSError, ValueError, KeyError, TypeError):
            return str(json.loads(Path(scheduler).read_bytes())["address"])
        time.sleep(0.1)
    raise ClusterError(
        f"{scheduler} is neither an address, such as tls://host:8786, nor a scheduler file. "
        "A scheduler removes its file when it stops."
    )


def _security(folder: Path) -> Security:
    """Load the client's certificate, and name the file that is missing or damaged."""
    ca = folder / "ca.pem"
    certificate = folder / "client.pem"
    key = folder / "client.key"
    for path in (ca, certificate, key):
        if not os.access(path, os.R_OK):
            raise ClusterError(f"Cannot read {path}. `ehrscale certificates FOLDER` makes it.")
    try:
        ssl.create_default_context(cafile=ca).load_cert_chain(certificate, key)
    except ssl.SSLError:
        raise ClusterError(
            f"One of {ca}, {certificate.name} and {key.name} is damaged, or from another set. "
            "Copy all three again."
        ) from None
    return Security(
        require_encryption=True,
        tls_ca_file=str(ca),
        tls_client_cert=str(certificate),
        tls_client_key=str(key),
    )
