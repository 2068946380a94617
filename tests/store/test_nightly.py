"""Appends, revisions and deletions: the result is a clean store's, at the cost of the change."""

import subprocess
import sys

import polars as pl
import pytest

from ehrscale.cluster.base import Inline
from ehrscale.core.errors import StoreError
from ehrscale.core.locations import resolve
from ehrscale.sources.readers import listing
from ehrscale.stages import compaction
from ehrscale.stages.context import RunContext
from ehrscale.stages.staging import StagingArea
from ehrscale.store.backend import Backend
from ehrscale.store.records import Part, Record
from tests.reference.revisions import seen_at
from tests.store.nights import OUTCOME, Hospital, merge_early, outcome_of
from tests.support import Project, cells_of, day, windowed


def clean_run(hospital, **more):
    hospital.cleans = getattr(hospital, "cleans", 0) + 1
    return hospital.run(Project(hospital.project.folder / f"clean-{hospital.cleans}"), **more)


def stored_rows(result):
    return sum(file.cells.rows for layer in result.manifest.features["w"].layers for file in layer)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("cohort", [None, OUTCOME], ids=["labels", "outcome"])
def test_any_history_of_files_gives_what_a_clean_store_does(project, monkeypatch, seed, cohort):
    merge_early(monkeypatch)
    hospital = Hospital(project, seed, cohort=cohort)
    hospital.run()
    steps = [hospital.night] * 7 + [hospital.edit_a_file, hospital.remove_a_file]
    had_deltas = had_layers = had_merges = False
    for step in [hospital.night] * 3 + hospital.draw.choices(steps, k=20 if seed else 2):
        step()
        result = hospital.run()
        assert outcome_of(result) == outcome_of(clean_run(hospital))
        had_deltas |= bool(result.manifest.cohort.deltas)
        had_layers |= len(result.manifest.features["w"].layers) > 1
        had_merges |= any(len(segment.inputs) > 1 for segment in result.manifest.events.segments)
    assert (had_deltas, had_layers, had_merges) == (True, True, True)


def test_each_row_sees_the_revisions_that_stood_at_its_time(project):
    hospital = Hospital(project, subjects=12)
    for _ in range(25):
        hospital.night()
    times = [day(number) for number in range(3, 37, 3)]
    hospital.write_labels("0", [(who, time, False) for who in range(12) for time in times])
    features = hospital.run(
        cohort=hospital.pipeline()["cohort"] | {"splits": {"train": 1}}
    ).features
    for row in features.to_polars().iter_rows(named=True):
        seen = seen_at(hospital.events, row["subject_id"], row["prediction_time"])
        values = [value for _, code, value in seen if code == "K"]
        assert row["w/K/all/count"] == len(values)
        assert row["w/K/all/sum"] == (sum(values) if values else None)


def test_a_night_stores_only_what_it_adds(project):
    hospital = Hospital(project)
    first = hospital.run()
    hospital.write_events("n1", hospital.visit(7, 20) + hospital.visit(8, 3))
    hospital.write_labels("n1", [(7, day(21), True)])
    second = hospital.run()
    events, cohort = second.manifest.events, second.manifest.cohort
    assert events.segments[:-1] == first.manifest.events.segments
    assert events.segments[-1].events.rows == 6
    assert cohort.parts == first.manifest.cohort.parts
    assert [file.rows.rows for delta in cohort.deltas for file in delta] == [1]
    # One row is new, and one sees a late visit. That of subject 7 on day 8 is as it was.
    assert stored_rows(second) == stored_rows(first) + 2


def test_very_many_nights_are_still_read_one_by_one(project, monkeypatch):
    monkeypatch.setattr(listing, "_FILES_PER_GROUP", 2)
    monkeypatch.setattr(listing, "_SMALL_FILE_BYTES", 100)
    hospital = Hospital(project)
    before = hospital.run().manifest.events
    hospital.night()
    after = hospital.run().manifest.events
    assert (after.sources[:2], after.segments[:2]) == (before.sources, before.segments)


def test_a_file_that_is_exported_again_costs_only_the_subjects_that_differ(project):
    hospital = Hospital(project)
    first = hospital.run()
    hospital.write_events("0-0", hospital.events["0-0"] + hospital.visit(4, 3))
    second = hospital.run()
    assert first.manifest.events.segments[1] in second.manifest.events.segments
    assert stored_rows(second) == stored_rows(first) + 1
    assert outcome_of(second) == outcome_of(clean_run(hospital))


def test_a_fit_that_is_held_fixed_makes_a_learned_family_incremental(project):
    hospital = Hospital(project)
    hospital.run(name="fit", features={"w": {"kind": "symbolic", "codes": "K", "lookback": "all"}})
    first = hospital.run(features={}, fitted="fit")
    hospital.night()
    second = hospital.run(features={}, fitted="fit")
    assert 0 < stored_rows(second) - stored_rows(first) <= 8
    cells = cells_of(second.features)
    project.store.drop("p@1", "p@2")
    project.store.gc()
    assert cells_of(hospital.run(features={}, fitted="fit").features) == cells


