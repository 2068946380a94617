"""Files, and mappings of them, that stop a run with the cause."""

import io
import os
import sys
import zipfile
from datetime import timedelta

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ehrscale.core.errors import DataError, SpecError
from tests.reading.helpers import HEADER, NOON, lines, read_source, run_table, workbook
from tests.support import day

ROW = f"1,{NOON},K,4"
TABLE = lines(ROW)
TYPED = pl.DataFrame({"subject_id": [1], "time": [day(1)], "code": ["K"]})
LOG = "_delta_log/00000000000000000000.json"


def zipped(*members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in members:
            archive.writestr(name, text)
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "table", "cause"),
    [
        ("a.csv", TABLE, {"from_path": r"site(?P<site>\d)"}, "does not fit `from_path`"),
        ("a.csv", f"subject_id,time\n1,{NOON}", {"columns": "*"}, "no column left for `columns`"),
        ("a.xlsx", workbook(HEADER.split(",")), {"sheet": "labs"}, "sheet 'labs'"),
        ("a.xlsx", workbook(), {}, "a.xlsx is empty"),
        ("a.zip", zipped((f"t/{LOG}", "{}")), {}, "a Delta table in an archive"),
        (LOG, "not JSON", {}, "Cannot read the log of the Delta table"),
        (
            "a.parquet",
            TYPED.with_columns(numeric_value=timedelta(hours=1)),
            {},
            "column 'numeric_value' holds Duration",
        ),
    ],
    ids=lambda given: given[:30] if isinstance(given, str) else "",
)
def test_a_file(project, name, content, table, cause):
    with pytest.raises(DataError, match=cause):
        run_table(project, content, name, **table)


def test_bytes_of_another_encoding_far_below_the_header(project):
    content = lines(*[ROW] * 200_000, f"1,{NOON},Température,37").encode("cp1252")
    with pytest.raises(DataError, match="is not utf-8 text"):
        run_table(project, content, encoding="utf-8")


def test_times_in_an_unknown_zone(project):
    times = pa.array([0], pa.timestamp("us", "Mars/Olympus"))
    content = io.BytesIO()
    pq.write_table(pa.table({"subject_id": [1], "time": times, "code": ["K"]}), content)
    with pytest.raises(DataError, match=r"column 'time' holds timestamp.*Olympus"):
        run_table(project, content.getvalue(), "a.parquet")


def test_a_workbook_that_is_too_large(project):
    os.truncate(project.write("events/a.xlsx", b"PK"), 50_000_001)
    with pytest.raises(DataError, match="over 50 MB, the limit for a workbook"):
        run_table(project)


def test_an_archive_with_one_name_twice(project):
    with pytest.warns(UserWarning, match="Duplicate name"):
        content = zipped(("a.csv", TABLE), ("a.csv", TABLE))
    with pytest.raises(DataError, match="two files of one name"):
        run_table(project, content, "a.zip")


def test_a_delta_table_without_its_library(project, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(DataError, match="with its 'delta' extra"):
        run_table(project, "{}", LOG)


def test_a_folder_that_cannot_be_listed(project, monkeypatch):
    project.write("events/a.csv", TABLE)
    closed = project.write("events/closed/b.csv", TABLE).parent
    scandir = os.scandir

    def guarded(path):  # A mode would not keep root out.
        if path == str(closed):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    with pytest.raises(DataError, match="Permission denied"):
        run_table(project)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("events", "events holds no table"),
        ("events/*.csv", r"no file matches .*events/\*\.csv"),
        (r"events\a.csv", "does not exist.* parted by /"),
    ],
)
def test_a_path_with_no_file(project, path, cause):
    (project.folder / "events").mkdir()
    with pytest.raises(DataError, match=cause):
        run_table(project, path=f"{project.folder}/{path}")


def test_two_tables_of_one_name(project):
    tables = [{"path": project.write(f"{file}.csv", TABLE), "name": "labs"} for file in "ab"]
    with pytest.raises(SpecError, match="two tables have one name"):
        read_source(project, {"format": "table", "tables": tables})


def test_a_dictionary_with_only_codes(project):
    dictionary = {"path": project.write("codes.csv", "code,meaning\nK,Potassium\n")}
    with pytest.raises(DataError, match="no column 'parent' or 'description'"):
        run_table(project, TABLE, events={"dictionaries": [dictionary]})


def test_a_join_on_a_column_that_the_table_lacks(project):
    join = {"path": project.write("stays.csv", "stay,ward\n1,north\n"), "on": "stay"}
    with pytest.raises(DataError, match=r"a\.csv has no column 'stay' to join on"):
        run_table(project, TABLE, join=join, code="{code}//{ward}")


def test_meds_has_no_options_for_text(project):
    project.write("events/0.parquet", TYPED.with_columns(time=pl.lit("01/02/2024")))
    with pytest.raises(DataError, match=r"day_first.* read these files with `format: table`"):
        project.run()
