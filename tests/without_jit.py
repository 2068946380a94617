"""A pytest plugin that lets kernels run as plain Python, for `make coverage`."""

import numpy as np
from numba.cpython.unsafe import numbers

from ehrscale.kernels import bits, tallies


class Record(np.record):
    """Numba reads a field called `sum` as that field, where NumPy would give its method."""

    def __getattribute__(self, name):
        if name in tallies._STATE.names:
            return self[name]
        return super().__getattribute__(name)

    def __setattr__(self, name, value):
        self[name] = value


tallies._STATE = np.dtype((Record, tallies._STATE))

# Only numba can call these two. Kernels import them lazily, and so get these.
bits.count_ones = lambda word: int(word).bit_count()
numbers.trailing_zeros = lambda word: (int(word) & -int(word)).bit_length() - 1
