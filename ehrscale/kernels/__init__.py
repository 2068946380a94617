"""Serial numba loops over plain arrays. They know nothing of Arrow, Dask or files.

Numba's disk cache does not notice a change to a helper in another file. After one, touch
the files that call it.
"""
