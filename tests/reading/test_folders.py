"""Folders, archives and formats. No file vanishes."""

import io
import struct
import zipfile

import deltalake
import polars as pl
import pyarrow as pa
import pytest

from ehrscale.core.errors import DataError, SpecError
from ehrscale.sources.endings import stem
from tests.reading.helpers import NOON, advice, lines, read, run_table
from tests.support import cohort_of, day


def one(subject):
    return lines(f"{subject},{NOON},K,1")


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return content.getvalue()


def subjects(project, **table):
    return read(project, **table)["subject_id"].to_list()


def test_b9_hive_folders_are_columns(project):
    project.events(*((n, day(1), "A") for n in (1, 2)))
    for subject, split in ((1, "train"), (2, "held_out")):
        rows = pl.DataFrame({"subject_id": [subject], "prediction_time": day(2)})
        project.write(f"cohort/split={split}/site=St%20Mary/part-0.parquet", rows)
    project.labels_path = project.folder / "cohort"
    rows = cohort_of(project, project.run(cohort={"attributes": {"site": "site"}}))
    assert rows.select("split", "site").rows() == [("train", "St Mary"), ("held_out", "St Mary")]


def test_b9_hive_folders_are_columns_of_a_joined_table(project):
    project.write("people/site=A/0.csv", "subject_id,age\n1,70\n")
    project.write("people/site=__HIVE_DEFAULT_PARTITION__/0.csv", "subject_id,age\n2,70\n")
    join = {"path": project.folder / "people", "on": "subject_id"}
    events = read(project, one(1) + f"2,{NOON},K,1", code="{site|none}", join=join)
    assert events["code"].to_list() == ["A", "none"]


def test_b10_each_file_is_read_or_named(project):
    files = {"a.csv": one(1), "b.zip": zipped({"in/b.csv": one(2), "__MACOSX/._b.csv": "x"})}
    files |= {"c.dat": one(3), "_d.csv": one(4)}
    debris = ["_SUCCESS", ".a.csv.crc", "~$a.xlsx", "Thumbs.db", "README.txt", "_temporary/0.csv"]
    for name, content in (files | dict.fromkeys(debris, "x")).items():
        project.write(f"events/{name}", content)
    folder = project.folder / "events"
    with pytest.raises(DataError, match=r"c\.dat has no ending of a table.*\.csv.*glob"):
        subjects(project)
    assert subjects(project, path=folder / "*.csv") == [1, 4]
    (folder / "c.dat").rename(folder / "c.csv")
    assert subjects(project) == subjects(project, path=folder / "*") == [1, 2, 3, 4]


def test_b10_a_glob_takes_in_the_folders_that_it_matches(project):
    project.write("events/2023.csv/part-0.csv", one(1))
    project.write("events/2024.csv", one(2))
    assert subjects(project, path=project.folder / "events/*.csv") == [1, 2]


def test_b10_a_stray_file_among_meds_shards(project):
    project.events((1, day(1), "A"))
    project.write("events/1.csv", one(2))
    with pytest.raises(DataError, match=r"1\.csv is no \.parquet file"):
        project.run()


@pytest.mark.parametrize("within", ["", "/*/*.parquet", "/site=A"])
def test_b12_a_delta_table_is_read_through_its_log(project, within):
    folder = project.folder / "events"
    rows = pl.DataFrame({"subject_id": [1, 2, 3], "time": day(1), "code": "K", "site": "A"})
    deltalake.write_deltalake(folder, rows.with_columns(subject_id=9), partition_by="site")
    assert subjects(project, path=f"{folder}{within}") == [9, 9, 9]
    deltalake.write_deltalake(folder, rows, mode="overwrite")
    deltalake.DeltaTable(folder).delete("subject_id = 2")
    events = read(project, path=f"{folder}{within}", code="{code}//{site}")
    assert events.select("subject_id", "code").rows() == [(1, "K//A"), (3, "K//A")]


def test_b12_a_delta_table_that_lacks_a_file(project):
    folder = project.folder / "events"
    for subject in (1, 2):
        rows = pl.DataFrame({"subject_id": [subject], "time": day(1), "code": "K"})
        deltalake.write_deltalake(folder, rows, mode="append")
    (gone := next(folder.glob("*.parquet"))).unlink()
    with pytest.raises(DataError, match=gone.name):
        read(project)


def test_b12_a_delta_table_with_mapped_columns_is_refused_until_exported(project):
    folder = project.folder / "events"
    rows = pl.DataFrame({"subject_id": [1], "time": day(1), "code": "K"})
    deltalake.write_deltalake(folder, rows, configuration={"delta.columnMapping.mode": "name"})
    with pytest.raises(DataError, match=r"column mapping.*Export its current rows"):
        read(project)
    assert subjects(project, path=project.write("export.parquet", rows)) == [1]


@pytest.mark.parametrize("retyped", ["SALT", "Salt.", "\uff33alt"])
def test_a_retyped_parent_is_no_new_ancestor(project, retyped):
    project.write("events/a.csv", lines(f"1,{NOON},K,1", f"1,{NOON},CL,1"))

    project.labels((1, day(30)))

    def columns(*rows):
        names = {"path": project.write("names.csv", lines(*rows, header="code,parent"))}
        block = {"kind": "windowed", "windows": "all", "aggregations": "count"}
        result = project.run(
            block | {"codes": "*", "hierarchy": "source"},
            table={},
            events={"dictionaries": names},
        )
        return set(result.features.columns["code"])

    with pytest.raises(DataError, match=r"names\.csv has the parents.*Spell them alike"):
        columns("K,Salt", f"CL,{retyped}")
    assert columns("K,Salt", "CL,Salt") == {"K", "CL", "Salt"}
    assert {"Salt", retyped} <= columns("K,Salt", f"CL,{retyped}", "Salt,", f"{retyped},")