def test_a_new_code_under_a_hierarchy_computes_only_its_rows(project):
    project.write("parents.csv", "code,parent\nK,SALT\nNA,SALT\nCL,SALT\n")
    features = {"w": windowed(hierarchy={"path": str(project.folder / "parents.csv")})}
    hospital = Hospital(project)
    first = hospital.run(features=features)
    hospital.write_events("n1", [(3, 10**6, day(1), "CL", 1.0, day(1), "ok")])
    second = hospital.run(features=features)
    assert stored_rows(second) == stored_rows(first) + 1
    assert outcome_of(second) == outcome_of(clean_run(hospital, features=features))


@pytest.fixture
def after_some_nights(anywhere, monkeypatch):
    merge_early(monkeypatch)
    hospital = Hospital(anywhere)
    hospital.run()
    for _ in range(4):
        hospital.night()
        hospital.last = hospital.run()
    return hospital


def ids_in_the_store(project):
    """Every subject that any file has: an index names all those of its stream."""
    filesystem, root = resolve(project.store.url)
    ids = set()
    for path in filesystem.find(f"{root}/parts"):
        content = filesystem.cat_file(path)
        if path.endswith(".arrows"):
            continue
        table = pl.read_ipc(content) if path.endswith(".arrow") else pl.read_parquet(content)
        for name in {"subjects", "rows"} & set(table.columns):
            table = table[name].explode().struct.unnest()
        ids |= set(table["subject_id"]) if "subject_id" in table else set()
    return ids


@pytest.mark.slow
def test_an_erased_patient_is_in_no_delta_or_merged_file(after_some_nights):
    hospital, store = after_some_nights, after_some_nights.project.store
    for subject in (hospital.events["n012"][0][0], 201):  # An old patient, and one of a night.
        hospital.erase(subject)
        result = hospital.run()
        holding = [f"p@{version['version']}" for version in store.ls(subject=subject)]
        assert holding
        assert result.manifest.reference not in holding
        store.drop(*holding)
        store.gc()
        assert subject not in ids_in_the_store(hospital.project)
        assert store.verify().faults == []
    assert outcome_of(result) == outcome_of(clean_run(hospital))


