"""MIMIC and OMOP, on their open demos and against queries that share no code with ehrscale."""

import csv
import gzip
import json
import shutil
from collections import Counter
from datetime import date, datetime, timedelta

import meds
import polars as pl
import pyarrow.parquet as pq
import pytest

import ehrscale
from ehrscale.core.errors import DataError, SpecError
from tests.support import REPOSITORY, Project, cohort_of

SHIPPED = {
    "mimic_iv_mortality": "mimic-iv-demo",
    "mimic_iv_readmission": "mimic-iv-demo",
    "mimic_iv_meds_mortality": "mimic-iv-demo-meds",
    "mimic_iii_mortality": "mimic-iii-demo",
    "omop_celecoxib_bleeding": "omop-gibleed",
    "omop_synthea_conditions": "omop-synthea27nj/Synthea27Nj_5.4.zip",
}
moment = datetime.fromisoformat


def table(path):
    with gzip.open(path, "rt") as file:
        return [{k.lower(): v for k, v in row.items()} for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("schemas"))


@pytest.fixture
def shipped(shared, open_data):
    def run(name, until="model", path=None, **overrides):
        overrides |= {"events.path": str(path or open_data(SHIPPED[name]))}
        file = REPOSITORY / f"pipelines/{name}.yaml"
        return shared.run_spec(file, overrides=overrides, until=until)

    return run


@pytest.mark.parametrize("name", SHIPPED)
def test_every_row_is_accounted_for_on_the_way_to_a_model(shipped, name):
    result = shipped(name, **{"model.rounds": 10})
    assert result.model.predict()["predicted_boolean_probability"].n_unique() > 10
    tables = result.events.tables()
    fates = tables["stored"] + tables["set_aside"] + tables["left_out"]
    assert (tables["rows"] + tables["extra"] == fates).all()
    assert (tables["stored"].sum(), tables["set_aside"].sum()) == (result.manifest.events.rows, 0)
    for source in result.manifest.events.sources:
        if source.url.endswith(".gz"):
            assert source.rows == len(pl.read_csv(source.url, infer_schema=False))
    assert result.features.columns["description"].count() > 100


def test_lab_counts_agree_with_the_meds_form(shipped, open_data):
    raw = pl.concat(shipped("mimic_iv_mortality", "events").events.batches())
    labs = raw.filter(pl.col("code").str.starts_with("LAB//"))
    other = pl.read_parquet(open_data("mimic-iv-demo-meds") / "data/*/*.parquet")
    item = pl.col("code").str.extract(r"^LAB//(5\d{4})\b").alias("item")
    from_tables, from_meds = (
        Counter(f.select("subject_id", item).drop_nulls().rows()) for f in (labs, other)
    )
    same = (
        "subject_id",
        "itemid",
        "charttime",
        "valueuom",
        "value",
        "valuenum",
        "hadm_id",
        "priority",
    )
    rows = table(open_data("mimic-iv-demo") / "hosp/labevents.csv.gz")
    copies = Counter(tuple(row[name] for name in same) for row in rows)
    repeats = Counter()
    for key, count in copies.items():
        repeats[int(key[0]), key[1]] += count - 1
    assert (from_tables.total(), repeats.total()) == (107_727, 178)
    assert from_tables - repeats == from_meds


def labels_of(shared, result):
    rows = cohort_of(shared, result)
    return {(subject, time): label for subject, time, label, *_ in rows.rows()}


@pytest.fixture
def admissions(open_data):
    return table(open_data("mimic-iv-demo") / "hosp/admissions.csv.gz")


@pytest.mark.parametrize("name", ["mimic_iv_mortality", "mimic_iv_meds_mortality"])
def test_mortality_at_admission_is_the_expire_flag(shared, shipped, admissions, name):
    result = shipped(name, "cohort", **{"cohort.offset": "0"})
    flags = {
        (int(a["subject_id"]), moment(a["admittime"])): a["hospital_expire_flag"] == "1"
        for a in admissions
    }
    assert labels_of(shared, result) == flags
    assert sum(flags.values()) == 15
    assert sum(a["deathtime"] > a["dischtime"] for a in admissions) == 4


