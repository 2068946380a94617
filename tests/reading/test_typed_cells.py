"""Cells that Parquet and workbooks give a type of their own."""

from datetime import datetime, timedelta

import polars as pl
import pytest

from ehrscale.core.errors import DataError
from tests.reading.helpers import HEADER, NOON, lines, numbers, read, workbook

ORIGIN = datetime(1970, 1, 1)


def test_durations_and_half_floats_in_parquet(project):
    rows = pl.DataFrame({"subject_id": [1], "time": [timedelta(minutes=90)], "code": ["K"]})
    rows = rows.with_columns(numeric_value=pl.lit(4.5, pl.Float16))
    events = read(project, rows, "a.parquet", elapsed="h")
    assert events.select("time", "numeric_value").rows() == [(ORIGIN + timedelta(hours=1.5), 4.5)]


def test_a_nested_column_is_refused(project):
    rows = pl.DataFrame({"subject_id": [1], "time": [NOON], "code": [["K", "NA"]]})
    with pytest.raises(DataError, match="column 'code' holds large_list"):
        read(project, rows, "a.parquet")


def test_true_and_false_in_a_workbook_equal_those_in_text(project):
    rows = [(1, NOON, "smoker", True), (2, NOON, "smoker", False)]
    typed = read(project, workbook(HEADER.split(","), *rows), "a.xlsx")
    (project.folder / "events/a.xlsx").unlink()
    written = read(
        project,
        lines(
            *(
                ",".join(map(str, row)).replace("True", "true").replace("False", "false")
                for row in rows
            )
        ),
    )
    assert typed.equals(written)


def test_a_joined_table_whose_files_differ_in_type(project):
    project.write("results/a.parquet", pl.DataFrame({"test": [1], "result": [1.5]}))
    project.write("results/b.csv", "test,result\n2,2.5\n")
    rows = lines(f"1,{NOON},K,1", f"2,{NOON},K,2", header="subject_id,time,code,test")
    join = {"path": str(project.folder / "results"), "on": "test"}
    assert numbers(read(project, rows, join=join, value="result")) == [1.5, 2.5]


def test_the_smallest_of_typed_numbers(project):
    path = project.write("results.parquet", pl.DataFrame({"test": [1, 1], "result": [10.0, 9.0]}))
    rows = lines(f"1,{NOON},K,1", header="subject_id,time,code,test")
    join = {"path": str(path), "on": "test", "several": "smallest"}
    assert numbers(read(project, rows, join=join, value="result")) == [9]


@pytest.mark.parametrize(("cell", "cause"), [("soon", "is no date"), ("01/03/2024", "day_first")])
def test_a_date_in_a_filter_must_be_clear(project, cell, cause):
    rows = lines(f"1,{NOON},K,1,{cell}", header=f"{HEADER},signed")
    with pytest.raises(DataError, match=cause):
        read(project, rows, where={"signed": {"since": "2024-02-01"}})
