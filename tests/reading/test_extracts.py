"""MIMIC and OMOP as sites export them."""

import io

import polars as pl
import pytest

from ehrscale.core.errors import DataError, SpecError
from tests.promise.helpers import features_at, long_table, mimic, omop
from tests.reading.helpers import advice, lines, numbers, read_source
from tests.support import windowed

MEASURED = (
    "person_id,measurement_concept_id,measurement_date,value_as_number,value_as_concept_id,"
    "unit_concept_id,unit_source_value,value_source_value"
)
LABS = "subject_id,itemid,charttime,storetime,value,valuenum,valueuom"
STAY = [(1, "2150-01-01 08:00", "2150-01-05 08:00")]
CONDITIONS = "person_id,condition_concept_id,condition_start_date"


def measured(*values, unit="8840,mg/dL", text=""):
    rows = (f'1,3004501,2020-01-{n:02},"{v}",,{unit},"{text}"' for n, v in enumerate(values, 1))
    return lines(*rows, header=MEASURED)


def of_kind(project, events, prefix):
    stored = read_source(project, events)
    return stored.filter(pl.col("code").cast(pl.String).str.starts_with(prefix))


@pytest.mark.parametrize(
    "names",
    [
        ["measurement/year=2020/part-0.parquet", "measurement/year=2021/part-0.parquet"],
        ["measurement.snappy.parquet"],
        ["measurement_0_0_0.snappy.parquet", "measurement_0_1_0.snappy.parquet"],
        ["measurement0000_part_00.parquet", "measurement0001_part_00.parquet"],
        ["measurement-00000-of-00002.parquet", "measurement-00001-of-00002.parquet"],
        ["MEASUREMENT.parquet/part-00000-c000.zstd.parquet"],
        ["cdm.measurement_2019.parquet", "cdm.measurement_part2.parquet"],
    ],
)
def test_b11_a_table_however_it_was_cut_up(project, names):
    events = omop(project, [1], measurement_cost="x\n", note="x\n")
    for value, name in enumerate(names, 1):
        project.write(f"cdm/{name}", pl.read_csv(io.StringIO(measured(value))))
    assert numbers(of_kind(project, events, "MEASUREMENT")) == [1, 2][: len(names)]
    summary = project.store.describe("p")["events"]
    assert summary["unused_files"] == ["measurement_cost.csv", "note.csv"]
    assert {"death", "concept"} <= set(summary["absent_tables"])
    assert "measurement" not in summary["absent_tables"]


def test_b11_the_summary_says_what_is_absent_and_unused(project):
    text = str(project.run_spec({"name": "p", "events": omop(project, [1], note="x\n")}))
    assert "files not used: note.csv" in text
    assert "tables not found: concept, concept_ancestor, condition_occurrence, death" in text


def test_b11_a_file_that_may_be_a_table_stops_the_run(project):
    events = omop(project, [1], measurement_final=measured(5))
    [fix] = advice(lambda: read_source(project, events), "skip_tables")
    assert of_kind(project, events | fix, "MEASUREMENT").is_empty()
    (events["path"] / "measurement_final.csv").rename(events["path"] / "measurement.csv")
    assert numbers(of_kind(project, events, "MEASUREMENT")) == [5]


def test_b14_athenas_vocabulary_has_no_quoting(project):
    names = {1: '"Pink eye', 2: "Cough", 3: 'Wound, 5" deep'}
    concept = lines(
        *(f"{n}\t{name}\tCondition" for n, name in names.items()),
        header="concept_id\tconcept_name\tdomain_id",
    )
    conditions = lines(*(f"1,{n},2020-01-01" for n in names), header=CONDITIONS)
    events = omop(project, [1], CONCEPT=concept, condition_occurrence=conditions)
    profile = project.run_spec({"name": "p", "events": events}).events.profile().sort("code")
    assert profile["description"].drop_nulls().to_list() == list(names.values())


def test_b15_free_text_is_text(project):
    rows = [("1,2", ""), ("1.012", "1.012"), ("7.5", "")]
    labs = [f'1,5,2150-01-02 0{n}:00,,"{text}",{number},u' for n, (text, number) in enumerate(rows)]
    stored = of_kind(project, mimic(project, 4, STAY, labevents=lines(*labs, header=LABS)), "LAB")
    assert (numbers(stored), stored["text_value"][0]) == ([None, 1.012, 7.5], "1,2")
    events = omop(project, [1], measurement=measured("", "1.012", text="1,2"))
    stored = of_kind(project, events, "MEASUREMENT")
    assert (numbers(stored), stored["text_value"][0]) == ([None, 1.012], "1,2")


