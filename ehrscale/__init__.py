"""Versioned, leak-free features and models from health records, on Dask."""

import lazy_loader

# Names load on first use, so that `ehrscale --help` imports nothing heavy.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
