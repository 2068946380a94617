"""Long histories are added block by block, and their medians slide. Neither may show in a value."""

import random
from collections import Counter
from datetime import timedelta

import pytest

from ehrscale.features.families import aggregation
from ehrscale.features.families.symbolic import search
from ehrscale.models import forests
from tests.reference import windows as reference
from tests.support import cells_of, day, windowed

HOUR = timedelta(hours=1)
NESTED = {"30h": reference.aged(0 * HOUR, 30 * HOUR), "all": reference.aged(0 * HOUR, None)}
BINS = {"0-30h": NESTED["30h"], "30h-all": reference.aged(30 * HOUR, None)}


@pytest.fixture
def stays(project):
    """Two stays with ties, gaps, negative values, and results that come hours or days late."""
    draw = random.Random(0)
    events = []
    for subject in (1, 2):
        for _ in range(750):
            time = day(1, draw.randrange(100))
            delay = draw.choice([0] * 20 + [1, 2, 60]) * HOUR
            value = draw.choice([None, draw.randrange(-3, 4), draw.gauss(100, 10)])
            events.append((subject, time, draw.choice("AAB"), value, time + delay))
    rows = [(subject, day(1, hour)) for subject in (1, 2) for hour in range(0, 170, 7)]
    project.events(*events)
    project.labels(*rows)
    names = "subject_id", "time", "code", "numeric_value", "known_time"
    return (
        [dict(zip(names, event, strict=True)) for event in events],
        [{"subject_id": subject, "prediction_time": time} for subject, time in rows],
    )


@pytest.mark.parametrize(("key", "windows"), [("windows", NESTED), ("bins", BINS)])
def test_every_aggregation_equals_brute_force(project, stays, key, windows):
    block = {"kind": "windowed", key: ["30h", "all"], "aggregations": reference.AGGREGATIONS}
    cells = cells_of(project.run(block).features)
    expected = {
        (subject, time, f"w/{name}"): value
        for (subject, time, name), value in reference.windowed(*stays, windows).items()
    }
    assert cells == pytest.approx(expected, rel=1e-5, abs=1e-6)


def test_weights_equal_brute_force(project, stays):
    block = {"kind": "weighted", "bins": ["30h", "300h"], "weights": {"30h": 1, "300h": 0.25}}
    counts = reference.windowed(*stays, BINS)
    cells = cells_of(project.run(block).features)
    expected = Counter()
    for (subject, time, name), count in counts.items():
        code, bin_, aggregation = name.split("/")
        if aggregation == "count" and bin_ in BINS:
            weight = 1 if bin_ == next(iter(BINS)) else 0.25
            expected[subject, time, f"w/{code}/300h/weighted"] += weight * count
    assert cells == expected


def test_a_row_has_the_same_bits_alone_as_among_others(project, stays, monkeypatch):
    block = windowed(["30h", "all"], reference.AGGREGATIONS)
    together = cells_of(project.run(block).features)
    project.store.drop("p@1")
    project.store.gc()
    monkeypatch.setattr(aggregation, "ENTRIES_PER_BATCH", 1)
    assert cells_of(project.run(block).features) == together


def test_shapelets_are_judged_on_some_rows_of_each_subject(project, stays, monkeypatch):
    counted, choose = [], search.choose

    def recording(candidates, counts, class_sizes, *rest):
        counted.append(class_sizes.sum())
        return choose(candidates, counts, class_sizes, *rest)

    monkeypatch.setattr(search, "choose", recording)
    project.labels(*[(*row.values(), "train", i % 2 == 0) for i, row in enumerate(stays[1])])
    for most in (10, None):
        project.run({"kind": "symbolic", "candidates": 5, "rows_per_subject": most})
    assert counted == [20, 50]


def test_weights_are_learned_from_some_rows_of_each_subject(project, stays, monkeypatch):
    counted, sorted_cells = [], forests.sorted_cells

    def recording(rows, labels):
        counted.append(len(labels))
        return sorted_cells(rows, labels)

    monkeypatch.setattr(forests, "sorted_cells", recording)
    project.labels(*[(*row.values(), "train", i % 2 == 0) for i, row in enumerate(stays[1])])
    for most in (10, None):
        project.run({"kind": "weighted", "weights": "learned", "rows_per_subject": most})
    assert counted == [20, 50]
