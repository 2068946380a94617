"""The least that reading many small files can cost: join their bytes, and split them once."""

import sys
from pathlib import Path

import polars as pl

header = b""
bodies = []
for path in sorted(Path(sys.argv[1]).iterdir()):
    header, _, body = path.read_bytes().partition(b"\n")
    bodies.append(body)
cells = pl.read_csv(b"".join([header, b"\n", *bodies]), separator="|", infer_schema=False)
print(len(cells))
