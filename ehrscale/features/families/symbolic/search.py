"""Choosing shapelets from histograms of class by distance.

In tables a word is a text of the letters from `a` on. In kernels it is an array of levels from 0.
"""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ehrscale.features.families.series import positions_among
from ehrscale.kernels import shapelets as kernel
from ehrscale.kernels.jit import Array

_STRATEGIES = {"plain": kernel.PLAIN, "mc": kernel.MC, "lr": kernel.LR}
_FIRST_LETTER = ord("a")


def spelt(symbols: Array) -> str:
    """Write levels as letters.

    Args:
        symbols: Levels from 0 to 25.

    Returns:
        A letter for each, with `a` for the lowest.
    """
    return (symbols + _FIRST_LETTER).astype(np.uint8).tobytes().decode()


def symbols_of(words: Sequence[str] | pl.Series) -> tuple[Array, Array]:
    """Read letters as levels.

    Args:
        words: Texts of lower-case letters.

    Returns:
        `edges` and `symbols`. Word i is `symbols[edges[i]:edges[i + 1]]`.
    """
    edges = np.append(0, np.cumsum([len(word) for word in words], dtype=np.int64))
    return edges, np.frombuffer("".join(words).encode(), np.uint8) - np.uint8(_FIRST_LETTER)


def for_kernel(
    table: pl.DataFrame, codes: pl.Series, alphabet: int, *, sliding: bool
) -> tuple[kernel.Shapelets, pl.DataFrame]:
    """Lay out the shapelets of one alphabet for the kernels.

    Args:
        table: Rows with `code`, `alphabet` and `shapelet`.
        codes: The codes of a history. The shapelets of other codes are left out.
        alphabet: The alphabet's size.
        sliding: Whether a distance is to the nearest window of a word, or else to all of it.

    Returns:
        The shapelets, and their rows of `table` in the same order.
    """
    rows = (
        table.with_columns(position=positions_among(table["code"], codes))
        .filter(pl.col("position") >= 0, alphabet=alphabet)
        .sort("position", maintain_order=True)
    )
    by_code = np.searchsorted(rows["position"].to_numpy(), np.arange(len(codes) + 1))
    edges, symbols = symbols_of(rows["shapelet"])
    return kernel.Shapelets(by_code, edges, symbols, alphabet, sliding), rows


def with_histogram_ranges(candidates: pl.DataFrame, *, sliding: bool) -> pl.DataFrame:
    """Give each candidate a histogram, with a bin for every distance that it can have.

    Args:
        candidates: Rows with `shapelet`, and the length of its code's `longest` word.
        sliding: Whether a distance is to a window of a word, and so at most the shapelet's size.

    Returns:
        The rows with each shapelet's `size`, and the `start` and `stop` of its histogram when all
        lie end to end.
    """
    size = pl.col("shapelet").str.len_bytes().cast(pl.Int64)
    greatest_distance = size if sliding else pl.max_horizontal(size, "longest")
    width = greatest_distance + 1
    return candidates.with_columns(size=size, start=width.cum_sum() - width, stop=width.cum_sum())


def choose(
    candidates: pl.DataFrame, counts: Array, class_sizes: Array, strategy: str, keep: int
) -> pl.DataFrame:
    """Rank each code's candidates by information gain. Ties go to the wider margin.

    Args:
        candidates: As `with_histogram_ranges` returns them.
        counts: Their histograms end to end, as bins by classes.
        class_sizes: The numbers of negative and positive training rows, with a series or not.
        strategy: What a missing series counts as: `lr`, `plain` or `mc`.
        keep: The most shapelets for one code.

    Returns:
        The best rows, with their `rank` from 0, and the `gain`, `margin`, `threshold` and `fill`
        of `kernels.shapelets.best_splits`. For the report, `gain_plain` and `gain_lr` are the
        code's best gains under those strategies.
    """
    edges = np.append(0, candidates["stop"])
    sizes = candidates["size"].to_numpy(writable=True)
    splits = {
        name: kernel.best_splits(counts, edges, sizes, class_sizes, _STRATEGIES[name])
        for name in {strategy, "plain", "lr"}
    }
    gain, margin, threshold, fill = splits[strategy].T
    scored = candidates.with_columns(
        gain=gain,
        margin=margin,
        threshold=threshold,
        fill=fill,
        gain_plain=splits["plain"][:, 0],
        gain_lr=splits["lr"][:, 0],
    ).with_columns(pl.col("gain_plain", "gain_lr").max().over("code"))
    # Gains that differ only by rounding count as tied.
    shortfall = (pl.col("gain").max().over("code") - pl.col("gain")) // kernel.EQUAL_GAINS
    ranked = scored.sort("code", shortfall, -pl.col("margin"), "size", "shapelet", "alphabet")
    ranked = ranked.with_columns(rank=pl.int_range(pl.len()).over("code"))
    return ranked.filter(pl.col("rank") < keep).drop("start", "stop", "longest", "size")
