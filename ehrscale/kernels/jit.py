"""The ways in which kernels are compiled. Numba is imported only when one is first called."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from threading import RLock
from typing import Any, cast

from numpy.typing import NDArray
lazy import numba

from ehrscale.core.source_code import code_fingerprint

Array = NDArray[Any]

_lock = RLock()


class _Deferred:
    """Stands for a compiled function, both to Python and to the kernels that call it."""

    def __init__(self, function: Any, options: dict[str, Any], *, is_cached: bool) -> None:
        update_wrapper(self, function)
        self._function = function
        self._options: dict[str, Any] = options | {"error_model": "numpy", "no_cfunc_wrapper": True}
        # This must describe the code as it was imported, whatever becomes of its file.
        self._fingerprint = code_fingerprint(function.__module__) if is_cached else None
        self._compiled: Any = None

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return (self._compiled or self._dispatcher())(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        """Numba asks a function that a kernel calls for its type, its options and its source."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dispatcher(), name)

    def __reduce__(self) -> str:
        return str(self._function.__name__)

    def _dispatcher(self) -> Any:
        with _lock:
            self._compiled = self._compiled or self._new_dispatcher()
        return self._compiled

    def _new_dispatcher(self) -> Any:
        function = self._function
        # Numba would find the placeholders of lazy imports among the function's globals.
        for name in function.__code__.co_names:
            getattr(sys.modules[function.__module__], name, None)
        compiled = numba.njit(**self._options)(function)
        if self._fingerprint and compiled is not function:
            # Numba names its cache after the function, and notices no edit in another file.
            name = function.__qualname__
            function.__qualname__ = f"{name}.{self._fingerprint[:16]}"
            with suppress(RuntimeError):  # With no writable folder, each process compiles anew.
                compiled.enable_caching()
            function.__qualname__ = name
        return compiled


def _deferred[FunctionT](
    function: FunctionT, *, is_cached: bool = False, **options: Any
) -> FunctionT:
    if os.environ.get("NUMBA_DISABLE_JIT") == "1":
        return function
    return cast(FunctionT, _Deferred(function, options, is_cached=is_cached))


def kernel[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Compile a function on its first call, and cache it on disk.

    Args:
        function: Plain loops over arrays, in which a division by zero gives infinity or NaN.

    Returns:
        The compiled function. It releases the GIL, so Dask's threads run side by side.
    """
    return _deferred(function, is_cached=True, nogil=True)


def inlined[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Paste a small helper of a hot loop into its callers.

    A real call would count references to each array passed.

    Args:
        function: The helper.

    Returns:
        A function for kernels to call.
    """
    return _deferred(function, inline="always")


def borrowing[FunctionT: Callable[..., Any]](function: FunctionT) -> FunctionT:
    """Compile a larger helper of a hot loop with no counting of references.

    Args:
        function: The helper. It must allocate nothing.

    Returns:
        A function for kernels to call.
    """
    return _deferred(function, _nrt=False, no_cpython_wrapper=True)
