"""Rarer ways to write a table, or its mapping, that still give the right events."""

import io
import zipfile
from datetime import datetime, timedelta

import polars as pl
import pytest
import xlsxwriter

from tests.reading.helpers import HEADER, NOON, lines, numbers, read, workbook
from tests.reading.test_unreadable import zipped
from tests.support import day


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [4.5, 2.5, None, None]), ({"decimal": ","}, [4.5, 2.5, 1.234, None])],
)
def test_free_text_beside_decimal_commas(project, options, expected):
    cells = ["4,5;", ";2,5", ";1,234", ";1.234"]
    rows = [f"{subject};{NOON};K;{pair}" for subject, pair in enumerate(cells)]
    content = lines(*rows, header="subject_id;time;code;numeric_value;note")
    assert numbers(read(project, content, value_otherwise="note", **options)) == expected


def test_a_default_with_a_point_is_a_number_beside_decimal_commas(project):
    content = lines(f"1;{NOON};K;4,5", f"2;{NOON};K;", header="subject_id;time;code;dose")
    assert numbers(read(project, content, value="{dose|1.250}", decimal=",")) == [4.5, 1.25]


def test_a_template_over_a_typed_number_falls_back_on_text(project):
    rows = {"subject_id": [1, 2], "time": day(1), "code": "K", "loss": [1.125, None], "gain": "2,5"}
    table = {"value": ["-{loss}", "gain"], "decimal": ","}
    assert numbers(read(project, pl.DataFrame(rows), "a.parquet", **table)) == [-1.125, 2.5]


def test_a_template_that_yaml_took_for_a_mapping(project):
    content = f"time,code\n{NOON},K\n"
    assert read(project, content, "7.csv", subject={"file": None})["subject_id"].to_list() == [7]


def test_a_filter_on_an_optional_column_that_is_absent(project):
    assert numbers(read(project, lines(f"1,{NOON},K,4"), where={"{?status}": "final"})) == [4]


def test_a_joined_table_in_partitions_of_which_one_is_empty(project):
    stay = pl.DataFrame({"subject_id": [1], "bed": [7]})
    project.write("wards/ward=east/0.parquet", stay.clear())
    project.write("wards/ward=north/0.parquet", stay)
    join = {"path": project.folder / "wards", "on": "subject_id"}
    events = read(project, lines(f"1,{NOON},K,4"), join=join, code="{code}//{ward}")
    assert events["code"].to_list() == ["K//north"]


def test_small_files_that_differ_are_read_by_one_task(project):
    for subject in range(3):
        content = lines(f"{subject},{NOON},K,{subject}")
        project.write(f"events/{subject:02}.csv", content.replace(",", ",\t"[subject % 2]))
    assert numbers(read(project, one_per="code")) == [0, 1, 2]


def test_a_marker_that_is_also_an_empty_cell_leaves_a_fact_static(project):
    content = lines("1,NULL,height,180", f"1,{NOON},K,NULL")
    events = read(project, content, static=True, missing="NULL")
    assert events.select("time", "code").rows() == [(None, "height")]


def test_a_glob_within_an_archive(project):
    members = [(f"{name}.csv", lines(f"1,{NOON},{name},4")) for name in ("lab1", "lab2", "drug")]
    archive = project.write("extract.zip", zipped(*members))
    assert read(project, path=f"{archive}/lab*.csv")["code"].to_list() == ["lab1", "lab2"]


def test_durations_in_a_workbook(project):
    spans = [timedelta(hours=-1.5), timedelta(hours=36, minutes=15, seconds=30)]
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        sheet, elapsed = book.add_worksheet(), book.add_format({"num_format": "[h]:mm:ss"})
        sheet.write_row(0, 0, ["subject_id", "code", "time"])
        for row, span in enumerate(spans, 1):
            sheet.write_row(row, 0, [1, "K"])
            sheet.write_number(row, 2, span / timedelta(days=1), elapsed)
    events = read(project, content.getvalue(), "a.xlsx", elapsed="hh:mm")
    assert events["time"].to_list() == [datetime(1970, 1, 1) + span for span in spans]


def test_a_workbook_with_no_styles(project):
    with zipfile.ZipFile(io.BytesIO(workbook(HEADER.split(","), [1, NOON, "K", 4]))) as book:
        members = [(name, book.read(name)) for name in book.namelist() if "styles" not in name]
    assert numbers(read(project, zipped(*members), "a.xlsx")) == [4]