@pytest.mark.slow
def test_damage_to_any_file_of_a_layered_version_is_named_and_rebuilt(after_some_nights):
    hospital, store = after_some_nights, after_some_nights.project.store
    filesystem, root = resolve(store.url)
    expected = outcome_of(hospital.last)
    for newest_part in (
        lambda version: version.cohort.deltas[-1][0].rows,
        lambda version: version.events.segments[-1].events,
        lambda version: version.events.segments[-1].index,
        lambda version: version.features["w"].layers[-1][0].cells,
        lambda version: version.features["w"].layers[-1][0].index,
        lambda version: version.features["w"].usage,
        lambda version: version.cohort.tables[-1][0].part,
    ):
        part = newest_part(store.manifest("p"))
        content = bytearray(filesystem.cat_file(f"{root}/{part.path}"))
        content[len(content) // 2] ^= 1
        filesystem.pipe_file(f"{root}/{part.path}", bytes(content))
        assert any(part.path in fault for fault in store.verify("p").faults)
        assert outcome_of(hospital.run()) == expected
        hospital.night()
        expected = outcome_of(hospital.run())
    assert expected == outcome_of(clean_run(hospital))


def test_a_run_that_meets_a_damaged_segment_names_it_and_the_next_rebuilds_it(project):
    hospital = Hospital(project)
    path = project.folder / "store" / hospital.run().manifest.events.segments[0].events.path
    path.write_bytes(path.read_bytes()[::-1])
    hospital.night()
    with pytest.raises(StoreError, match=path.name):
        hospital.run()
    assert outcome_of(hospital.run()) == outcome_of(clean_run(hospital))


def test_a_repeat_that_was_dropped_counts_once_its_first_file_is_gone(project):
    project.labels((1, day(5)))
    first = project.events((1, day(1), "K", 4), name="events/a.parquet")
    project.events((1, day(1), "K", 4), (1, day(2), "K", 5), name="events/b.parquet")
    options = {"events": {"repeated_rows": "drop"}}
    assert project.table(**options)["w/K/all/count"] == [2]
    first.unlink()
    assert project.table(**options)["w/K/all/count"] == [2]
    assert project.store.describe("p")["events"]["left_out"] == {}


# It has every merge fall due, and ends without warning as it is about to write its nth file.
VICTIM = """
import itertools, os, sys, ehrscale
from ehrscale.stages import compaction
from ehrscale.store.parts import Parts

pipeline, url, last = sys.argv[1:]
compaction._FEWEST_TO_MERGE = 3
writing, count = Parts.writing, itertools.count(1)

def dying(self, *arguments, **options):
    if next(count) == int(last):
        os.kill(os.getpid(), 9)
    return writing(self, *arguments, **options)

Parts.writing = dying
ehrscale.run(pipeline, store=url, progress=False)
"""


@pytest.fixture
def before_a_night_of_merges(anywhere, monkeypatch):
    merge_early(monkeypatch)
    hospital = Hospital(anywhere)
    for _ in range(3):
        hospital.last = hospital.run()
        for _ in range(3):
            hospital.night()
    return hospital


def run_apart(hospital, dies_at=0):
    arguments = hospital.project.save(hospital.pipeline()), hospital.project.store.url, str(dies_at)
    return subprocess.Popen([sys.executable, "-c", VICTIM, *arguments])


@pytest.mark.slow
def test_kills_all_through_a_night_of_merges_harm_nothing(before_a_night_of_merges):
    hospital, store = before_a_night_of_merges, before_a_night_of_merges.project.store
    before = outcome_of(hospital.last)
    kills = 0
    while run_apart(hospital, dies_at=4 + kills).wait():  # Each resumes from the last.
        kills += 1
        assert store.manifest("p").version == hospital.last.version
        assert store.verify().faults == []
    assert kills >= 3
    assert outcome_of(hospital.last) == before
    store.gc()
    result = hospital.run()
    assert not result.is_new
    assert hospital.last.manifest.events.segments[-1] not in result.manifest.events.segments
    assert outcome_of(result) == outcome_of(clean_run(hospital))


@pytest.mark.slow
def test_runs_that_race_through_a_night_of_merges_agree(before_a_night_of_merges):
    hospital, store = before_a_night_of_merges, before_a_night_of_merges.project.store
    assert [racer.wait() for racer in [run_apart(hospital) for _ in range(3)]] == [0, 0, 0]
    store.gc()
    assert store.verify().faults == []
    assert store.manifest("p").version == hospital.last.version + 1
    assert outcome_of(hospital.run()) == outcome_of(clean_run(hospital))


def test_what_ingest_counts_follows_files_that_come_and_go(project):
    def counts():
        events = project.run(events={"repeated_rows": "keep"}).manifest.events
        return events.subjects, events.before_birth, events.repeats, events.conflicting_facts

    project.events((1, day(-900), "K"), (1, day(1), "K"), (2, None, "SEX//F"))
    assert counts() == (2, 0, 0, {})
    project.events((1, day(2), "K"), (3, day(2), "K"), name="events/1.parquet")
    assert counts() == (3, 0, 0, {})
    rows = (1, day(0), "MEDS_BIRTH"), (3, day(2), "K"), (2, None, "SEX//M")
    late = project.events(*rows, name="events/2.parquet")
    assert counts() == (3, 1, 1, {"SEX//F": 1, "SEX//M": 1})
    project.events((1, day(-800), "K"), name="events/3.parquet")
    assert counts() == (3, 2, 1, {"SEX//F": 1, "SEX//M": 1})
    late.unlink()
    assert counts() == (3, 0, 0, {})


def test_a_run_discards_only_what_it_wrote_itself(project):
    """A part that it finds by a receipt may be in a version of the run that wrote it."""
    backend = Backend(project.store.url)

    def write(content):
        return backend.parts.write_bytes("events", "arrows", content, rows=1)

    with backend.running("p") as lease:
        context = RunContext(backend, Inline(), "p", lease)
        (found,) = StagingArea(context).map(None, write, Part, {"a": b"earlier"})
        area = StagingArea(context)
        _, own = area.map(None, write, Part, {"a": b"earlier", "b": b"own"})
        area.discard(Record())
    assert backend.parts.intact([found])
    assert not backend.parts.intact([own])


def merged_hospital(project, monkeypatch):
    monkeypatch.setattr(compaction, "_MOST_SCATTERED_SHARE", 0)
    hospital = Hospital(project)
    hospital.write_events("n1", [(7, 10**6, day(3), "CL", 1.0, day(3), "ok")])
    merged = hospital.run()
    monkeypatch.undo()
    assert len(merged.manifest.events.segments) == 1
    return hospital, merged


def test_changing_a_merged_file_rewrites_no_segment(project, monkeypatch):
    hospital, merged = merged_hospital(project, monkeypatch)
    first_rows = hospital.events["n1"]
    for rows in ([(8, 10**6, day(2), "MG", 2.0, day(2), "ok")], first_rows + hospital.visit(9, 2)):
        hospital.write_events("n1", rows)
        result, clean = hospital.run(), clean_run(hospital)
        old, new = result.manifest.events.segments
        assert old.events == merged.manifest.events.segments[0].events
        assert new.events.rows == len(rows)
        assert outcome_of(result) == outcome_of(clean)
        assert result.manifest.events.codes.checksum == clean.manifest.events.codes.checksum


def test_a_patient_who_leaves_file_by_file_is_erased_from_a_merged_segment(project, monkeypatch):
    hospital, _ = merged_hospital(project, monkeypatch)
    hospital.write_events("n2", hospital.visit(500, 3))
    with monkeypatch.context() as patch:
        patch.setattr(compaction, "_MOST_SCATTERED_SHARE", -1)
        hospital.run()
    for rows in (hospital.visit(500, 4), hospital.visit(7, 4)):
        hospital.write_events("n2", rows)
        hospital.run()
    project.store.drop("p@1", "p@2", "p@3")
    project.store.gc()
    assert 500 not in ids_in_the_store(project)
