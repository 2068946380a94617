"""The lines that a run's summary has only when there is something to point out."""

import polars as pl

from tests.support import day, windowed


def test_partial_dates_and_rows_in_two_files(project):
    for name in "ab":
        project.write(f"events/{name}.csv", f"subject_id,time,code\n1,{day(1)},A\n")
    project.write("events/c.csv", "subject_id,time,code\n1,2023-05,B\n")
    text = str(project.run(table={}, events={"repeated_rows": "keep"}))
    assert "a month or a year for a time, which count from its end: 1\n" in text
    assert "1 rows are in more than one file, and are kept" in text


def test_a_long_list_of_files_is_cut_short(project):
    header = "person_id,gender_concept_id,race_concept_id,ethnicity_concept_id,year_of_birth"
    project.write("events/person.csv", f"{header}\n1,8507,0,0,1950\n")
    for number in range(23):
        project.write(f"events/local_{number}.csv", "a\n1\n")
    assert ", and 3 more (--json lists all)" in str(project.run(events={"format": "omop"}))


def test_rows_without_events_or_splits_and_a_block_without_patterns(project):
    project.events(*[(subject, day(1), "A") for subject in range(10)], name="events/data/0.parquet")
    splits = pl.DataFrame({"subject_id": range(9), "split": "train"})
    project.write("events/metadata/subject_splits.parquet", splits)
    path = project.labels(*[(s, day(2), "train", s % 2 == 0) for s in range(12)])
    project.write(path.name, pl.read_parquet(path).drop("split"))
    text = str(project.run({"kind": "patterns", "selection": "jep"}))
    assert "rows of subjects with no events: 2\n" in text
    assert "as given, but drawn for 3 rows" in text
    assert "w: frequent patterns 1" in text
    assert "'w' has no columns, because no pattern was kept" in text


def test_a_fit_applied_to_its_own_subjects_with_codes_missing(project):
    project.events(*[(subject, day(1), code) for subject in range(20) for code in "ABCDEFG"])
    project.labels(*[(subject, day(2)) for subject in range(20)])
    pipeline = project.pipeline(windowed())
    project.run_spec(pipeline)
    project.events(*[(subject, day(1), "A") for subject in range(20)])
    project.write("labels.parquet", pl.read_parquet(project.labels_path).drop("split"))
    text = str(project.run_spec(pipeline | {"name": "applied", "features": {}, "fitted": "p"}))
    assert "6 of the 7 codes of 'w' are absent: B, C, D, E, F, ... (--json lists all)" in text
    assert "20 rows have the id of a subject that it learned" in text
