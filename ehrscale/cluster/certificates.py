"""The TLS certificates of one cluster, under a certificate authority of its own."""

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

_SERVER = ExtendedKeyUsageOID.SERVER_AUTH
_CLIENT = ExtendedKeyUsageOID.CLIENT_AUTH
# Dask's processes both listen and connect. The S3 server must not pass for one of them.
_USES_BY_ROLE = {
    "scheduler": [_SERVER, _CLIENT],
    "worker": [_SERVER, _CLIENT],
    "client": [_CLIENT],
    "storage": [_SERVER],
}
_AUTHORITY = "authority"
_DEFAULT_HOSTS = ("localhost", "127.0.0.1", "minio")
_CLOCK_SKEW = timedelta(hours=1)


def make_certificates(
    folder: str | os.PathLike[str], *, hosts: Sequence[str] = (), days: int = 365
) -> None:
    """Write `ca.pem`, and `ROLE.pem` and `ROLE.key` for each role, into a new private folder.

    The roles are scheduler, worker, client and storage. The authority's key is never written,
    so nobody can issue another certificate.

    Args:
        folder: Where to write them. It must not exist yet.
        hosts: Host names or addresses that they are valid for, besides this machine and `minio`.
        days: How long they are valid.

    Raises:
        SpecError: If a host is malformed, or the folder exists or cannot be made.
    """
    all_hosts = [_alternative_name(host) for host in (*_DEFAULT_HOSTS, *hosts)]
    authority_key = ec.generate_private_key(ec.SECP256R1())
    authority = _unsigned_certificate(_AUTHORITY, authority_key, authority_key, days)
    files = {"ca.pem": _signed_pem(authority, authority_key), ".gitignore": b"*\n"}
    for role, uses in _USES_BY_ROLE.items():
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _unsigned_certificate(role, key, authority_key, days)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.SubjectAlternativeName(all_hosts), critical=False)
        )
        files[f"{role}.pem"] = _signed_pem(certificate, authority_key)
        files[f"{role}.key"] = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
    _write_private_folder(folder, files)


def _unsigned_certificate(
    role: str, key: ec.EllipticCurvePrivateKey, authority_key: ec.EllipticCurvePrivateKey, days: int
) -> x509.CertificateBuilder:
    is_authority = role == _AUTHORITY
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .issuer_name(_name(_AUTHORITY))
        .subject_name(_name(role))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(issuer_id, critical=False)
    )


def _signed_pem(
    certificate: x509.CertificateBuilder, authority_key: ec.EllipticCurvePrivateKey
) -> bytes:
    return certificate.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def _write_private_folder(folder: str | os.PathLike[str], files: dict[str, bytes]) -> None:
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
