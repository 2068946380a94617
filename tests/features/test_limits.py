"""Families at the edges of their options, and the blocks that they refuse."""

import polars as pl
import pytest

import ehrscale
from ehrscale.core.errors import SpecError
from ehrscale.features.families.discretisers import Discretiser
from ehrscale.features.wording import column_in_words
from tests.support import day

STEPS = {"lookback": "2d", "step": "1d"}


@pytest.fixture
def twelve(project):
    """Each subject has one value of its own."""
    project.events(*[(subject, day(1), "K", subject) for subject in range(12)])
    project.labels(*[(subject, day(2), "train", subject > 5) for subject in range(12)])
    return project


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ({"kind": "patterns", "max_length": 1}, "compares a pattern with a longer one"),
        ({"kind": "symbolic", "discretiser": "quantiles"}, "Set `scope: code`"),
        ({"kind": "weighted", "per_day": True, "bins": "36h"}, "a last bin of whole days"),
        ({"kind": "weighted", "weights": {"1h": 1}}, "every bin has the weight 0"),
        (
            {"kind": "weighted", "weights": "learned", "granularity": "type", "types": {"a": "L*"}},
            r"features\.w\.types\.a.*L\*",
        ),
    ],
)
def test_options_that_cannot_work(twelve, block, cause):
    with pytest.raises(SpecError, match=cause):
        twelve.run(block)


def test_descendants_need_a_hierarchy(twelve):
    cohort = {"kind": "outcome", "index": "K", "horizon": "1d", "follow_up": "complete"}
    cohort["outcome"] = {"codes": "K", "descendants": True}
    with pytest.raises(SpecError, match="descendants: the source has no hierarchy"):
        twelve.run_spec(twelve.pipeline() | {"cohort": cohort})


def test_only_bins_make_arrays(twelve):
    features = twelve.run({"kind": "weighted"}).features
    with pytest.raises(SpecError, match="'w' has no bins"):
        features.arrays("w")


def test_facts_keep_their_texts_beside_a_group(project):
    rows = ["1,,sex,F", "2,,sex,M", "1,,smoker,", "2,,vaper,"]
    project.write("events/a.csv", "\n".join(["subject_id,time,code,text_value", *rows]))
    project.labels((1, day(2)), (2, day(2)))
    block = {"kind": "demographics", "codes": "sex", "groups": {"nicotine": ["smoker", "vaper"]}}
    table = project.table(block, table={"static": True})
    assert table["w/sex//F/present"] == [1, 0]
    assert table["w/sex//M/present"] == [0, 1]
    assert table["w/nicotine/present"] == [1, 1]


def values(**by_code):
    rows = [(code, *step) for code, series in by_code.items() for step in enumerate(series)]
    return pl.DataFrame(rows, ["code", "step", "value"], orient="row").cast({"value": pl.Float32})


def test_an_expert_cuts_only_the_codes_that_are_named():
    expert = Discretiser(method="expert", cuts={"K": [4]})
    assert expert.fit(values(K=[3, 5], Na=[130, 140])).rows() == [("K", [4])]


def test_ucpd_does_not_cut_constants():
    cuts = Discretiser(method="ucpd").fit(values(K=[4] * 10, Na=[140] * 10))
    assert cuts.rows() == [("K", []), ("Na", [])]


def test_ucpd_needs_codes_that_are_measured_together():
    with pytest.raises(SpecError, match="all 2 codes have a value, and training has 3"):
        Discretiser(method="ucpd").fit(values(K=range(20), Na=range(3)))


def test_many_levels_are_numbered(twelve):
    block = {"kind": "intervals", **STEPS, "support": 0.1, "max_length": 1}
    twelve.run(block | {"discretiser": {"method": "quantiles", "levels": 6}})
    names = twelve.store.learned("p", "w")["items"]["name"].to_list()
    assert names == [f"level {number} of 6" for number in range(1, 7)]


def test_too_many_intervals_to_extend(project):
    project.events(*[(s, day(1), f"C{number}") for s in (1, 2) for number in range(3200)])
    project.labels((1, day(2), "train", True), (2, day(2), "train", False))
    with pytest.raises(SpecError, match="3,200 patterns of intervals are too many"):
        project.run({"kind": "intervals", **STEPS})


def test_too_many_items_for_bitmaps(project):
    project.events(*[(0, day(1), f"C{number}") for number in range(2500)])
    project.labels(*[(subject, day(2), "train", subject == 0) for subject in range(30_000)])
    with pytest.raises(SpecError, match=r"2,500 frequent items need 0\.6 GB of bitmaps"):
        project.run({"kind": "patterns", "lookback": "64h", "step": "1h"})


def test_the_length_of_a_series_in_words():
    column = {"code": "K", "description": None, "window": "90d", "aggregation": "length"}
    words = column_in_words(ehrscale.Symbolic(method="length"), column)
    assert words == "K: number of measurements"


def test_a_family_learns_nothing_by_default():
    family = ehrscale.Windowed()
    assert not family.learns
    assert family.fit(None) == {}
