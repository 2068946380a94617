import os

import pytest

from ehrscale.core.errors import DataError
from ehrscale.sources.mapping import layout
from ehrscale.stages import cell_update
from ehrscale.store import events
from tests.support import Project, cells_of, day, synthetic, windowed

MODEL = {"kind": "xgboost", "rounds": 5}


@pytest.fixture
def files_read(monkeypatch):
    names, read_table = set(), layout.read_table

    def spy(url, *arguments, **options):
        if "/events/" in url:
            names.add(os.path.basename(url))
        return read_table(url, *arguments, **options)

    monkeypatch.setattr(layout, "read_table", spy)
    return names


@pytest.fixture
def small(project):
    project.events(*[(i, day(at), "A", i) for i in range(20) for at in (1, 20)])
    project.labels(*[(i, day(21)) for i in range(20)])
    return project


def test_an_unchanged_rerun_computes_nothing(project):
    first = project.run_spec(synthetic(model=MODEL))
    before = project.parts()
    second = project.run_spec(synthetic(model=MODEL))
    assert (first.is_new, second.is_new, second.version) == (True, False, 1)
    assert project.parts() == before


def test_a_touched_file_is_not_a_change(small, files_read):
    small.run()
    files_read.clear()
    (small.folder / "events/0.parquet").touch()
    assert not small.run().is_new
    assert files_read == set()


def test_each_change_gives_a_version_that_is_right(small):
    assert small.table(windowed("7d"))["w/A/7d/count"][0] == 1
    assert small.table(windowed("30d"))["w/A/30d/count"][0] == 2
    small.events((0, day(2), "A"))
    assert small.table(windowed("30d"))["w/A/30d/count"][:2] == [1, 0]
    assert [version["version"] for version in small.store.ls()] == [1, 2, 3]
    assert small.store.features("p", 2).to_numpy()[0, 0] == 2


def test_an_edit_that_keeps_size_and_date_is_noticed(project):
    def save(value):
        path = project.write(
            "events/a.csv", f"subject_id,time,code,numeric_value\n1,{day(1)},A,{value}\n"
        )
        os.utime(path, (0, 0))
        return project.stored_events(project.run(table={}))["numeric_value"].to_list()

    assert (save(1), save(2)) == ([1], [2])


def test_going_back_makes_a_version_over_the_old_parts(small):
    small.run(windowed("7d"))
    small.run(windowed("30d"))
    before = small.parts()
    assert small.run(windowed("7d")).version == 3
    assert small.run(windowed("7d"), name="colleague").version == 1
    assert small.parts() == before


def test_a_new_block_computes_that_block_only(small):
    small.run(partitions=4)
    before = small.parts()
    result = small.run(features={"w": windowed(), "v": windowed("7d")}, partitions=4)
    new = {f"parts/{path.parent.name}/{path.name}" for path in small.parts() - before}
    assert new == {part.path for part in result.manifest.features["v"].stored_parts()}


def test_another_choice_of_codes_computes_no_cell(small):
    small.run()
    before = small.parts("features")
    assert small.run(windowed(min_prevalence=0.5)).is_new
    assert small.parts("features") == before


def test_a_new_file_is_read_alone_and_computes_only_its_rows(small, files_read):
    first = small.run(partitions=4).manifest
    files_read.clear()
    small.events((3, day(5), "A"), name="events/1.parquet")
    second = small.run(partitions=4)
    assert files_read == {"1.parquet"}
    assert second.features.select(subjects=[2, 3]).to_numpy().tolist() == [[2], [3]]
    base, (added,) = second.manifest.features["w"].layers
    assert ([base], added.cells.rows) == (first.features["w"].layers, 1)


