"""Serial numba loops over plain arrays. They know nothing of Arrow, Dask or files.

A kernel calls helpers of its own file only: numba's disk cache does not notice
a change in another file.
"""
