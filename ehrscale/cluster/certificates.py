"""The certificates of one cluster, under an authority of its own."""

import os
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ehrscale.core.errors import SpecError
from ehrscale.core.locations import cause_of

_SERVER, _CLIENT = ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH
# Dask's processes both listen and connect. The S3 server must not pass for one of them.
_USES = {
    "scheduler": [_SERVER, _CLIENT],
    "worker": [_SERVER, _CLIENT],
    "client": [_CLIENT],
    "storage": [_SERVER],
}
_HOSTS = ("localhost", "127.0.0.1", "minio")


def make_certificates(
    folder: str | os.PathLike[str], *, hosts: Sequence[str] = (), days: int = 365
) -> None:
    """Write `ca.pem`, and `ROLE.pem` and `ROLE.key` for each role, into a new private folder.

    The authority's key is never written, so nobody can issue another certificate.
    """
    authority = ec.generate_private_key(ec.SECP256R1())
    names = x509.SubjectAlternativeName([_alternative_name(host) for host in (*_HOSTS, *hosts)])

    def issue(role: str, key: ec.EllipticCurvePrivateKey) -> bytes:
        now, is_authority = datetime.now(UTC), key is authority
        usage = dict.fromkeys(
            ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement"), False
        ) | dict.fromkeys(("crl_sign", "encipher_only", "decipher_only"), False)
        builder = (
            x509.CertificateBuilder(_name("authority"), _name(role), key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(hours=1))  # Clocks differ.
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
            .add_extension(x509.KeyUsage(True, key_cert_sign=is_authority, **usage), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()), False
            )
        )
        if not is_authority:
            builder = builder.add_extension(x509.ExtendedKeyUsage(_USES[role]), False)
            builder = builder.add_extension(names, False)
        return builder.sign(authority, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    files = {"ca.pem": issue("authority", authority), ".gitignore": b"*\n"}
    for role in _USES:
        key = ec.generate_private_key(ec.SECP256R1())
        files[f"{role}.pem"] = issue(role, key)
        files[f"{role}.key"] = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    try:
        # The folder guards the keys. A file must stay readable by the user of a container
        # that it is mounted into.
        Path(folder).mkdir(0o700, parents=True)
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
            Path(folder, name).chmod(0o644)
    except OSError as error:
        raise SpecError(f"Cannot make {folder}: {cause_of(error)}. Name a new folder.") from None


def _name(role: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"ehrscale {role}")])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        if not re.fullmatch(r"(\*\.)?([A-Za-z0-9_-]+\.)*[A-Za-z0-9_-]+", host):
            raise SpecError(f"--host: '{host}' is neither a host name nor an address.") from None
        return x509.DNSName(host)
