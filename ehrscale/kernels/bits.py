"""The processor's own count of bits, which numba does not offer."""

from collections.abc import Callable
from typing import Any, cast

lazy from numba import types
lazy from numba.extending import intrinsic


def _count_ones(context: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit


# The number of set bits in a uint64. Only a kernel can call it.
count_ones = cast("Callable[[Any], int]", intrinsic(_count_ones))