@pytest.mark.parametrize("newcomer", [100, "x100"])
def test_growth_equals_a_clean_run(small, tmp_path_factory, monkeypatch, files_read, newcomer):
    monkeypatch.setattr(events, "MOST_EVENTS_PER_PARTITION", 25)
    assert len(small.run().manifest.cohort.parts) == 2
    files_read.clear()
    small.events(*[(newcomer, day(i), "B") for i in range(100)], name="events/1.parquet")
    grown = small.run()
    assert (files_read, len(grown.manifest.cohort.parts)) == ({"1.parquet"}, 8)
    other = Project(tmp_path_factory.mktemp("clean"))
    clean = other.run_spec(small.pipeline())
    assert small.stored_events(grown).equals(other.stored_events(clean))
    assert cells_of(grown.features) == cells_of(clean.features)


def test_a_removed_file_is_noticed(small):
    extra = small.events((0, day(5), "A"), name="events/1.parquet")
    assert small.table()["w/A/all/count"][0] == 3
    extra.unlink()
    assert small.table()["w/A/all/count"][0] == 2


@pytest.mark.parametrize(("choice", "count"), [("drop", 3), ("keep", 5)])
def test_a_new_file_that_repeats_rows_is_not_doubled_silently(project, choice, count):
    twice = [(1, day(1), "A", 5)] * 2
    project.events(*twice)
    project.labels((1, day(9)))
    assert project.table()["w/A/all/count"] == [2]
    project.events(*twice, (1, day(2), "A", 5), name="events/1.parquet")
    for _ in range(2):
        with pytest.raises(DataError, match=r"2 rows of .*1\.parquet are already stored"):
            project.run()
    result = project.run(events={"repeated_rows": choice})
    assert (result.version, result.features.to_numpy().tolist()) == (2, [[count]])
    summary = result.summary()["events"]
    assert summary["source_rows"] == summary["stored"] + sum(summary["left_out"].values()) == 5


def test_a_copy_of_a_file_is_refused_from_the_start(small):
    small.write("events/0 (1).parquet", (small.folder / "events/0.parquet").read_bytes())
    with pytest.raises(DataError, match="is a copy of"):
        small.run()


def test_a_run_that_dies_resumes_from_its_finished_parts(small, monkeypatch):
    small.run(windowed("7d"), partitions=4)
    write_cells, written = cell_update.write_cells, []

    def dying(*arguments):
        if written:
            raise KeyboardInterrupt
        written.append(write_cells(*arguments))
        return written[0]

    with monkeypatch.context() as patch:
        patch.setattr(cell_update, "write_cells", dying)
        with pytest.raises(KeyboardInterrupt):
            small.run_spec(small.pipeline(windowed("30d"), partitions=4), workers=1)
    assert small.store.features("p").columns["window"].to_list() == ["7d"]
    result = small.run(windowed("30d"), partitions=4)
    assert written[0][0] in result.manifest.features["w"].layers[0]
    assert result.features.to_numpy().tolist() == [[2]] * 20


def test_a_changed_file_that_now_repeats_anothers_rows_is_refused(small):
    small.events((0, day(5), "A"), name="events/1.parquet")
    small.run()
    small.events((0, day(5), "A"), (0, day(1), "A", 0), name="events/1.parquet")
    with pytest.raises(DataError, match=r"1 rows of .*1\.parquet are already stored"):
        small.run()


def test_blocks_in_another_order_are_another_version(small):
    small.run(features={"a": windowed(), "b": windowed()})
    swapped = small.run(features={"b": windowed(), "a": windowed()})
    assert swapped.features.columns["block"].to_list() == ["b", "a"]


def test_a_column_of_dates_stays_one_when_a_file_of_times_is_added(project):
    def hour(**options):
        return project.stored_events(project.run(table={}, **options))["time"][0].hour

    header = "subject_id,time,code\n"
    project.write("events/a.csv", header + "1,2024-01-01 00:00,A\n")
    assert hour() == 23
    for later in ("2,2024-02-01 09:00,A\n", "3,2024-02-01 09:00,A\n"):
        project.write("events/b.csv", header + later)
        assert (hour(), hour(name="fresh")) == (23, 23)
