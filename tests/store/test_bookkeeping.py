"""The store's small files, when they are damaged, left behind, or changed by another process."""

import os
from types import SimpleNamespace

import pytest

from ehrscale.core.errors import DataError, StoreError
from ehrscale.stages import staging
from ehrscale.store import leases
from ehrscale.store.backend import Backend
from ehrscale.store.files import Files
from tests.support import day


@pytest.fixture
def stored(project):
    project.events((1, day(1), "A"))
    project.run()
    return project


@pytest.mark.parametrize("content", ["{", "{}", "[]"])
@pytest.mark.parametrize(
    ("path", "advice"), [("ehrscale-store.json", "Restore it"), ("tags/p/best.json", "Remove it")]
)
def test_a_damaged_file_is_named(stored, path, advice, content):
    stored.write(f"store/{path}", content)
    with pytest.raises(StoreError, match=f"{path} is damaged. {advice}"):
        stored.store.ls()


def test_a_tag_that_is_removed_while_tags_are_listed_is_left_out(stored, monkeypatch):
    for tag in ("kept", "removed"):
        stored.store.tag("p@1", tag)
    names = Files.names

    def list_and_remove(files, folder):
        found = names(files, folder)
        if folder == "tags/p":
            files.delete(["tags/p/removed.json"])
        return found

    monkeypatch.setattr(Files, "names", list_and_remove)
    assert stored.store.describe("p")["tags"] == ["kept"]


def test_a_name_cannot_lead_out_of_the_store(stored):
    with pytest.raises(StoreError, match="name"):
        stored.store.ls("../p")


def damage_receipts(project):
    paths = list((project.folder / "store/receipts").iterdir())
    assert paths
    for path in paths:
        path.write_text("{")
    return paths


def test_a_damaged_receipt_costs_only_its_work(stored):
    stored.labels((1, day(2)))
    expected = stored.table()
    damage_receipts(stored)
    assert stored.table(name="again") == expected


def test_gc_removes_damaged_receipts_and_old_scratch_files(stored):
    receipts = damage_receipts(stored)
    old, young = (stored.write(f"store/temporary/{name}", "") for name in ("old", "young"))
    os.utime(old, (0, 0))
    stored.store.gc()
    assert [path for path in (*receipts, old, young) if path.exists()] == [young]


def test_gc_removes_nothing_once_its_lease_has_lapsed(stored, monkeypatch):
    receipts = damage_receipts(stored)
    monkeypatch.setattr(leases, "LIFETIME_SECONDS", 0)
    with pytest.raises(StoreError, match="gc was paused"):
        stored.store.gc()
    assert all(path.exists() for path in receipts)


def test_tagging_waits_for_another_editor(stored, monkeypatch):
    other = leases.Lease(Backend(stored.store.url).files, "edit", "edit").__enter__()
    tags_meanwhile = []

    def let_the_other_finish(low, high):
        tags_meanwhile.append(stored.store.describe("p")["tags"])
        other.__exit__()
        return 0

    monkeypatch.setattr(leases, "random", SimpleNamespace(uniform=let_the_other_finish))
    stored.store.tag("p@1", "best")
    assert (tags_meanwhile, stored.store.describe("p")["tags"]) == ([[]], ["best"])


def test_a_file_that_grows_while_it_is_read_stops_the_run(project, monkeypatch):
    content = f"subject_id,time,code\n1,{day(1)},A\n"
    project.write("events/0.csv", content)
    add = staging.SourceTally.add

    def add_and_grow(tally, batch):
        project.write("events/0.csv", f"{content}2,{day(1)},A\n")
        add(tally, batch)

    monkeypatch.setattr(staging.SourceTally, "add", add_and_grow)
    with pytest.raises(DataError, match=r"0\.csv changed while it was read"):
        project.run(table={})
