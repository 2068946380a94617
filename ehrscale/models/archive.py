"""Models as plain arrays, in NumPy's own archive. Pickles are refused both ways."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array

Arrays = Mapping[str, Array]

_SPARSE_PARTS = ("data", "indices", "indptr")


def pack_arrays(arrays: Mapping[str, Any]) -> bytes:
    """Write an archive.

    Args:
        arrays: By name. Numbers, text and lists of either become arrays.

    Returns:
        The content of an `.npz` file.
    """
    file = io.BytesIO()
    np.savez(file, **arrays, allow_pickle=False)
    return file.getvalue()


def unpack_arrays(content: bytes) -> Arrays:
    """Read an archive.

    Args:
        content: From `pack_arrays`.

    Returns:
        The arrays by name.
    """
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def sparse_to_arrays(name: str, rows: Any) -> Arrays:
    """Take a matrix apart, so that an archive can hold it.

    Args:
        name: The prefix of the arrays' names.
        rows: A sparse or dense matrix.

    Returns:
        The three arrays of its CSR form.
    """
    matrix = csr_matrix(rows)
    return {f"{name}_{part}": getattr(matrix, part) for part in _SPARSE_PARTS}


def sparse_from_arrays(name: str, arrays: Arrays, width: int) -> csr_matrix:
    """Put together a matrix that `sparse_to_arrays` took apart.

    Args:
        name: The prefix that it was given.
        arrays: An archive that holds it.
        width: Its number of columns, which is not stored.

    Returns:
        The matrix.
    """
    data, indices, indptr = (arrays[f"{name}_{part}"] for part in _SPARSE_PARTS)
    return csr_matrix((data, indices, indptr), (len(indptr) - 1, width))
