"""Subject ids: their type, their hash, and the partitions and draws that follow from the hash.

An integer is canonical if it is written as Python would print it: `7` is, and `007` is not.
"""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from ehrscale.core.arrays import to_numpy_filled
from ehrscale.kernels.hashing import hash_integers, hash_texts, top_bits_of_hashes
from ehrscale.kernels.jit import Array
from ehrscale.kernels.runs import run_positions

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
        runs = ids.rle().struct.unnest()  # A subject's rows mostly stand together.
        loose = loose_ids(runs["value"])
        numbers = _as_integers(loose)
        hashes = hash_integers(numbers.fill_null(0).to_numpy(writable=True))
        hashes[numbers.is_null().to_numpy()] = _hashes_of_texts(loose.filter(numbers.is_null()))
        hashes = np.repeat(hashes, runs["len"].to_numpy())
    if seed is None:
        return hashes
    return hash_integers((hashes ^ hash_integers(np.array([seed]))).view(np.int64))


def exact_hashes(ids: pl.Series) -> Array:
    """Turn ids of any kind into numbers, so that `007` and `7` stay apart.

    Args:
        ids: Integers or text.

    Returns:
        A uint64 for each: a canonical integer as it is, and any other id's hash. A null gives 0.
    """
    numbers = _as_integers(ids)
    hashes: Array = numbers.fill_null(0).to_numpy(writable=True).view(np.uint64)
    is_text = numbers.is_null() & ids.is_not_null()
    if is_text.any():
        hashes[is_text.to_numpy()] = _hashes_of_texts(ids.filter(is_text).cast(pl.String))
    return hashes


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


def row_keys(rows: pl.DataFrame) -> Array:
    """Hash prediction rows, whichever other rows there are.

    Args:
        rows: With `subject_id` and `prediction_time`.

    Returns:
        A uint64 for each.
    """
    times = to_numpy_filled(rows["prediction_time"], 0).copy()
    return np.asarray(subject_hashes(rows["subject_id"]) ^ hash_integers(times))


def row_draws(keys: Array, seed: int) -> Array:
    """Draw a random number for each row.

    Args:
        keys: From `row_keys`.
        seed: Another seed gives independent draws.

    Returns:
        Numbers from 0 to 1.
    """
    return hash_integers((keys ^ np.uint64(seed + 1)).view(np.int64)) / 2.0**64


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
    return buckets_of_hashes(subject_hashes(ids))


def buckets_of_hashes(hashes: Array) -> Array:
    """Find the bucket that each hash falls in.

    Args:
        hashes: From `subject_hashes`.

    Returns:
        A uint16 for each.
    """
    return (hashes >> np.uint64(64 - BUCKET_BITS)).astype(np.uint16)


def buckets_spanned(ids: pl.Series) -> range:
    """Find the run of buckets in which some subjects lie.

    Args:
        ids: At least one, in order of their hash.

    Returns:
        The buckets from that of the first to that of the last.
    """
    first, last = subject_buckets(ids.gather([0, -1])).tolist()
    return range(first, last + 1)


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


@dataclass(frozen=True)
class Subjects:
    """A choice of subjects by their hash, such as those of one task.

    Attributes:
        buckets: Theirs.
        hashes: If given, only these are chosen. They ascend, and lie in `buckets`.
    """

    buckets: range
    hashes: Array | None = None

    @classmethod
    def shared_out(cls, count: int) -> list[Subjects]:
        """Divide all subjects into partitions.

        Args:
            count: How many: a power of two.

        Returns:
            The subjects of each.
        """
        return [cls(partition_buckets(number, count)) for number in range(count)]

    @classmethod
    def single(cls, subject_hash: np.uint64) -> Subjects:
        """Choose one subject.

        Args:
            subject_hash: From `subject_hashes`.

        Returns:
            The choice.
        """
        hashes = np.array([subject_hash])
        bucket = int(buckets_of_hashes(hashes)[0])
        return cls(range(bucket, bucket + 1), hashes)

    def only(self, hashes: Array) -> Subjects:
        """Choose single subjects among those of these buckets.

        Args:
            hashes: In any order, and perhaps repeated.

        Returns:
            The narrower choice.
        """
        distinct = np.unique(hashes)
        return Subjects(self.buckets, distinct[Subjects(self.buckets).among(distinct)])

    def among(self, hashes: Array) -> Array:
        """Find the chosen subjects in a sorted list.

        Args:
            hashes: Ascending. One may be repeated, as for each of a subject's rows.

        Returns:
            The positions of those that are chosen, ascending.
        """
        if self.hashes is None:
            lowest = np.uint64(self.buckets.start << (64 - BUCKET_BITS))
            highest = np.uint64((self.buckets.stop << (64 - BUCKET_BITS)) - 1)
            return np.arange(hashes.searchsorted(lowest), hashes.searchsorted(highest, "right"))
        starts = hashes.searchsorted(self.hashes)
        lengths = hashes.searchsorted(self.hashes, "right") - starts
        return run_positions(starts, lengths).astype(np.int64)


def power_of_two(at_least: float) -> int:
    """Round a number of partitions up to a power of two, but not past the number of buckets.

    Args:
        at_least: Any number.

    Returns:
        At least 1.
    """
    return min(1 << (max(math.ceil(at_least), 1) - 1).bit_length(), BUCKETS)


def _hashes_of_texts(texts: pl.Series) -> Array:
    utf8 = np.frombuffer(texts.str.join("").item().encode(), np.uint8)
    return hash_texts(utf8, np.cumsum(texts.str.len_bytes().to_numpy(), dtype=np.int64))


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
