"""Against the definitions of Zhao and Henriksson (2016), and scikit-learn's forest."""

from datetime import timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

import ehrscale
from ehrscale.kernels import growth
from ehrscale.kernels.hashing import hash_integers
from ehrscale.models import WeightedForest, forests
from tests.support import REPOSITORY, Project, day, windowed

EDGES = [1, 2, 3, 4, 5, 6, 7, 14, 21, 30, 60, 90]
BINNED = windowed(None, bins=[f"{edge}d" for edge in EDGES])


@pytest.fixture
def aged(project):
    project.events(*[(1, day(100 - age), "A") for age in (1, 1, 3, 10, 45, 90, 91)])
    project.labels((1, day(100) - timedelta(microseconds=1)))
    return lambda block: project.run(block).features.to_numpy()[0].tolist()


def test_bags(aged):
    assert aged({"kind": "weighted", "weights": "uniform"}) == [6]
    assert aged(BINNED) == [2, 0, 1, 0, 0, 0, 0, 1, 0, 0, 1, 1]
    assert aged({"kind": "weighted"}) == pytest.approx([2.432540])
    assert aged({"kind": "weighted", "per_day": True}) == pytest.approx([2.466667])


@pytest.mark.parametrize(
    ("options", "weight"),
    [
        ({"weights": "exponential", "half_life": "7d"}, lambda n: 0.5 ** ((n - 1) / 7)),
        ({"weights": "linear"}, lambda n: 1 - (n - 1) / 90),
        ({"weights": {"2d": 3, "2w": 0.5}}, lambda n: 3 if n <= 2 else 0.5 if n <= 14 else 0),
        ({"weights": lambda n: n**-0.5}, lambda n: n**-0.5),
    ],
)
def test_other_weights(aged, options, weight):
    assert aged({"kind": "weighted", **options}) == pytest.approx(
        [sum(map(weight, (1, 1, 3, 14, 60, 90)))]
    )


