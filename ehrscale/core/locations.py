"""Paths and fsspec URLs."""

import os
import re
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec import AbstractFileSystem

from ehrscale.core.errors import SpecError

_CREDENTIALS = re.compile(
    r"://[^/@]*:[^/@]*@|[?&][\w-]*(sig|signature|token|key|secret|password)=", re.IGNORECASE
)


def absolute(location: Any, base: str | None = None) -> str:
    """A URL as it is, and a path made absolute so that every worker finds the same file."""
    if not isinstance(location, str | os.PathLike) or not str(location).strip():
        raise ValueError("a path or a URL is needed here.")
    text = os.fspath(location).removeprefix("file://")
    if _CREDENTIALS.search(text):
        raise SpecError(
            "A URL holds a password or a token, which would be saved in the store. "
            "Give credentials through the environment instead."
        )
    if "://" in text:
        return text.rstrip("/")
    path = os.path.expanduser(text)
    if base and "://" in base and not os.path.isabs(path):
        protocol, _, folder = base.partition("://")
        return f"{protocol}://{os.path.normpath(os.path.join(folder, path))}"
    # All other code parts a path at /, which Windows takes too.
    return os.path.abspath(os.path.join(base or "", path)).replace(os.sep, "/")


def paths_in(spec: Any) -> Iterator[str]:
    """Each `path` of a spec that has been dumped, at any depth."""
    if isinstance(spec, dict) and isinstance(spec.get("path"), str):
        yield spec["path"]
    if isinstance(spec, dict | list):
        for value in spec.values() if isinstance(spec, dict) else spec:
            yield from paths_in(value)


def store_url(given: Any) -> str:
    return absolute(given or os.environ.get("EHRSCALE_STORE") or "ehrscale-store")


def resolve(url: str) -> tuple[AbstractFileSystem, str]:
    """The file system of a URL, and the path within it."""
    # A cached listing would hide what other writers have added since.
    options = {"use_listings_cache": False} if "://" in url else {}
    try:
        filesystem, path = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        hint = " Install ehrscale with its 's3' extra." if url.startswith("s3") else ""
        raise SpecError(f"Cannot open {url}: {error}.{hint}") from None
    return filesystem, path


def is_io_error(error: Exception) -> bool:
    """s3fs passes on botocore's errors for a missing key or server, which are no OSErrors."""
    return isinstance(error, OSError) or type(error).__module__.startswith("botocore")


def cause_of(error: Exception) -> str:
    """What went wrong, without the path that the message names anyway."""
    if isinstance(error, FileNotFoundError) and not error.strerror:
        return "No such file, folder or bucket"
    return getattr(error, "strerror", None) or str(error).rstrip(".")
