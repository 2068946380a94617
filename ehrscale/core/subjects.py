"""Subject ids: their type, their hash, and the partitions and draws that follow from the hash.

An integer is canonical if it is written as Python would print it: `7` is, and `007` is not.
"""

import numpy as np
import polars as pl

from ehrscale.kernels.hashing import hash_integers, hash_texts, top_bits_of_hashes
from ehrscale.kernels.jit import Array

# A bucket is the top bits of the hash, and a partition is a run of buckets.
BUCKET_BITS = 16
BUCKETS = 1 << BUCKET_BITS


def typed_ids(ids: pl.Series) -> pl.Series:
    """Choose the type of a column of ids, so that none loses its spelling.

    Args:
        ids: Integers or text.

    Returns:
        Int64 if every id is a canonical integer, and otherwise text.
    """
    numbers = _as_integers(ids)
    return numbers if numbers.null_count() == ids.null_count() else ids.cast(pl.String)


def ids_like(ids: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Convert ids to the type of the ids that they are to be compared with.

    Args:
        ids: Integers or text.
        dtype: `pl.Int64` or `pl.String`.

    Returns:
        The ids. Where an integer is wanted, one that is not canonical becomes null.
    """
    return _as_integers(ids) if dtype == pl.Int64 else ids.cast(pl.String)


def loose_ids(ids: pl.Series) -> pl.Series:
    """Remove the differences of spelling that spreadsheets cause.

    Args:
        ids: Integers or text.

    Returns:
        The ids as text. Those that are numbers have no leading zeros and no `.0`.
    """
    return ids.cast(pl.String).str.replace(r"^0*([0-9]+)(?:\.0+)?$", "$1")


def subject_hashes(ids: pl.Series, seed: int | None = None) -> Array:
    """Hash ids, alike on every machine and in every release.

    The hash is that of the loose id. So it does not depend on the column's type, and a label for
    "007" lands in the same partition as the events of 7, where the mismatch can be reported.

    Args:
        ids: Integers or text.
        seed: Each seed gives an independent hash. None gives the one that decides partitions.

    Returns:
        A uint64 for each id.
    """
    if ids.dtype == pl.Int64:
        # Numba compiles a kernel once more for read-only arrays, so it always gets one sort.
        hashes = hash_integers(ids.to_numpy(writable=True))
    else:
        loose = loose_ids(ids)
        numbers = _as_integers(loose)
        hashes = hash_integers(numbers.fill_null(0).to_numpy(writable=True))
        texts = loose.filter(numbers.is_null())
        utf8 = np.frombuffer(texts.str.join("").item().encode(), np.uint8)
        ends = np.cumsum(texts.str.len_bytes().to_numpy(), dtype=np.int64)
        hashes[numbers.is_null().to_numpy()] = hash_texts(utf8, ends)
    if seed is None:
        return hashes
    return hash_integers((hashes ^ hash_integers(np.array([seed]))).view(np.int64))


def subject_draws(ids: pl.Series, seed: int) -> Array:
    """Draw a random number for each subject, whichever other subjects there are.

    Args:
        ids: Equal ids get equal numbers.
        seed: Another seed gives independent draws.

    Returns:
        Uniform numbers in [0, 1).
    """
    # A float64 holds 53 bits exactly.
    draws: Array = (subject_hashes(ids, seed) >> np.uint64(11)) / 2.0**53
    return draws


def group_keys(rows: pl.DataFrame, group_by: str | None) -> pl.Series:
    """Say which rows must stay together when splits, folds or samples are drawn.

    Args:
        rows: Rows of a cohort.
        group_by: The column that names each row's group, if there are groups.

    Returns:
        Each row's group, or its subject's id where it has none.
    """
    ids = rows["subject_id"]
    return rows[group_by].fill_null(ids.cast(pl.String)) if group_by else ids


def subject_buckets(ids: pl.Series) -> Array:
    """Find each subject's bucket.

    Args:
        ids: Integers or text.

    Returns:
        A uint16 for each id.
    """
    if ids.dtype == pl.Int64:  # Ingest asks this of every event, so it has a kernel of its own.
        numbers = ids.to_numpy()
        numbers.setflags(write=False)  # It may be so already. One sort means one compilation.
        return top_bits_of_hashes(numbers, BUCKET_BITS)
    return (subject_hashes(ids) >> np.uint64(64 - BUCKET_BITS)).astype(np.uint16)


def subject_partitions(ids: pl.Series, partitions: int) -> Array:
    """Find each subject's partition.

    Args:
        ids: Integers or text.
        partitions: How many there are: a power of two.

    Returns:
        A number from 0 for each id.
    """
    return subject_buckets(ids).astype(np.int64) // (BUCKETS // partitions)


def partition_buckets(partition: int, partitions: int) -> range:
    """Find the buckets that a partition holds.

    Args:
        partition: Its number, from 0.
        partitions: How many there are: a power of two.

    Returns:
        A run of buckets. Doubling the partitions cuts each run in half.
    """
    width = BUCKETS // partitions
    return range(partition * width, (partition + 1) * width)


def _as_integers(ids: pl.Series) -> pl.Series:
    """Each id as an integer, or null unless it is canonical."""
    if ids.dtype.is_integer():
        return ids.cast(pl.Int64, strict=False)
    text = ids.cast(pl.String)
    numbers = text.cast(pl.Int64, strict=False)
    least = text.min()
    # In the order of text, +, - and 0 come before 1. So then no id starts with one of them.
    if isinstance(least, str) and least >= "1":
        return numbers
    is_canonical = numbers.cast(pl.String) == text
    return pl.select(pl.when(is_canonical).then(numbers)).to_series().alias(ids.name)
