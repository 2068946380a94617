import numpy as np
import pytest

from tests.support import day, synthetic, windowed


def test_everything_that_differs_is_told(project):
    noise = np.random.default_rng(0).normal(size=400)

    def run(shift, codes, rows, **options):
        events = [(i, day(1), "steady", x) for i, x in enumerate(noise)]
        events += [(i, day(1), "shifted", x + shift) for i, x in enumerate(noise)]
        events += [(i, day(1), "rarer", 1) for i in range(400) if not (shift and i % 2)]
        project.events(*events, *[(0, day(1), code, 1) for code in codes])
        project.labels(*rows)
        project.run(windowed("all", "mean"), **options)

    rows = [(i, day(2), "train", False) for i in range(400)]
    run(0, ["gone"], rows, partitions=2)
    project.events((0, day(0), "steady", 0), name="events/1.parquet")
    changed = [
        (1, day(2), "train", True),
        (2, day(2), "tuning", False),
        (3, day(3), "train", False),
    ]
    run(2, ["new"], [rows[0], *changed, *rows[5:]], partitions=8)

    difference = project.store.diff("p@1", "p@2")
    assert difference.spec == {"partitions": (2, 8)}
    assert difference.inputs == {
        "added": [str(project.folder / "events/1.parquet")],
        "removed": [],
        "changed": [str(project.folder / "events/0.parquet"), str(project.labels_path)],
    }
    assert difference.rows == {"added": 1, "removed": 2, "relabelled": 1, "moved": 1}
    assert difference.columns == {"added": ["w/new/all/mean"], "removed": ["w/gone/all/mean"]}
    assert difference.drift["name"].to_list() == ["w/shifted/all/mean", "w/rarer/all/mean"]
    assert difference.drift["drift"][0] == pytest.approx(2 / noise.std(), rel=0.02)
    assert difference.drift["filled_b"][1] == pytest.approx(0.5, abs=0.01)

    assert difference.identical == {"events": False, "cohort": False, "block w": False}

    same = project.store.diff("p@2", "p")
    assert (same.spec, len(same.drift), sum(same.rows.values())) == ({}, 0, 0)
    project.run_spec(project.pipeline(), until="events")
    assert project.store.diff("p@2", "p@3").rows["removed"] == 399


def test_another_sample_of_one_population_hardly_drifts(project):
    for seed in (1, 2):
        project.run_spec(synthetic(events={"format": "synthetic", "subjects": 1500, "seed": seed}))
    assert len(project.store.diff("p@1", "p@2").drift) <= 1
