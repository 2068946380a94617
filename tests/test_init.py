import polars as pl
import pytest

import ehrscale
from ehrscale.core.errors import DataError, SpecError
from tests.support import command

FILES = {
    "labs.csv": "Lab extract\n\nPatient ID;Taken;Test;Result;Units;Reported\n"
    "17;13.01.2024 08:00;K;4,5;mmol/L;13.01.2024 09:00\n18;14.01.2024 08:00;K;NEG;;\n",
    "vitals.tsv": "patient_id\tcharttime\tHR\tTemp: °C\n17\t2024-01-13 08:00\t80\t37.5\n",
    "people.csv": "patient_id,name,dob,sex,final_stage\n17,Xavier,1950-01-01,F,3\n",
    "outcomes.csv": "patient_id,index_date,died\n17,2024-02-01,1\n18,2024-02-01,0\n",
}


def test_a_draft_runs_and_quotes_no_patient(project):
    for name, content in FILES.items():
        project.write(f"extract/{name}", content)
    done = command("init", "extract", "-o", "draft.yaml", cwd=project.folder)
    assert done.returncode == 0, done.stderr
    text = (project.folder / "draft.yaml").read_text()
    assert "path: extract/labs.csv" in text
    assert not any(cell in text for cell in ("Xavier", "17", "1950"))
    overrides = {"cohort.splits": {"train": 1}}
    result = project.run_spec(project.folder / "draft.yaml", overrides=overrides)
    codes = {"HR", "LABS//K", "LABS//K//mmol/L", "MEDS_BIRTH", "Temp: °C", "sex"}
    assert set(result.events.profile()["code"]) == codes
    assert result.features.rows()["label"].to_list() == [True, False]
    assert result.manifest.events.sources[0].filled["known_time"] == 1
    with pytest.raises(SpecError, match="exists"):
        ehrscale.init(project.folder / "extract", output=project.folder / "draft.yaml")


def test_a_file_for_each_patient(project):
    for number in range(4):
        project.write(f"stays/p{number}.psv", f"HR|ICULOS|SepsisLabel\n80|1|0\n90|2|{number % 2}\n")
    ehrscale.init(project.folder / "stays", output=project.folder / "p.yaml")
    result = project.run_spec(project.folder / "p.yaml", until="features")
    assert set(result.features.columns["code"]) == {"HR"}
    assert result.manifest.cohort.rows == 8


def test_a_draft_with_no_labels_leads_to_a_profile(project):
    file = project.write("dx.csv", "mrn,date,icd10\n1,01/02/2024,I10\n")
    text = ehrscale.init(file, output=project.folder / "p.yaml")
    with pytest.raises(DataError, match="day_first"):
        project.run_spec(project.folder / "p.yaml")
    project.run_spec(project.write("p.yaml", text.replace("day_first: null", "day_first: true")))
    assert "DX//I10: 1 events in 100% of subjects" in project.cli("describe", "my_study").stdout


@pytest.mark.parametrize(
    ("name", "kind"),
    [("mimic-iv-demo", "mimic"), ("omop-gibleed", "omop"), ("mimic-iv-demo-meds", "meds")],
)
def test_known_formats_are_recognised(open_data, name, kind):
    assert f"format: {kind}\n" in ehrscale.init(open_data(name))


def test_a_draft_joins_a_clock_splits_lists_and_says_what_to_check(project):
    files = {
        "dx.csv": "mrn,date,time,icd10\n1,2024-01-13,08:30,I10|E11\n2,2024-01-14,09:00,I10|N18\n",
        "outcomes.csv": "mrn,index_date,label,split\n"
        "1,2024-02-01,mild,train\n2,2024-02-01,severe,train\n",
        "wards.csv": "ward,beds\nA,3\n",
        "empty.csv": "mrn,date,code\n",
    }
    for name, content in files.items():
        project.write(f"extract/{name}", content)
    text = ehrscale.init(project.folder / "extract", output=project.folder / "p.yaml")
    assert "wards.csv has no column that looks like" in text
    assert "empty.csv has no rows" in text
    result = project.run_spec(project.folder / "p.yaml", until="features")
    events = project.stored_events(result).filter(subject_id=1)
    assert [code.rpartition("/")[2] for code in events["code"]] == ["E11", "I10"]
    assert set(events["time"].dt.strftime("%d %H:%M")) == {"13 08:30"}
    assert result.features.rows()["label"].to_list() == ["mild", "severe"]


def test_a_draft_reads_offsets_in_minutes(project):
    header = "patient_id,labresultoffset,labname,labresult,labresultrevisedoffset"
    file = project.write("lab.csv", f"{header}\n1,60,K,4.5,90\n")
    ehrscale.init(file, output=project.folder / "p.yaml")
    events = project.stored_events(project.run_spec(project.folder / "p.yaml", until="events"))
    times = events.select(pl.col("time", "known_time").dt.strftime("%H:%M"))
    assert times.rows() == [("01:00", "01:30")]
