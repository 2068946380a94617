"""Subject ids: their type, their hash, and what the hash decides."""

import numpy as np
import polars as pl

from ehrscale.kernels.hashing import hash_integers, hash_texts, top_bits_of_hashes
from ehrscale.kernels.jit import Array

# A bucket is the top bits of the hash, and a partition is a run of buckets.
BUCKET_BITS = 16
BUCKETS = 1 << BUCKET_BITS


def as_integers(ids: pl.Series) -> pl.Series:
    """Each id as an integer, or null unless it is written canonically (`007` is not)."""
    if ids.dtype.is_integer():
        return ids.cast(pl.Int64, strict=False)
    text = ids.cast(pl.String)
    numbers = text.cast(pl.Int64, strict=False)
    least = text.min()
    if isinstance(least, str) and least >= "1":  # None starts with a zero or a sign.
        return numbers
    canonical = numbers.cast(pl.String) == text
    return pl.select(pl.when(canonical).then(numbers)).to_series().alias(ids.name)


def typed_ids(ids: pl.Series) -> pl.Series:
    """Integers if every id is a canonical integer, else text."""
    numbers = as_integers(ids)
    return numbers if numbers.null_count() == ids.null_count() else ids.cast(pl.String)


def ids_like(ids: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Ids in the events' type, with null for those that cannot have it."""
    return as_integers(ids) if dtype == pl.Int64 else ids.cast(pl.String)


def loose_ids(ids: pl.Series) -> pl.Series:
    """Ids as text, without the leading zeros and the `.0` that spreadsheets add or lose."""
    return ids.cast(pl.String).str.replace(r"^0*([0-9]+)(?:\.0+)?$", "$1")


def subject_hashes(ids: pl.Series, seed: int | None = None) -> Array:
    """The 64-bit hash of each id. A seed gives an independent one.

    It is taken of the loose id. So it is the same for 7 and "7", whatever type the other
    ids give the column, and a label for "007" meets the events of 7 and can be reported.
    """
    if ids.dtype == pl.Int64:
        hashes = hash_integers(ids.to_numpy(writable=True))
    else:
        loose = loose_ids(ids)
        numbers = as_integers(loose)
        hashes = hash_integers(numbers.fill_null(0).to_numpy(writable=True))
        texts = loose.filter(numbers.is_null())
        utf8 = np.frombuffer(texts.str.join("").item().encode(), np.uint8)
        ends = np.cumsum(texts.str.len_bytes().to_numpy(), dtype=np.int64)
        hashes[numbers.is_null().to_numpy()] = hash_texts(utf8, ends)
    if seed is None:
        return hashes
    return hash_integers((hashes ^ hash_integers(np.array([seed]))).view(np.int64))


def subject_draws(ids: pl.Series, seed: int) -> Array:
    """One uniform number in [0, 1) per subject, whatever other subjects there are."""
    draws: Array = (subject_hashes(ids, seed) >> np.uint64(11)) / 2.0**53
    return draws


def group_keys(rows: pl.DataFrame, group_by: str | None) -> pl.Series:
    """What keeps rows together in a draw: their group, or with none their subject."""
    ids = rows["subject_id"]
    return rows[group_by].fill_null(ids.cast(pl.String)) if group_by else ids


def subject_buckets(ids: pl.Series) -> Array:
    if ids.dtype == pl.Int64:  # In one pass, since ingest asks this of every event.
        numbers = ids.to_numpy()
        numbers.setflags(write=False)
        return top_bits_of_hashes(numbers, BUCKET_BITS)
    return (subject_hashes(ids) >> np.uint64(64 - BUCKET_BITS)).astype(np.uint16)


def subject_partitions(ids: pl.Series, partitions: int) -> Array:
    return subject_buckets(ids).astype(np.int64) // (BUCKETS // partitions)


def partition_buckets(partition: int, partitions: int) -> range:
    width = BUCKETS // partitions
    return range(partition * width, (partition + 1) * width)