def test_mortality_after_a_day(shared, shipped, admissions):
    expected = {
        (int(a["subject_id"]), time): bool(a["deathtime"])
        for a in admissions
        if (time := moment(a["admittime"]) + timedelta(days=1))
        < moment(a["deathtime"] or a["dischtime"])
    }
    assert labels_of(shared, shipped("mimic_iv_mortality", "cohort")) == expected


def test_readmission(shared, shipped, admissions):
    expected = {}
    for stay in (a for a in admissions if not a["deathtime"]):
        subject, left = stay["subject_id"], moment(stay["dischtime"])
        gaps = [moment(a["admittime"]) - left for a in admissions if a["subject_id"] == subject]
        is_back = any(timedelta(0) < gap <= timedelta(days=30) for gap in gaps)
        if timedelta(0) not in gaps:
            expected[int(subject), left] = is_back
    assert labels_of(shared, shipped("mimic_iv_readmission", "cohort")) == expected


def test_the_celecoxib_cohort_reconciles(shipped, open_data):
    folder, started = open_data("omop-gibleed"), {}
    for row in table(folder / "DRUG_EXPOSURE.csv.gz"):
        if row["drug_concept_id"] == "1118084":
            day = date.fromisoformat(row["drug_exposure_start_date"])
            started[row["person_id"]] = min(day, started.get(row["person_id"], day))
    bled = {
        row["person_id"]
        for row in table(folder / "CONDITION_OCCURRENCE.csv.gz")
        if row["condition_concept_id"] == "192671" and row["person_id"] in started
        if 0
        < (date.fromisoformat(row["condition_start_date"]) - started[row["person_id"]]).days
        <= 365
    }
    periods = table(folder / "OBSERVATION_PERIOD.csv.gz")
    ends = {p["person_id"]: date.fromisoformat(p["observation_period_end_date"]) for p in periods}
    followed = {person for person, day in started.items() if (ends[person] - day).days >= 365}
    persons = {row["person_id"] for row in table(folder / "PERSON.csv.gz")}
    last_day = sorted(ends[person] for person in persons)[-1 - len(persons) // 200]
    in_time = {person for person, day in started.items() if (last_day - day).days >= 365}
    cohort = shipped("omop_celecoxib_bleeding", "cohort").summary()["cohort"]
    assert cohort["attrition"][0]["rows"] == len(started) == 1844
    assert len(bled) == 355
    assert sum(split["positives"] for split in cohort["splits"].values()) == len(bled & in_time)
    assert cohort["rows"] == len((followed | bled) & in_time)


def test_omop_as_csv_and_as_parquet(shipped, open_data):
    parquet = open_data("omop-synthea27nj/Synthea27NjParquet_5.4.zip")
    results = [shipped("omop_synthea_conditions", "features", path) for path in (None, parquet)]
    one, other = (result.features.to_polars() for result in results)
    assert one.equals(other)


def test_the_oldest_patients_of_mimic_iii(shipped):
    ages = shipped("mimic_iii_mortality", "features").features.to_polars()["who/age"]
    assert 89.9 < ages.max() < 95


def test_the_tables_that_the_demos_lack(project, open_data):
    """With the headers of the full releases, which are upper case in MIMIC-III."""
    folder = project.folder / "iii"
    for name in ("PATIENTS", "ADMISSIONS", "D_ITEMS"):
        project.write(f"iii/{name}.csv.gz", open_data(f"mimic-iii-demo/{name}.csv.gz").read_bytes())
    at, later = "2164-10-24 01:00:00", "2164-10-24 02:00:00"
    keys = "ROW_ID,SUBJECT_ID,HADM_ID"
    project.write(
        "iii/CHARTEVENTS.csv",
        f"{keys},ICUSTAY_ID,ITEMID,CHARTTIME,STORETIME,CGID,VALUE,VALUENUM,VALUEUOM,WARNING,ERROR\n"
        f"1,10006,1,1,211,{at},{later},1,88,88,BPM,,\n2,10006,1,1,211,{at},{later},1,8,8,BPM,0,1\n"
        f"3,10006,1,1,212,{at},{later},1,Sinus,,,,\n",
    )
    project.write(
        "iii/LABEVENTS.csv",
        f"{keys},ITEMID,CHARTTIME,VALUE,VALUENUM,VALUEUOM,FLAG\n1,10006,,50912,{at},3.0,3,mg/dL,\n",
    )
    project.write(
        "iii/INPUTEVENTS_CV.csv",
        f"{keys},ICUSTAY_ID,CHARTTIME,ITEMID,AMOUNT,AMOUNTUOM,RATE,RATEUOM,STORETIME\n"
        f"1,10006,1,1,{at},30056,100,ml,,,{later}\n",
    )
    source = {"format": "mimic", "path": folder}
    events = pl.concat(project.run_spec({"name": "p", "events": source}).events.batches())
    assert events.filter(time=moment(at)).drop("subject_id", "time").rows() == [
        ("CHART//211//BPM", 88, None, moment(later)),
        ("CHART//212", None, "Sinus", moment(later)),
        ("INPUT//30056//ml", 100, None, moment(later)),
        ("LAB//50912//mg/dL", 3, None, None),
    ]
    with pytest.raises(SpecError, match="Did you mean 'chartevents'"):
        project.run_spec({"name": "p", "events": source | {"skip_tables": "chartevent"}})
    (folder / "PATIENTS.csv.gz").unlink()
    with pytest.raises(DataError, match="no table 'patients'"):
        project.run_spec({"name": "p", "events": source})


def test_chart_events_of_mimic_iv(project, open_data):
    for name in ("patients", "admissions"):
        shutil.copy(open_data(f"mimic-iv-demo/hosp/{name}.csv.gz"), project.folder)
    project.write(
        "icu/chartevents.csv",
        "subject_id,hadm_id,stay_id,caregiver_id,charttime,storetime,itemid,value,valuenum,valueuom,"
        "warning\n10004235,1,1,1,2196-02-25 01:00:00,2196-02-25 02:00:00,220045,88,88,bpm,0\n",
    )
    pipeline = {"name": "p", "events": {"format": "mimic", "path": project.folder}}
    profile = project.run_spec(pipeline).events.profile()
    assert profile.filter(code="CHART//220045//bpm")["max"].to_list() == [88]


def test_a_mapping_can_be_written_out_and_adapted(shipped, project, open_data):
    file = project.folder / "own.yaml"
    assert "format: table" in ehrscale.init(open_data("mimic-iii-demo"), output=file, expand=True)
    expanded, built_in = (
        project.run_spec(file, until="events"),
        shipped("mimic_iii_mortality", "events"),
    )
    assert expanded.events.profile().equals(built_in.events.profile())


def test_the_export_is_valid_meds_and_reads_back(shipped, project):
    result, folder = shipped("omop_celecoxib_bleeding", "cohort"), project.folder / "meds"
    result.events.to_meds(folder)
    for pattern, schema in {
        "data/*": meds.DataSchema,
        meds.code_metadata_filepath: meds.CodeMetadataSchema,
        meds.subject_splits_filepath: meds.SubjectSplitSchema,
        "tasks/*": meds.LabelSchema,
    }.items():
        schema.validate(pq.read_table(next(folder.glob(pattern))))
    meds.DatasetMetadataSchema.validate(json.loads((folder / "metadata/dataset.json").read_text()))
    back = project.run_spec({"name": "p", "events": {"format": "meds", "path": folder}})
    assert pl.concat(back.events.batches()).equals(pl.concat(result.events.batches()))
    with pytest.raises(SpecError, match="already"):
        result.events.to_meds(folder)


def test_text_ids_are_numbered_for_meds(project):
    project.events(("b", datetime(2024, 1, 1), "B"), ("a", datetime(2024, 1, 1), "A"))
    project.run().events.to_meds(project.folder / "meds")
    key = pl.read_parquet(project.folder / "meds/metadata/subject_ids.parquet")
    events = pl.read_parquet(project.folder / "meds/data").join(key, on="subject_id")
    assert sorted(events.select("source_id", "code").rows()) == [("a", "A"), ("b", "B")]


def test_omop_needs_no_month_or_day_of_birth(project):
    header = "person_id,year_of_birth,gender_concept_id,race_concept_id,ethnicity_concept_id"
    project.write("cdm/person.csv", f"{header}\n1,1970,8532,0,0\n")
    source = {"format": "omop", "path": project.folder / "cdm"}
    events = project.stored_events(project.run_spec({"name": "p", "events": source}))
    assert str(events.filter(code="MEDS_BIRTH")["time"].item()) == "1970-07-01 00:00:00"
