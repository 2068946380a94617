"""The processor's own count of bits, which numba does not offer."""

from collections.abc import Callable
from typing import Any, cast

from numba import types
from numba.extending import intrinsic


def _count_ones(context: Any, word: Any) -> Any:
    return types.int64(types.uint64), lambda _, builder, __, arguments: builder.ctpop(arguments[0])


count_ones = cast("Callable[[Any], int]", intrinsic(_count_ones))