def test_b15_advice_works_under_a_schema(project):
    content = measured("1,250", "-99").replace("2020-01-0", "01/02/202").replace("mg/dL", "µg")
    events = omop(project, [1], measurement=content.encode("mac_roman"))
    events |= advice(lambda: read_source(project, events), "day_first")[0]
    events |= advice(lambda: read_source(project, events), "decimal")[0]
    project.write("cdm/death.parquet", pl.DataFrame({"person_id": [1], "death_date": "2030-01-01"}))
    stored = of_kind(project, events | {"missing": -99, "encoding": "mac_roman"}, "MEASUREMENT")
    assert (numbers(stored), stored["time"][0].month) == ([1.25], 2)
    with pytest.raises(DataError, match="`sheet` would have no effect"):
        read_source(project, events | {"sheet": "a"})


def test_b15_advice_on_a_time_format_and_on_one_tables_option_works(project):
    content = measured(5).replace("2020-01-01", "13JAN20").replace("person_id", "patient")
    events = omop(project, [1], measurement=content)
    with pytest.raises(DataError, match=r"option `subject`.*`options: "):
        read_source(project, events)
    events["options"] = {"measurement": {"subject": "patient"}}
    with pytest.raises(DataError, match="`time_format`"):
        read_source(project, events)
    assert numbers(of_kind(project, events | {"time_format": "%d%b%y"}, "MEASUREMENT")) == [5]


def test_markers_as_r_and_sql_export_them(project):
    content = lines("1,NA,2020-01-01,5,NULL,NA,NA,NULL", header=MEASURED)
    stored = of_kind(project, omop(project, [1], measurement=content), "MEASUREMENT")
    assert stored.select("code", "numeric_value", "text_value").rows() == [
        ("MEASUREMENT//SOURCE//UNK", 5, None)
    ]


def three_units(project):
    units = ["8840,mg/dL", "8840,MG/DL", "8840,", "0,mg/dL", "9999,odd", "9999,ODD"]
    rows = [f"1,3004501,2020-01-01,{n},,{unit}," for n, unit in enumerate(units)]
    return omop(project, [1], measurement=lines(*rows, header=MEASURED))


def test_b16_one_unit_concept_is_one_code(project):
    codes = of_kind(project, three_units(project), "MEASUREMENT")["code"].to_list()
    assert codes == ["MEASUREMENT//3004501//9999"] * 2 + ["MEASUREMENT//3004501//mg/dL"] * 4


def test_b16_a_fit_keeps_the_units_that_it_was_made_with(project):
    events, block = three_units(project), windowed(codes="MEASUREMENT//*")
    fitted = features_at(project, events | {"units": "source"}, [(1, "2021-01-01")], block)
    assert fitted["w/MEASUREMENT//3004501//MG/DL/all/count"] == [1]
    cohort = {"kind": "labels", "path": project.labels_path}
    applied = project.run_spec({"name": "q", "events": events, "cohort": cohort, "fitted": "p"})
    assert applied.features.to_polars().to_dict(as_series=False) == fitted


def test_b20_a_concept_is_no_icd_code(project):
    rows = ["1,80180,2020-01-01,", "1,0,2020-01-01,I50.9"]
    content = lines(*rows, header=f"{CONDITIONS},condition_source_value")
    events, block = omop(project, [1], condition_occurrence=content), windowed(hierarchy="icd")
    columns = " ".join(features_at(project, events, [(1, "2021-01-01")], block))
    assert "SOURCE//I50/" in columns
    assert "CONDITION//801/" not in columns
    assert "800-999" not in columns


def test_b20_a_concept_is_no_icd_code_in_another_format(project):
    events = long_table(project, "1,2020-01-01,CONDITION//80180", "1,2020-01-01,CONDITION//201826")
    with pytest.raises(SpecError, match="`hierarchy: source`"):
        features_at(project, events, [(1, "2021-01-01")], windowed(hierarchy="icd"))


def test_b15_advice_on_a_joined_tables_option_works(project):
    stays = [*STAY, (1, "2150-01-01 08:00", "2150-01-06 08:00")]
    events = mimic(
        project, 4, stays, diagnoses_icd="subject_id,hadm_id,icd_code,icd_version\n1,1,I10,10"
    )
    [fix] = advice(lambda: read_source(project, events), "several")
    stored = of_kind(project, events | {"options": {"admissions": fix}}, "DIAGNOSIS")
    assert stored["time"].dt.day().to_list() == [5]
