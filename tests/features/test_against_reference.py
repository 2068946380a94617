"""Every aggregation, through ingest and the store, against the brute-force twin."""

import random
import tempfile
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehrscale.features.families import aggregation
from tests.reference import windows as reference
from tests.reference.windows import aged, in_stay
from tests.support import Project, cells_of, day, windowed

HOUR, ZERO = timedelta(hours=1), timedelta(0)
BLOCKS = {
    "nested": (
        {"windows": ["all", "3h", "stay", "1d"]},
        {"3h": aged(ZERO, 3 * HOUR), "1d": aged(ZERO, 24 * HOUR)}
        | {"all": aged(ZERO, None), "stay": in_stay},
    ),
    "edges": (
        {"bins": ["2h", "9h", "all"]},
        {"0-2h": aged(ZERO, 2 * HOUR), "2h-9h": aged(2 * HOUR, 9 * HOUR)}
        | {"9h-all": aged(9 * HOUR, None)},
    ),
    "steps": (
        {"lookback": "12h", "step": "6h"},
        {"0-6h": aged(ZERO, 6 * HOUR), "6h-12h": aged(6 * HOUR, 12 * HOUR)},
    ),
}

# Few distinct times, so that ties and exact edges are common.
times = st.builds(
    lambda hours, tick: day(1, hours) + timedelta(microseconds=tick),
    st.integers(0, 30),
    st.sampled_from([0, 0, 0, -1, 1]),
)
values = (
    st.none() | st.sampled_from([0, 1.1, 7.35, -3]) | st.integers(-9999, 9999).map(lambda n: n / 8)
)
subjects = st.integers(1, 4)
codes = st.sampled_from(["A", "B/1", "b [x]"])
events = st.lists(
    st.tuples(subjects, times | times | st.none(), codes, values, st.none() | times),
    min_size=15,
    max_size=80,
)
rows = st.lists(
    st.tuples(subjects, times, times), min_size=1, max_size=8, unique_by=lambda r: r[:2]
)


def assert_equal_cells(actual, expected):
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        assert actual[key] == pytest.approx(value, rel=2e-6, abs=1e-6), key


def test_every_aggregation_has_a_reference():
    assert set(aggregation.AGGREGATIONS) == set(reference.AGGREGATIONS)


@given(events, rows, st.sampled_from([1, 2, 16]), st.integers(1, 3), st.randoms())
def test_random_histories(events, rows, partitions, workers, shuffler):
    events = [*events, (rows[0][0], rows[0][1], "A", 1.0, None)]
    labels = pl.DataFrame(rows, ["subject_id", "prediction_time", "stay_start"], orient="row")
    labels = labels.with_columns(stay_start=pl.min_horizontal("stay_start", "prediction_time"))
    features = {
        name: {"kind": "windowed", "aggregations": reference.AGGREGATIONS, **spec}
        for name, (spec, _) in BLOCKS.items()
    }
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        plain, mixed = Project(Path(first)), Project(Path(second))
        source = pl.read_parquet(plain.events(*events))
        shuffler.shuffle(events)
        mixed.events(*events[:7])
        mixed.events(*events[7:], name="events/1.parquet")
        results = []
        for project, count, threads in ((plain, 1, 1), (mixed, partitions, workers)):
            project.write("labels.parquet", labels.with_columns(split=pl.lit("train")))
            pipeline = project.pipeline(features=features, partitions=count)
            pipeline["events"]["repeated_rows"] = "keep"
            results.append(cells_of(project.run_spec(pipeline, workers=threads).features))
            labels = labels.reverse()

    assert results[0] == results[1]
    expected = {
        (subject, time, f"{block}/{name}"): value
        for block, (_, windows) in BLOCKS.items()
        for (subject, time, name), value in reference.windowed(
            source.to_dicts(), labels.to_dicts(), windows
        ).items()
    }
    assert_equal_cells(results[0], expected)