@pytest.mark.slow
def test_b13_a_renamed_folder_moves_its_rows(project):
    rows = pl.DataFrame({"time": [day(1)], "code": "K"})
    for subject in range(1000, 1520):
        project.write(f"events/{subject}/labs.parquet", rows)
    assert 1519 in subjects(project, subject="{folder}")
    (project.folder / "events/1519").rename(project.folder / "events/1600")
    assert subjects(project, subject="{folder}") == [*range(1000, 1519), 1600]


def test_b14_any_file_may_say_that_it_has_no_quoting(project):
    rows = [f"1\t{NOON}\t{code}\t1" for code in ('"5 inch', "K", 'a "b', "K")]
    project.write("events/a.csv", lines(*rows, header="subject_id\ttime\tcode\tnumeric_value"))
    [fix] = advice(lambda: read(project), "quoting")
    assert read(project, **fix)["code"].to_list() == ['"5 inch', "K", "K", 'a "b']


def test_a_bad_row_of_a_dictionary_does_not_vanish(project):
    names = {
        "path": project.write("names.csv", "code,description\nK,potassium\nNA,sodium, serum\n")
    }
    [fix] = advice(lambda: read(project, one(1), events={"dictionaries": names}), "skip_bad_rows")
    result = run_table(project, events={"dictionaries": names | fix})
    assert result.events.profile()["description"].to_list() == ["potassium"]


@pytest.mark.parametrize(("flags", "method", "cause"), [(0, 9, "Deflate64"), (1, 8, "password")])
def test_b17_an_archive_that_cannot_be_unpacked(project, flags, method, cause):
    content = bytearray(zipped({"a.csv": one(1)}))
    struct.pack_into("<HH", content, content.index(b"PK\x01\x02") + 8, flags, method)
    with pytest.raises(DataError, match=rf"a\.zip.*{cause}.*Unpack it"):
        read(project, bytes(content), "a.zip")
    assert subjects(project, path=project.write("unpacked/a.csv", one(1)).parent) == [1]


def test_b18_zstandard(project):
    packed = pa.compress(one(1).encode(), "zstd", asbytes=True)
    assert read(project, packed, "a.csv.zst")["subject_id"].to_list() == [1]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("a.feather", "Feather"),
        ("a.jsonl", "JSON"),
        ("a.dta", "Stata"),
        ("a.sqlite", "SQLite"),
        ("a.tar.gz", "archive"),
        ("a.bin", "no ending of a table|no text file"),
    ],
)
def test_b18_other_formats_are_refused_for_their_true_cause(project, name, cause):
    path = project.write(f"events/{name}", b"SQLite format 3\0\x10\0\x01\x01")
    for given in (path, path.parent):
        with pytest.raises(DataError, match=cause):
            read(project, path=given)
    path.unlink()
    assert read(project, one(1), "a.csv")["subject_id"].to_list() == [1]


def test_b20_windows_paths():
    assert stem(r"C:\mimic\hosp\patients.csv.gz") == "patients"


def test_b21_exported_labels_lie_in_a_folder_of_their_task(project):
    project.events((1, day(1), "A"))
    project.labels((1, day(2), "train", True))
    project.run().events.to_meds(project.folder / "meds")
    [path] = (project.folder / "meds/tasks").glob("p/**/*.parquet")
    assert pl.read_parquet(path).rows() == [(1, day(2), True)]


def test_b21_a_fourth_split_is_mapped_or_left_out(project):
    project.events(*((n, day(1), "A") for n in (1, 2, 3)), name="events/data/0.parquet")
    splits = pl.DataFrame({"subject_id": [1, 2, 3], "split": ["train", "External", "pilot"]})
    project.write("events/metadata/subject_splits.parquet", splits)
    project.write("labels.parquet", splits.select("subject_id", prediction_time=day(2)))
    with pytest.raises(DataError, match=r"cohort\.split_names"):
        project.run()
    result = project.run(cohort={"split_names": {"external": "held_out", "pilot": None}})
    rows = cohort_of(project, result).select("subject_id", "split").rows()
    assert rows == [(1, "train"), (2, "held_out")]
    assert "split_names" in result.attrition["rule"][-1]
    with pytest.raises(SpecError, match="makes its own"):
        project.run(cohort={"split_names": {"pilot": None}, "splits": {"train": 1}})


def test_parquet_without_an_ending_is_read_once_it_has_one(project):
    rows = pl.DataFrame({"subject_id": [1], "time": day(1), "code": "K"})
    named = project.write("events/000000_0.parquet", rows)
    bare = named.rename(named.with_suffix(""))
    with pytest.raises(DataError, match=r"its own ending, such as \.parquet"):
        read(project, path=bare)
    bare.rename(named)
    assert subjects(project) == [1]


@pytest.mark.parametrize("marker", ["metadata/00001.metadata.json", ".hoodie/hoodie.properties"])
def test_iceberg_and_hudi_tables_are_refused_until_exported(project, marker):
    rows = pl.DataFrame({"subject_id": [1], "time": day(1), "code": "K"})
    project.write("events/data/0-0a1b2c3d-0000-4000-8000-0a1b2c3d4e5f.parquet", rows)
    project.write(f"events/{marker}", "{}")
    with pytest.raises(DataError, match=r"Iceberg or Hudi.*Export"):
        read(project, path=project.folder / "events/data")
    assert subjects(project, path=project.write("export.parquet", rows)) == [1]
