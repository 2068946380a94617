import json
import os
import time

import polars as pl
import pytest

import ehrscale
from ehrscale.core.errors import SpecError, StoreError
from ehrscale.store.backend import Backend
from tests.support import cells_of, day, windowed


def three_versions(project):
    project.events(*[(i, day(at), "A", i) for i in range(8) for at in (1, 20)])
    project.labels(*[(i, day(21)) for i in range(8)])
    for window in ("7d", "30d", "all"):
        project.run(windowed(window), partitions=2)
    return project.store


def test_tags(anywhere):
    store = three_versions(anywhere)
    assert store.tag("p@1", "paper") == "p@1"
    assert store.features("p@paper").columns["window"].to_list() == ["7d"]
    with pytest.raises(StoreError, match="--move"):
        store.tag("p", "paper")
    store.tag("p@2", "paper", move=True)
    assert [version["tags"] for version in store.ls()] == [[], ["paper"], []]
    with pytest.raises(StoreError, match="has the tag 'paper'"):
        store.drop("p@1", "p@2")
    assert len(store.ls()) == 3
    store.untag("p", "paper")
    assert store.drop("p@1", "p@2") == ["p@1", "p@2"]
    for bad in ("7", "../x", ""):
        with pytest.raises(StoreError, match="cannot be a tag"):
            store.tag("p", bad)


def test_numbers_are_never_reused(anywhere):
    store = three_versions(anywhere)
    with pytest.raises(SpecError, match="Say which version"):
        store.drop("p")
    store.drop("p@3")
    assert store.manifest("p").version == 2
    with pytest.raises(StoreError, match="p@3 was dropped"):
        store.features("p@3")
    store.drop("p", all_versions=True)
    store.gc()
    assert anywhere.run().version == 4


def test_gc_removes_only_what_no_version_needs(anywhere):
    store = three_versions(anywhere)
    assert store.gc().parts == []
    kept = cells_of(store.features("p@2"))
    doomed = {part.path for part in store.manifest("p@1").features["w"].stored_parts()}
    files = Backend(store.url).files
    files.replace("parts/features/notes.txt", b"not ours")
    store.drop("p@1")
    assert set(store.gc(dry_run=True).parts) == doomed
    assert set(store.gc().parts) == doomed
    assert not doomed & files.sizes_under("parts").keys()
    assert files.read("parts/features/notes.txt") == b"not ours"
    assert (cells_of(store.features("p@2")), store.verify().faults) == (kept, [])
    assert anywhere.run(windowed("7d"), partitions=2).features.to_numpy().sum() == 8


def test_gc_keeps_out_of_a_run_in_flight(anywhere):
    store = three_versions(anywhere)
    store.drop("p@1")
    with Backend(store.url).running("colleague"), pytest.raises(StoreError, match="colleague"):
        store.gc()
    assert store.gc().parts


def test_a_lease_from_another_machine_holds_until_it_expires(project):
    store = three_versions(project)
    holder = {"purpose": "far", "machine": "elsewhere", "pid": 1}
    lease = project.write("store/leases/run-0.json", json.dumps(holder))
    with pytest.raises(StoreError, match="far"):
        store.gc()
    os.utime(lease, (time.time() - 600,) * 2)
    assert store.gc().parts == []


def test_gc_refuses_a_folder_that_is_no_store(tmp_path):
    with pytest.raises(StoreError, match="There is no store"):
        ehrscale.Store(tmp_path).gc()


def test_a_damaged_manifest_stops_gc_until_it_is_dropped(project):
    store = three_versions(project)
    path = project.folder / "store/versions/p/2.json"
    path.write_text(path.read_text().replace('"30d"', '"31d"'))
    for action in (store.gc, lambda: store.features("p@2")):
        with pytest.raises(StoreError, match=r"2\.json is truncated or altered"):
            action()
    assert len(store.verify().faults) == 1
    store.drop("p@2")
    assert store.gc().parts


def test_the_recipe_that_erases_a_patient(project):
    """As docs/store.md gives it."""
    header = "subject_id,time,code,numeric_value\n"

    def save(subjects):
        rows = [f"{s},{day(1)},A,{i}\n{s},never,A,\n" for i, s in enumerate(subjects)]
        project.write("events/a.csv", header + "".join(rows))
        project.labels(*[(s, day(2), "train", i % 2 == 0) for i, s in enumerate(subjects)])
        options = {"table": {}, "events": {"max_bad_rows": 100}, "partitions": 4}
        project.run(model={"kind": "xgboost", "rounds": 2}, **options)
        project.run(name="applied", features={}, fitted="p", **options)

    def traces():
        paths = []
        for path in filter(os.path.isfile, (project.folder / "store").rglob("*")):
            readers = {
                ".parquet": pl.read_parquet,
                ".arrow": pl.read_ipc,
                ".arrows": pl.read_ipc_stream,
            }
            read = readers.get(path.suffix)
            content = str(read(path).rows()).encode() if read else path.read_bytes()
            if b"erase-me" in content:
                paths.append(path)
        return paths

    others = [f"s{i}" for i in range(20)]
    save(["erase-me", *others])
    save(others)
    holding = [f"{v['name']}@{v['version']}" for v in project.store.ls(subject="erase-me")]
    assert holding == ["applied@1", "p@1"]
    project.store.drop(*holding)
    assert traces()
    project.store.gc()
    assert traces() == project.store.ls(subject="erase-me") == project.store.verify().faults == []
    assert len(project.store.model("applied").predict()) == 20


def test_the_commands(project):
    three_versions(project)
    assert project.cli("tag", "p@2", "best").stdout == "Tagged p@2 as 'best'.\n"
    assert 'features.w.windows: ["7d"] -> ["30d"]' in project.cli("diff", "p@1", "p@best").stdout
    assert project.cli("drop", "p@1").returncode == 0
    assert "Would remove 6 parts" in project.cli("gc", "--dry-run").stdout
    assert len(json.loads(project.cli("gc", "--json").stdout)["parts"]) == 6
    assert "All are intact" in project.cli("verify").stdout
    lineage = project.cli("describe", "p").stdout
    assert str(project.folder / "events/0.parquet") in lineage
    assert str(project.labels_path) in lineage
    lost = min(project.parts("events"))
    lost.unlink()
    done = project.cli("verify")
    assert (done.returncode, f"p@3, p@2: {lost} is missing" in done.stdout) == (2, True)


def test_a_number_in_another_subjects_bad_row_is_not_that_subject(project):
    rows = "1,2024-01-07,A,1\n50,never,A,7.0\n8,2024-01-07\n"
    project.write("events/a.csv", "subject_id,time,code,numeric_value\n" + rows)
    project.run(table={}, events={"max_bad_rows": 2})
    assert [len(project.store.ls(subject=subject)) for subject in (1, 50, 8, 7)] == [1, 1, 1, 0]
