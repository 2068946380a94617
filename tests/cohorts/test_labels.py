import polars as pl
import pytest

from ehrscale.errors import DataError, SpecError
from tests.support import day

HEADER = "subject_id,prediction_time,boolean_value\n"


def cohort(project, content, name="labels.csv", **options):
    project.write(name, content)
    return project.run(cohort={"splits": {"train": 1}, **options}).features.rows()


@pytest.fixture
def known(project):
    project.events(*[(i, day(1), "A", i) for i in range(1, 9)])
    return project


def test_labels_are_joined_by_key_and_every_row_stays(known):
    known.labels((8, day(2)), (99, day(2)), (3, day(0)), (3, day(2)), (3, day(2)))
    result = known.run({"kind": "windowed", "windows": "all", "aggregations": "last"}, partitions=4)
    table = result.features.to_polars()
    assert table["subject_id"].to_list() == [3, 3, 3, 8, 99]
    assert table["w/A/all/last"].to_list() == [None, 3, 3, 8, None]
    assert result.summary()["cohort"]["rows_without_events"] == 1


def test_a_subjects_rows_share_a_split_under_any_partitioning(project):
    project.events(*[(i, day(1), "A") for i in range(2000)])
    rows = "".join(f"{i},{day(at)},1\n" for i in range(2000) for at in (2, 3, 4))
    project.write("labels.csv", HEADER + rows)
    one, four = (project.run(partitions=count).features.rows() for count in (1, 4))
    assert one.equals(four)
    assert len(one.select("subject_id", "split").unique()) == 2000
    shares = dict(one["split"].value_counts(normalize=True).rows())
    assert shares == pytest.approx({"train": 0.7, "tuning": 0.15, "held_out": 0.15}, abs=0.03)
    assert not one.equals(project.run(cohort={"seed": 1}).features.rows())


def test_a_subject_in_two_splits_is_refused(known):
    known.labels((1, day(2), "train"), (1, day(3), "test"))
    with pytest.raises(DataError, match=r"in held_out \(.*line 2\) and in train \(.*line 1\)"):
        known.run()


def test_aces_output_with_its_null_columns(known):
    empty = {"integer_value": pl.Int64, "float_value": pl.Float64, "categorical_value": pl.String}
    labels = pl.DataFrame({"subject_id": 1, "prediction_time": day(2), "boolean_value": True})
    labels = labels.with_columns(pl.lit(None, dtype).alias(name) for name, dtype in empty.items())
    known.write("aces/train/0.parquet", labels)
    known.write("aces/train/1.parquet", labels.clear())
    known.labels_path = known.folder / "aces"
    assert known.run(cohort={"splits": {"train": 1}}).features.rows()["label"].to_list() == [True]


def test_spellings_of_labels(known):
    words = ["TRUE", "no", "1.0", "0", "", "NA"]
    content = HEADER + "".join(f"{i},{day(2)},{word}\n" for i, word in enumerate(words, 1))
    assert cohort(known, content)["label"].to_list() == [True, False, True, False, None, None]


def test_named_columns_and_types(known):
    content = "id;at;stage\n1;2024-01-05;2\n2;2024-01-05;3\n"
    names = {"subject": "id", "time": "at", "label": "stage"}
    with pytest.raises(DataError, match="line 2: its label is not true or false"):
        cohort(known, content, **names)
    assert cohort(known, content, **names, label_type="class")["label"].to_list() == ["2", "3"]
    assert cohort(known, content, **names, label_type="number")["label"].to_list() == [2, 3]


@pytest.mark.parametrize(
    ("event_id", "label_id", "message"),
    [
        (7, "007", "line 3: .*leading zeros"),
        ("007", "7", "line 3: .*leading zeros"),
        (7, "7.0", r"line 3: .*trailing '\.0'"),
        ("7.0", "7", r"line 3: .*trailing '\.0'"),
        (7, "P7", "line 3: .*plain integers"),
    ],
)
def test_a_near_miss_is_named_though_other_subjects_match(project, event_id, label_id, message):
    project.events((type(event_id)(1), day(1), "A"), (event_id, day(1), "A"))
    project.write("labels.csv", f"{HEADER}1,{day(2)},1\n{label_id},{day(2)},1\n")
    with pytest.raises(DataError, match=message):
        project.run(partitions=16)
    assert project.store.ls() == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{HEADER}100,{day(2)},1\n", "None of the 1 rows"),
        (f"{HEADER}1,{day(2)},1\n2,2024-02-30,1\n", "line 3: its prediction_time is not a real"),
        (f"{HEADER}1,2024-01-02T10:00Z,1\n", "events.timezone"),
        (HEADER, "has no rows"),
        ("subject_id,time\n1,2024-01-02\n", "no column 'prediction_time'"),
        (f"subject_id,prediction_time,boolean_value,float_value\n1,{day(2)},1,2\n", "several"),
    ],
)
def test_bad_labels_publish_nothing(known, content, message):
    with pytest.raises(DataError, match=message):
        cohort(known, content)
    assert known.store.ls() == []


def test_a_model_needs_labels(known):
    known.write("labels.csv", f"subject_id,prediction_time,died\n1,{day(2)},1\n")
    with pytest.raises(DataError, match="Its columns are: subject_id, prediction_time, died"):
        known.run(model={"kind": "xgboost"})


def test_features_need_training_rows(known):
    known.labels((1, day(2), "held_out"))
    with pytest.raises(SpecError, match="no training rows"):
        known.run()


def test_a_few_chance_matches_are_refused(project):
    project.events(*[(f"p{i}", day(1), "A") for i in range(30)])
    project.labels(("p0", day(2)), *[(f"P{i}", day(2)) for i in range(1, 30)])
    with pytest.raises(DataError, match="Only 1 of the 30 rows"):
        project.run()


def test_an_unread_split_column_is_not_passed_over(known):
    known.write("labels.csv", f"subject_id,prediction_time,data_split\n1,{day(2)},train\n")
    with pytest.raises(DataError, match="Set `split: data_split`"):
        known.run()


def test_a_missing_marker_is_no_class(known):
    content = f"subject_id,prediction_time,categorical_value\n1,{day(2)},NA\n2,{day(2)},None\n"
    assert cohort(known, content)["label"].to_list() == [None, "None"]
