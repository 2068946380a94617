"""Choosing shapelets from histograms of class by distance."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ehrscale.features.families.series import places_of
from ehrscale.kernels import shapelets as kernel
from ehrscale.kernels.jit import Array

STRATEGIES = {"plain": kernel.PLAIN, "mc": kernel.MC, "lr": kernel.LR}
_A = ord("a")


def spelt(symbols: Array) -> str:
    return (symbols + _A).astype(np.uint8).tobytes().decode()


def symbols_of(words: Sequence[str] | pl.Series) -> tuple[Array, Array]:
    """Words end to end, with their edges."""
    edges = np.append(0, np.cumsum([len(word) for word in words], dtype=np.int64))
    return edges, np.frombuffer("".join(words).encode(), np.uint8) - np.uint8(_A)


def for_kernel(
    table: pl.DataFrame, codes: pl.Series, alphabet: int, *, sliding: bool
) -> tuple[kernel.Shapelets, pl.DataFrame]:
    """The table's shapelets of one alphabet and these codes, and their rows in that order."""
    own = table.with_columns(number=places_of(table["code"], codes))
    own = own.filter(pl.col("number") >= 0, alphabet=alphabet).sort("number", maintain_order=True)
    by_code = np.searchsorted(own["number"].to_numpy(), np.arange(len(codes) + 1))
    return kernel.Shapelets(by_code, *symbols_of(own["shapelet"]), alphabet, sliding), own


def with_places(candidates: pl.DataFrame, *, sliding: bool) -> pl.DataFrame:
    """Where each one's histogram starts and stops, among those of all."""
    size = pl.col("shapelet").str.len_bytes().cast(pl.Int64)
    width = (size if sliding else pl.max_horizontal(size, "longest")) + 1
    return candidates.with_columns(size=size, start=width.cum_sum() - width, stop=width.cum_sum())


def choose(
    candidates: pl.DataFrame, counts: Array, totals: Array, strategy: str, keep: int
) -> pl.DataFrame:
    """Each code's best, with `rank`, and its best gain under `plain` and under `lr`."""
    places, sizes = np.append(0, candidates["stop"]), candidates["size"].to_numpy(writable=True)
    found = {
        name: kernel.best_splits(counts, places, sizes, totals, STRATEGIES[name])
        for name in {strategy, "plain", "lr"}
    }
    scored = candidates.with_columns(
        **dict(zip(["gain", "margin", "threshold", "fill"], found[strategy].T, strict=True)),
        **{f"gain_{name}": found[name][:, 0] for name in ("plain", "lr")},
    ).with_columns(pl.col("gain_plain", "gain_lr").max().over("code"))
    level = (pl.col("gain").max().over("code") - pl.col("gain")) // kernel.EQUAL_GAINS
    ranked = scored.sort("code", level, -pl.col("margin"), "size", "shapelet", "alphabet")
    ranked = ranked.with_columns(rank=pl.int_range(pl.len()).over("code"))
    return ranked.filter(pl.col("rank") < keep).drop("start", "stop", "longest", "size")
