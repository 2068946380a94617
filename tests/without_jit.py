"""A pytest plugin that lets kernels run as plain Python, for `make coverage`."""

import numpy as np

from ehrscale.kernels import bits, cells, windows

# Only numba can call these two, and only numba reads a structured array's fields as attributes.
bits.count_ones = lambda word: int(word).bit_count()
cells.trailing_zeros = lambda word: (int(word) & -int(word)).bit_length() - 1
windows._STATE = np.dtype((np.record, windows._STATE))