@given(
    st.lists(
        st.tuples(
            st.integers(1, 3), st.integers(-24, 2300), st.sampled_from("AB"), st.integers(0, 3000)
        )
    )
)
def test_random_histories(tmp_path_factory, events):
    project, events = (
        Project(tmp_path_factory.mktemp("weighted")),
        [*events, (1, 0, "A", 0), (1, 0, "B", 0)],
    )
    project.events(
        *[(s, day(100, -age), code, None, day(100, 500 - known)) for s, age, code, known in events]
        + [(1, day(1), c) for c in "AB"]
    )
    project.labels(*[(subject, day(100)) for subject in (1, 2, 3)])
    expected = np.zeros((3, 2))
    for subject, hours, code, known in events:
        if 0 <= hours < 90 * 24 and known >= 500:
            expected[subject - 1, "AB".index(code)] += 1 / min(e for e in EDGES if hours // 24 < e)
    actual = project.run({"kind": "weighted"}).features.to_numpy()
    assert actual == pytest.approx(expected[:, expected.any(axis=0)])


@pytest.mark.parametrize(
    ("granularity", "total"), [("all", 0.9), ("type", 0.65), ("time", 0.566667)]
)
def test_granularities(granularity, total):
    codes, bins = pl.Series(["DRUG//A", "DRUG//B", "DX//C"] * 2), pl.Series([1, 1, 1, 2, 2, 2])
    spec = ehrscale.Weighted(weights="learned", granularity=granularity)
    weights = spec.learned_weights(codes, bins, np.array([0.4, 0.2, 0.1, 0.1, 0, 0.2]))
    assert 2 * weights[0] + weights[3] == pytest.approx(total)
    assert spec.learned_weights(codes, bins, np.zeros(6)).tolist() == [1] * 6


@pytest.mark.parametrize(
    ("weights", "shares"),
    [([0.5, 0.3, 0.2, 0], [0.839286, 0.675, 0.485714, 0]), ([1e9, 3, 1, 0], [1, 0.75, 0.25, 0])],
)
def test_candidates_are_drawn_by_weight_without_replacement(weights, shares):
    urn, marks, counts = growth.make_urn(np.array(weights)), np.full(4, -1, "i4"), np.zeros(4)
    for mark, seed in enumerate(hash_integers(np.arange(20_000))):
        growth.draw_columns(urn, seed, mark, marks, drawn := np.empty(2, "u4"))
        counts[drawn] += 1
    assert counts / 20_000 == pytest.approx(shares, abs=0.012)


def test_diversity():
    stumps = {
        "sizes": [3] * 3,
        "left": [1, -1, -1] * 3,
        "right": [2, -1, -1] * 3,
        "column": np.repeat([0, 1, 2], 3),
    }
    arrays = {
        name: np.array(array, "i8" if name == "sizes" else "i4") for name, array in stumps.items()
    }
    arrays |= {
        "threshold": np.full(9, 0.5),
        "value": np.float32([[0, 1], [0, 1], [1, 0]] * 3),
        "_label_type": "boolean",
    }
    actual = WeightedForest.facts(arrays, sparse.eye(3, dtype="f4", format="csr"), np.ones(3))
    assert actual == pytest.approx({"tree_error": 1 / 3, "ensemble_error": 0, "diversity": 1 / 3})


@pytest.mark.parametrize("density", [0.05, 1])
@pytest.mark.needs_jit
def test_with_uniform_weights_it_scores_like_scikit_learns(density):
    random = np.random.default_rng(0)
    dense = random.normal(size=(3000, 60)).round(1) * (random.random((3000, 60)) < density)
    labels = dense[:, :20].sum(axis=1) + 3 * abs(dense[:, 20]) + random.normal(size=3000) > 0.5
    rows = sparse.csr_matrix(dense, dtype="f4")
    ours = forests.grow(forests.sorted_cells(rows[:1500], labels[:1500]), None, 0, range(200))
    peer = RandomForestClassifier(200, random_state=0).fit(rows[:1500], labels[:1500])
    risks = WeightedForest.predict(ours, rows[1500:])[:, 1], peer.predict_proba(rows[1500:])[:, 1]
    assert roc_auc_score(labels[1500:], risks[0]) == pytest.approx(
        roc_auc_score(labels[1500:], risks[1]), abs=0.015
    )
    assert forests.importance_of([ours]) == pytest.approx(peer.feature_importances_, rel=0.2)
    assert ours["sizes"].mean() == pytest.approx(
        np.mean([t.tree_.node_count for t in peer]), rel=0.03
    )


def test_a_column_with_no_weight_is_never_split_on():
    rows, labels = np.c_[np.arange(40) % 2, np.arange(40) % 7, np.zeros((40, 7))], np.arange(40) % 2
    grown = forests.grow(
        forests.sorted_cells(rows, labels), np.array([0, 1e-6, *[1] * 7]), 0, range(10)
    )
    assert set(grown["column"][grown["left"] >= 0]) == {1}


@pytest.mark.needs_jit
def test_learned_weights_find_the_recent_drug(project):
    blocks = {
        "learned": {"kind": "weighted", "weights": "learned", "trees": 50, "codes": "DRUG//*"}
    }
    overrides = {
        "events.subjects": 3000,
        "features": blocks | {"bins": BINNED | {"codes": "DRUG//*"}},
    }
    overrides["model"] = {"kind": "weighted_forest", "weights": "learned", "trees": 50}
    result = project.run_spec(
        REPOSITORY / "pipelines/synthetic_adverse_drug_event.yaml", overrides=overrides
    )
    weights = pl.read_parquet(
        f"{project.store.url}/{result.manifest.features['learned'].state['weights'].path}"
    )
    assert weights.sort("weight")["bin"][-1] < 7
    assert result.metrics["auroc"] > 0.55
    assert "diversity" in str(result)
    assert "Weights by code and time" in project.store.report(result.name)
