"""The Python API: `Store` reads versions, and `run`, `compare` and `submit` make them.

The command line is a thin layer over it. The examples in docstrings assume `import ehrscale`,
`import polars as pl`, and the store that `ehrscale demo` makes.
"""
