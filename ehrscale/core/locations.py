"""Paths and fsspec URLs."""

import os
import re
from collections.abc import Iterator
from typing import Any

import fsspec
from fsspec import AbstractFileSystem

from ehrscale.core.errors import SpecError

PathLike = str | os.PathLike[str]

_CREDENTIALS = re.compile(
    r"://[^/@]*:[^/@]*@|[?&][\w-]*(sig|signature|token|key|secret|password)=", re.IGNORECASE
)


def absolute(location: Any, base: str | None = None) -> str:
    """Make a location absolute, so that every worker finds the same file.

    Args:
        location: A path, which may start with `~`, or an fsspec URL.
        base: The folder or URL that a relative path starts from. By default, the current folder.

    Returns:
        An absolute path with forward slashes, or a URL. Neither ends in a slash.

    Raises:
        ValueError: If it is empty, or neither text nor a path.
        SpecError: If it holds a credential.
    """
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
    # All other code splits paths at forward slashes, which Windows accepts too.
    return os.path.abspath(os.path.join(base or "", path)).replace(os.sep, "/")


def paths_in(spec: Any) -> Iterator[str]:
    """Find the files and folders that a spec names.

    Args:
        spec: A spec as plain dicts and lists.

    Yields:
        The value of each `path` key, at any depth.
    """
    if isinstance(spec, dict):
        if isinstance(spec.get("path"), str):
            yield spec["path"]
        yield from paths_in(list(spec.values()))
    elif isinstance(spec, list):
        for item in spec:
            yield from paths_in(item)


def store_url(given: Any) -> str:
    """Decide where the store is.

    Args:
        given: A path or a URL. None means `EHRSCALE_STORE`, or else `./ehrscale-store`.

    Returns:
        Its absolute path or URL.
    """
    return absolute(given or os.environ.get("EHRSCALE_STORE") or "ehrscale-store")


def resolve(url: str) -> tuple[AbstractFileSystem, str]:
    """Open the file system of a location.

    Args:
        url: As `absolute` returns it.

    Returns:
        The file system, and the path within it.

    Raises:
        SpecError: If the protocol is unknown, or its library is not installed.
    """
    # A cached listing would hide what other writers have added since.
    options = {"use_listings_cache": False} if "://" in url else {}
    try:
        filesystem, path = fsspec.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        hint = " Install ehrscale with its 's3' extra." if url.startswith("s3") else ""
        raise SpecError(f"Cannot open {url}: {error}.{hint}") from None
    return filesystem, path


def is_io_error(error: Exception) -> bool:
    """Tell a failure to read or write from a fault in the program.

    Args:
        error: What a file system raised.

    Returns:
        True for an `OSError`, and for botocore's errors, which s3fs passes on unchanged.
    """
    return isinstance(error, OSError) or type(error).__module__.startswith("botocore")


def cause_of(error: Exception) -> str:
    """Say what went wrong, for a message that already names the path.

    Args:
        error: Usually an `OSError`.

    Returns:
        A phrase with no full stop, such as "Permission denied".
    """
    if isinstance(error, FileNotFoundError) and not error.strerror:
        return "No such file, folder or bucket"
    return getattr(error, "strerror", None) or str(error).rstrip(".")
