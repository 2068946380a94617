"""What `init` makes of unusual tables."""

import fsspec
import pytest
import yaml

import ehrscale
from ehrscale.core.errors import DataError, SpecError

NOON = "2024-01-13 12:00"
LABS = f"subject_id,time,code\n1,{NOON},K\n"


@pytest.mark.parametrize(
    ("content", "settings", "check"),
    [
        (
            f"subject_id,time,code,dose\n1,{NOON},K,4\n",
            {"time": "time", "code": "code", "value": None},
            "is one of these its value? [dose]",
        ),
        (f"subject_id,time\n1,{NOON}\n", {"time": "time", "event": "VISITS"}, ""),
        (f"subject_id,time,value\n1,{NOON},4\n", {"time": "time", "columns": ["value"]}, ""),
        (f"subject_id,recorded,code\n1,{NOON},K\n", {"time": "recorded", "code": "code"}, ""),
        (
            "subject_id,entryoffset,code\n1,90,K\n",
            {"time": "entryoffset", "elapsed": "min", "code": "code"},
            "",
        ),
        (
            "subject_id,elapsed,code\n1,36:15,K\n",
            {"time": "elapsed", "elapsed": "hh:mm", "code": "code"},
            "",
        ),
        (
            f"subject_id,time,code,discharge_to\n1,{NOON},K,home\n",
            {"time": "time", "code": "code"},
            "they may need a time of their own: [discharge_to]",
        ),
        (
            f"subject_id,dod,storetime\n1,{NOON},{NOON}\n",
            {"event": "MEDS_DEATH", "time": "dod", "skip_empty": True, "known_time": None},
            "does one say when a row was recorded? [storetime]",
        ),
        (
            "subject_id,dob,stage\n1,1950-01-13,3\n",
            {"event": "MEDS_BIRTH", "time": "dob", "skip_empty": True},
            "",
        ),
    ],
)
def test_a_draft_of_one_table_runs(project, content, settings, check):
    draft = project.folder / "draft.yaml"
    text = ehrscale.init(project.write("visits.csv", content), output=draft)
    first, *others = yaml.safe_load(text)["events"]["tables"]
    assert first == {"path": "visits.csv", "subject": "subject_id", **settings}
    assert check in text
    assert project.run_spec(draft).summary()["events"]["stored"] == 1 + len(others)


def test_labels_with_no_times(project):
    labels = project.write("outcomes.csv", "subject_id,died\n1,1\n")
    text = ehrscale.init(project.write("labs.csv", LABS), labels)
    assert yaml.safe_load(text)["cohort"]["label"] == "died"
    assert "CHECK: the file has no times. Add them, or use `at`." in text


def test_other_files_in_a_folder_are_named(project):
    project.write("extract/labs.csv", LABS)
    project.write("extract/labs.bak", LABS)
    text = ehrscale.init(project.folder / "extract", output=project.folder / "draft.yaml")
    assert "no ending of a table: [extract/labs.bak]" in text


def test_a_file_that_is_named_needs_no_ending(project):
    text = ehrscale.init(project.write("labs", LABS), output=project.folder / "draft.yaml")
    assert [table["path"] for table in yaml.safe_load(text)["events"]["tables"]] == ["labs"]


def test_a_url_stays_as_it_is(tmp_path):
    url = f"memory://{tmp_path}/labs.csv"
    memory = fsspec.filesystem("memory")
    memory.pipe(url, LABS.encode())
    try:
        text = ehrscale.init(url)
    finally:
        memory.rm(url)
    assert yaml.safe_load(text)["events"]["tables"][0]["path"] == url


def test_a_set_of_physionet_is_recognised(project):
    stays = project.write("set-a/1.txt", "Time,Parameter,Value\n").parent
    draft = yaml.safe_load(ehrscale.init(stays, output=project.folder / "draft.yaml"))
    assert draft["events"] == {"format": "physionet2012", "path": "set-a"}
    assert draft["cohort"] == {"kind": "labels"}


def test_no_files():
    with pytest.raises(SpecError, match="at least one file"):
        ehrscale.init()


def test_no_table_of_events(project):
    with pytest.raises(DataError, match=r"(?s)None of these files looks like.*subject's id"):
        ehrscale.init(project.write("prices.csv", "drug,price\naspirin,1\n"))


def test_too_many_tables(project):
    for number in range(61):
        project.write(f"extract/{number}.csv", f"subject_id,x{number}\n1,1\n")
    with pytest.raises(SpecError, match="holds 61 files of several kinds"):
        ehrscale.init(project.folder / "extract")
