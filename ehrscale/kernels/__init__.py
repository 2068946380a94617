"""Serial numba loops over plain arrays. They know nothing of Arrow, Dask or files."""
