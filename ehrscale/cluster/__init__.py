"""Where Dask graphs run: threads in this process, or a scheduler and its workers."""
