"""The ways in which kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import numba
from numpy.typing import NDArray

from ehrscale.core.source_code import code_fingerprint

Array = NDArray[Any]


def kernel[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Compile a function on its first call, and cache it on disk.

    Args:
        function: Plain loops over arrays, in which a division by zero gives infinity or NaN.

    Returns:
        The compiled function. It releases the GIL, so Dask's threads run side by side.
    """
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # Numba names its cache after the function, and notices no edit to a helper in another file.
    name = function.__qualname__
    function.__qualname__ = f"{name}.{code_fingerprint(function.__module__)[:16]}"
    with suppress(RuntimeError):  # With no writable folder, each process compiles for itself.
        compiled.enable_caching()
    function.__qualname__ = name
    return cast(FunctionT, compiled)


def inlined[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Paste a small helper of a hot loop into its callers.

    A real call would count references to each array passed.

    Args:
        function: The helper.

    Returns:
        A function for kernels to call.
    """
    return cast(FunctionT, numba.njit(inline="always", error_model="numpy")(function))


def borrowing[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Compile a larger helper of a hot loop with no counting of references.

    Args:
        function: The helper. It must allocate nothing.

    Returns:
        A function for kernels to call.
    """
    options: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
    return cast(FunctionT, numba.njit(**options)(function))
