import polars as pl
import pytest

from ehrscale.core.errors import DataError, SpecError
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
        (f"{HEADER}1,{day(2)},1\n1,{day(2)},0\n", "with another label"),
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


HOURLY = "HR|Sepsis|Died|ICULOS\n"


@pytest.fixture
def hourly(project):
    """A file for each patient, with labels among its columns."""
    stays = {"a/1": "0001", "a/2": "0111", "b/3": "0000", "b/4": "0"}
    for name, flags in stays.items():
        died = {"a/1": "Expired", "a/2": "?"}.get(name, "alive")
        rows = [f"80|{flag}|{died}|{hour}\n" for hour, flag in enumerate(flags, 1)]
        project.write(f"events/{name}.psv", HOURLY + "".join(rows))
    common = {"subject": "{file}", "time": "ICULOS", "elapsed": "h"}
    labels = {"kind": "labels", "path": project.folder / "events", **common, "splits": {"train": 1}}

    def run(columns="*", **cohort):
        pipeline = project.pipeline(table=common | {"columns": columns})
        features = {"w": {"kind": "windowed", "windows": "all", "aggregations": "count"}}
        return project.run_spec(pipeline | {"cohort": labels | cohort, "features": features})

    return run


def test_a_column_that_supplies_the_label_supplies_no_feature(hourly):
    result = hourly(label="Sepsis", attributes={"died": "Died"})
    assert result.features.columns["code"].to_list() == ["HR"]
    assert result.features.rows()["label"].sum() == 4
    with pytest.raises(SpecError, match="'Sepsis', which supplies the label"):
        hourly(["HR", "sepsis"], label="Sepsis")


def test_a_label_for_each_stay_through_a_map(hourly):
    result = hourly(label="Died", values={"expired": True, "Alive": False}, per="stay", offset="2h")
    assert result.features.rows()["label"].to_list() == [True, None, False, False]
    assert "rows with no label, which are not learned from: 1" in str(result)
    with pytest.raises(DataError, match=r"\.psv, line 2: this stay's rows differ"):
        hourly(label="Sepsis", per="stay")


def test_a_stay_that_is_positive_or_over_by_then_is_not_at_risk(hourly):
    result = hourly(label="Sepsis", per="stay", combine="any", offset="1h", stay_end="ICULOS")
    assert result.features.rows().select("subject_id", "label").rows() == [(1, True), (3, False)]


def test_splits_by_an_attribute_from_the_path(hourly):
    options = {"label": "Sepsis", "attributes": {"site": "{folder}"}, "group_by": "site"}
    rows = hourly(**options, splits=None, split_values={"held_out": "b"}).features.rows()
    assert set(rows.select("site", "split").rows()) == {("a", "train"), ("b", "held_out")}
    with pytest.raises(DataError, match="no row has the site 'c'"):
        hourly(**options, splits=None, split_values={"held_out": "c"})


def test_a_persons_stays_share_a_split(project):
    project.events(*[(stay, day(1), "A") for stay in range(300)])
    rows = "".join(
        f"{stay},1,P{stay // 3},{'test' if stay % 2 else 'train'}\n" for stay in range(300)
    )
    project.write("labels.csv", f"subject_id,boolean_value,person,split\n{rows}")
    options = {"at": "20000d", "attributes": {"person": "person"}, "group_by": "person"}
    with pytest.raises(DataError, match="100 values of 'person' lie in several"):
        project.run(cohort=options, partitions=4)
    rows = project.run(cohort=options | {"split": None}, partitions=4).features.rows()
    assert (len(rows), len(rows.unique(["person", "split"])), rows["split"].n_unique()) == (
        300,
        100,
        3,
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_labels_as_a_spreadsheet_saves_them(known, encoding):
    content = (
        "Séjours\r\n\r\nSubject ID;Prediction Time;Float Value\r\n1;13.01.2024 12:00;1,5\r\n;;\r\n"
    )
    assert cohort(known, content.encode(encoding)).row(0) == (1, day(13), 1.5, "train")


def test_an_attribute_may_be_called_drawn(project):
    project.events((1, day(0), "K"))
    content = "subject_id,prediction_time,blood\n1,2024-01-03,at home\n"
    rows = cohort(project, content, attributes={"drawn": "blood"})
    assert rows["drawn"].to_list() == ["at home"]


@pytest.mark.parametrize(("offset", "scores"), [("0", ["3", None]), ("24h", ["3", "9"])])
def test_a_stays_attribute_comes_from_no_row_after_the_prediction(project, offset, scores):
    project.events((1, day(1), "A"), (2, day(1), "A"))
    rows = [(1, day(2), 3), (1, day(3), 4), (2, day(2), ""), (2, day(3), 9)]
    lines = "".join(f"{subject},{time},1,{score}\n" for subject, time, score in rows)
    project.write("labels.csv", f"subject_id,prediction_time,boolean_value,news\n{lines}")
    options = {"per": "stay", "offset": offset, "attributes": {"news": "news"}}
    result = project.run(cohort=options | {"splits": {"train": 1}})
    assert result.features.rows()["news"].to_list() == scores
