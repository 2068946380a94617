"""Trend fitting on set a of PhysioNet 2012, against the paper's loop over SciPy's Nelder-Mead.

    python benchmarks/trends.py DIR [SERIES]

Both fit the same random series on one thread: the values of 2-hour windows, and the windows'
means. Only series of four or more unequal points count, since shorter ones need no search.
"""

import sys
import time
from pathlib import Path
from zipfile import ZipFile

import numba
import numpy as np
import polars as pl
from common import machine

from ehrscale.kernels.trends import SHAPES, fit_shapes, make_scratch

sys.path.append(str(Path(__file__).parents[1]))
from tests.reference.trends import FORMULAS, guess, nelder_mead

SERIES = int(sys.argv[2]) if sys.argv[2:] else 1000
TOLERANCE = 1e-6


def read_series(folder: str) -> dict[str, pl.DataFrame]:
    with ZipFile(Path(folder) / "set-a.zip") as archive:
        files = [archive.read(name) for name in sorted(archive.namelist()) if name.endswith(".txt")]
    rows = pl.concat(
        pl.read_csv(file, schema_overrides={"Value": pl.Float64}).with_columns(stay=number)
        for number, file in enumerate(files)
    )
    hour = pl.col("Time").str.slice(0, 2).cast(pl.Int64)
    windows = rows.group_by("stay", "Parameter", window=hour // 2, maintain_order=True).agg("Value")
    own = {
        "local": windows.select(t=pl.int_ranges(pl.col("Value").list.len()), y="Value"),
        "global": windows.group_by("stay", "Parameter", maintain_order=True)
        .agg(t=pl.col("window") - pl.col("window").min(), y=pl.col("Value").list.mean())
        .select("t", "y"),
    }
    y = pl.col("y").list
    return {
        name: table.filter(y.len() >= 4, y.max() - y.min() > 1e-9).sample(SERIES, seed=0)
        for name, table in own.items()
    }


@numba.njit
def fit_all(t, y, edges, allowed, scratch):
    fits = np.empty((len(edges) - 1, 6, 4))
    for n in range(len(fits)):
        own = slice(edges[n], edges[n + 1])
        fit_shapes(t[own], y[own], allowed, *scratch, fits[n])
    return fits[:, :, 0]


def main() -> None:
    print(machine())
    for name, table in read_series(sys.argv[1]).items():
        t, y = (table[column].explode().to_numpy().copy() for column in "ty")
        edges = np.append(0, table["y"].list.len().cast(pl.Int64).cum_sum())
        given = t, y, edges, np.ones(6, np.bool_), make_scratch(1000)
        fit_all(*given)  # Compiles it.
        started = time.perf_counter()
        for _ in range(20):
            errors = fit_all(*given)
        ours = (time.perf_counter() - started) / 20
        series = list(zip(np.split(t, edges[1:-1]), np.split(y, edges[1:-1]), strict=True))
        started = time.perf_counter()
        rival = [[nelder_mead(i, *own, guess(i, *own)) for i in FORMULAS] for own in series]
        theirs = time.perf_counter() - started
        excess = (errors[:, 2:] - rival) / errors[:, :1]
        print(
            f"{name}, {len(t) / SERIES:.0f} points a series: {1e6 * ours / SERIES:.1f} µs against "
            f"{1e3 * theirs / SERIES:.1f} ms, {theirs / ours:,.0f} times"
        )
        for shape, own in zip(SHAPES[2:], excess.T, strict=True):
            print(
                f"  {shape}: worse in {(own > TOLERANCE).sum()} (at most {own.max():.1e} of the "
                f"total), better in {(own < -TOLERANCE).sum()}"
            )


if __name__ == "__main__":
    main()
