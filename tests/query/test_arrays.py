import numpy as np
import pytest

from ehrscale.core.errors import SpecError
from tests.support import day

BLOCK = {"kind": "windowed", "lookback": "4d", "step": "1d", "aggregations": ["count", "mean"]}
NAN = np.nan


@pytest.fixture
def features(project):
    crowd = [(i, day(4), "A", i) for i in range(1, 101)]
    project.events((0, day(2), "A", 0), (0, day(4), "A", 7), (0, day(1), "B", 3), *crowd)
    project.labels(*[(i, day(4), "train", i % 2 == 0) for i in range(101)])
    blocks = {"w": BLOCK, "nested": {"kind": "windowed"}}
    return project.run(features=blocks, partitions=4).features


def only(features, *arguments, **options):
    arrays = features.select(subjects=0).arrays("w", *arguments, **options)
    assert (arrays.bins, arrays.codes) == (["3d-4d", "2d-3d", "1d-2d", "0-1d"], ["A", "B"])
    (batch,) = arrays.batches()
    assert batch.mask[0].T.tolist() == [[False, True, False, True], [True, False, False, False]]
    return batch.values[0].T


def test_values_mask_and_carry_forward(features):
    np.testing.assert_equal(only(features, "mean"), [[NAN, 0, NAN, 7], [3, NAN, NAN, NAN]])
    carried = only(features, "mean", carry_forward=True)
    np.testing.assert_equal(carried, [[NAN, 0, 0, 7], [3, 3, 3, 3]])
    np.testing.assert_equal(only(features, "count"), [[0, 1, 0, 1], [1, 0, 0, 0]])


def test_shuffled_shards_hold_every_row_once_with_its_key_and_label(features):
    arrays = features.select(subjects=range(1, 101)).arrays("w", "mean")

    def epoch(seed, shard=0, shards=1):
        ids = []
        for batch in arrays.batches(16, seed=seed, shard=shard, shards=shards):
            assert batch.values[:, -1, 0].tolist() == batch.rows["subject_id"].to_list()
            assert batch.rows["label"].equals(batch.rows["subject_id"] % 2 == 0)
            ids += batch.rows["subject_id"].to_list()
        return ids

    shards = [epoch(1, shard, 3) for shard in range(3)]
    assert sorted(map(len, shards)) == [33, 33, 34]
    assert sorted(i for shard in shards for i in shard) == list(range(1, 101))
    assert epoch(1) == epoch(1) != epoch(2) != epoch(None)


def test_mistakes(features):
    with pytest.raises(SpecError, match="has no bins"):
        features.arrays("nested")
    with pytest.raises(SpecError, match="count, mean"):
        features.arrays("w")
    with pytest.raises(SpecError, match="true 0"):
        features.arrays("w", "count", carry_forward=True)
    with pytest.raises(SpecError, match="shard"):
        features.arrays("w", "mean").batches(shard=2, shards=2)
