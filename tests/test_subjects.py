import numpy as np
import polars as pl

from ehrscale.core.subjects import subject_hashes
from ehrscale.kernels.hashing import hash_integers


def test_integers_hash_as_the_published_splitmix64_sequence():
    assert subject_hashes(pl.Series([0, 1234567])).tolist() == [
        0xE220A8397B1DCDAF,
        6457827717110365317,
    ]


def test_text_goes_through_the_published_fnv1a_first():
    fnv = np.array([0xAF63DC4C8601EC8C, 0x85944171F73967E8], np.uint64).view(np.int64)
    assert subject_hashes(pl.Series(["a", "foobar"])).tolist() == hash_integers(fnv).tolist()


def test_spellings_of_one_number_share_a_hash():
    hashes = subject_hashes(pl.Series(["7", "007", "7.0", "x7"])).tolist()
    assert hashes[:3] == subject_hashes(pl.Series([7, 7, 7])).tolist()
    assert hashes[3] != hashes[0]
