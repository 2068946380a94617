"""The ways in which kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numpy.typing import NDArray

from ehrscale.core.source_code import code_fingerprint

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first call, without the GIL so that Dask's threads run side by side."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # Numba names its cache after the function, and notices no edit to a helper in another file.
    name = function.__qualname__
    function.__qualname__ = f"{name}.{code_fingerprint(function.__module__)[:16]}"
    with suppress(RuntimeError):  # With no writable folder, each process compiles for itself.
        compiled.enable_caching()
    function.__qualname__ = name
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """A helper of a hot loop: a real call would count references to each array passed."""
    return cast(Function, numba.njit(inline="always", error_model="numpy")(function))


def borrowing(function: Function) -> Function:
    """A larger helper that allocates nothing, and so need not count references at all."""
    options: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
    return cast(Function, numba.njit(**options)(function))