@pytest.mark.parametrize("name", reference.AGGREGATIONS)
def test_an_aggregation_alone_and_across_row_groups(project, monkeypatch, name):
    monkeypatch.setattr(aggregation, "ENTRIES_PER_BATCH", 5)
    draw = random.Random(0)
    source = project.events(
        *[(i % 5, day(draw.randrange(9)), draw.choice("ABC"), draw.random()) for i in range(200)]
    )
    labels = project.labels(*[(subject, day(at)) for subject in range(6) for at in (0, 4, 8)])
    actual = cells_of(project.run(windowed("3d", name)).features)
    tables = (pl.read_parquet(path).to_dicts() for path in (source, labels))
    cells = reference.windowed(*tables, {"3d": aged(ZERO, 72 * HOUR)})
    expected = {(s, t, f"w/{n}"): v for (s, t, n), v in cells.items() if n.endswith(f"/{name}")}
    assert_equal_cells(actual, expected)


@pytest.mark.parametrize("block", ["nested", "edges"])
def test_long_histories_that_are_carried_from_row_to_row(project, block):
    draw, (spec, windows) = random.Random(0), BLOCKS[block]

    def event(subject):
        time = day(1, draw.randrange(400) / 4)
        known = draw.choice([None] * 50 + [time + HOUR, time + 30 * HOUR])
        return subject, time, draw.choice("AB"), draw.choice([None, draw.gauss(80, 9)]), known

    source = project.events(*(event(subject) for subject in (1, 2) for _ in range(3000)))
    rows = [(s, day(1, h), day(1, 9 * (h > 80))) for s in (1, 2) for h in (20, 50, 51, 70, 90, 91)]
    labels = pl.DataFrame(rows, ["subject_id", "prediction_time", "stay_start"], orient="row")
    project.write("labels.parquet", labels.with_columns(split=pl.lit("train")))
    whole = {"kind": "windowed", "aggregations": reference.AGGREGATIONS, **spec}
    features, events = project.run(whole).features, pl.read_parquet(source)
    cells = reference.windowed(events.to_dicts(), labels.to_dicts(), windows)
    assert_equal_cells(cells_of(features), {(s, t, f"w/{n}"): v for (s, t, n), v in cells.items()})
    # A row by itself gives the same bits.
    alone = features.compute(events.filter(subject_id=2), rows[-1][1], stay_start=rows[-1][2])
    assert alone.equals(features.to_polars().select(alone.columns).tail(1))


@pytest.mark.needs_jit
@pytest.mark.slow
def test_mimic_iv_meds_demo(project, open_data):
    folder = open_data("mimic-iv-demo-meds")
    labels = next((folder / "tasks").iterdir())
    columns = ["subject_id", "time", "code", "numeric_value", "unit"]
    source = pl.read_parquet(folder / "data/*/*.parquet", columns=columns)
    code = pl.concat_str("code", "unit", separator="//", ignore_nulls=True)
    source = source.with_columns(code).drop("unit")
    rows = pl.read_parquet(labels)
    windows = {"6h": aged(ZERO, 6 * HOUR), "7d": aged(ZERO, 168 * HOUR), "all": aged(ZERO, None)}
    cells = reference.windowed(source.iter_rows(named=True), rows.to_dicts(), windows)

    project.labels_path = labels
    options = {"cohort": {"splits": {"train": 1}}}
    block = windowed(list(windows), reference.AGGREGATIONS)
    actual = cells_of(
        project.run(block, events={"path": folder, "unit": "unit"}, **options).features
    )
    assert len(actual) > 400_000
    assert_equal_cells(actual, {(s, t, f"w/{name}"): v for (s, t, name), v in cells.items()})

    project.write("events/shuffled.parquet", source.sample(fraction=1, shuffle=True, seed=0))
    pipeline = project.pipeline(block, partitions=8, **options)
    assert cells_of(project.run_spec(pipeline, workers=3).features) == actual
