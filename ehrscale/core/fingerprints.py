"""Hashes of plain data."""

import json
from typing import Any

import xxhash
from pydantic_core import to_jsonable_python


def fingerprint(*values: Any) -> str:
    """Hash plain data, alike in every process.

    Args:
        *values: Anything that pydantic can write as JSON. The order of keys does not count.

    Returns:
        The XXH3-128 of that JSON, in hexadecimal.
    """
    text = json.dumps(to_jsonable_python(values), sort_keys=True)
    return xxhash.xxh3_128_hexdigest(text.encode())
