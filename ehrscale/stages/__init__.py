"""The stages of a run as Dask graphs. A task takes one partition and returns metadata."""
