"""Cut a source back to what it held at t, and a row at t has the same features."""

import io
import zipfile

import numpy as np
import polars as pl
import pytest

from ehrscale.cohorts import Cohort
from ehrscale.core.spec import is_built_in, tagged_subclasses
from ehrscale.features import Family
from ehrscale.pipeline.file import load_pipeline
from ehrscale.sources import Source
from tests.reference import hindsight
from tests.reference.windows import AGGREGATIONS
from tests.support import REPOSITORY, cells_of, cohort_of, windowed

EVERY_CODE = {"who": {"kind": "demographics"}, "w": windowed(["1d", "all"], AGGREGATIONS)}
STEPS = {"lookback": "4d", "step": "1d", "max_codes": 5}
EVERY_FAMILY = {
    "demographics": {},
    "windowed": {"hierarchy": ["icd10", "atc"], "aggregations": AGGREGATIONS, "max_codes": 40},
    "weighted": {"weights": "learned", "trees": 10, "max_codes": 20},
    "symbolic": {"candidates": 10, "max_codes": 5},
    "trend": STEPS,
    "patterns": STEPS | {"selection": "frequent", "max_length": 2},
    "intervals": STEPS | {"support": 0.1, "max_length": 2},
}
STAYS = {"index": "HOSPITAL_ADMISSION", "offset": "2d", "until": "HOSPITAL_DISCHARGE"}
EVERY_COHORT = {
    "labels": ("outpatient", {}),
    "outcome": ("hospital", STAYS | {"outcome": "MEDS_DEATH"}),
    "adverse_drug_event": ("adverse_drug_event", {"target": "I95.2", "min_positives": 1}),
    "acute_kidney_injury": (
        "hospital",
        {"creatinine": "LAB//creatinine", "admission": STAYS["index"], "discharge": STAYS["until"]},
    ),
}


def test_everything_in_the_registries_is_covered():
    def built_in(base, tag):
        return {name for name, kind in tagged_subclasses(base, tag).items() if is_built_in(kind)}

    assert set(EVERY_FAMILY) == built_in(Family, "kind")
    assert set(EVERY_COHORT) == built_in(Cohort, "kind")
    # Each has a test. Stored events are those of one of the others.
    formats = {"synthetic", "meds", "table", "physionet2012", "mimic", "omop", "stored"}
    assert formats == built_in(Source, "format")


def labels_at(project, moments):
    rows = moments.select("subject_id", prediction_time="now")
    return {"kind": "labels", "path": project.write("moments.parquet", rows)}


def assert_same_cells(project, whole, cut, moments, fewest):
    cohort = labels_at(project, moments) | {"splits": {"train": 1}}
    pipelines = {"whole": whole, "cut": cut}.items()
    runs = [
        project.run_spec({"name": name, "events": events, "cohort": cohort, "features": EVERY_CODE})
        for name, events in pipelines
    ]
    assert runs[1].manifest.events.rows < runs[0].manifest.events.rows
    seen, held = (cells_of(run.features) for run in runs)
    assert sorted({name for (*_, name), _ in seen.items() ^ held.items()}) == []
    assert len(seen) > fewest


@pytest.mark.parametrize("kind", EVERY_COHORT)
def test_every_family_at_every_cohorts_rows_of_the_synthetic_source(project, kind):
    scenario, options = EVERY_COHORT[kind]
    whole = project.run_spec(
        {
            "name": "whole",
            "events": {"format": "synthetic", "subjects": 300, "scenario": scenario},
            "cohort": {"kind": kind, **options},
            "features": {name: {"kind": name, **own} for name, own in EVERY_FAMILY.items()},
        }
    )
    rows = cohort_of(project, whole).unique("subject_id", keep="last")
    moments = rows.select("subject_id", now="prediction_time")
    events = pl.concat(whole.events.batches()).join(moments, on="subject_id")
    path = project.write(
        "cut.parquet", events.filter((pl.col("time") <= pl.col("now")).fill_null(True))
    )
    source, cohort = {"format": "meds", "path": path}, labels_at(project, moments)
    cut = project.run_spec({"name": "cut", "events": source, "cohort": cohort, "fitted": "whole"})
    keys = set(moments.rows())
    seen = {key: value for key, value in cells_of(whole.features).items() if key[:2] in keys}
    assert cells_of(cut.features) == seen
    assert len(seen) > 10_000


@pytest.mark.parametrize("format", ["meds", "table"])
def test_events_with_dates_and_recording_times(project, format):
    random, hour = np.random.default_rng(0), np.timedelta64(3600_000_000, "us")
    start = np.datetime64("2024-01-01T00:30", "us")
    time = start + random.integers(0, 200, 5000) * hour
    events = pl.DataFrame(
        {
            "subject_id": random.integers(0, 50, 5000),
            "time": time,
            "code": random.choice(list("ABC"), 5000),
            "numeric_value": random.normal(size=5000).round(2),
            "known_time": time + random.integers(0, 30, 5000) * hour,
        }
    ).with_columns(pl.when(random.random(5000) < 0.5).then("known_time"))
    moments = pl.DataFrame(
        {"subject_id": range(50), "now": start + random.integers(0, 200, 50) * hour}
    )
    is_known = pl.max_horizontal("time", "known_time") <= pl.col("now")
    held = events.join(moments, on="subject_id").filter(is_known).drop("now")
    sources = []
    for name, rows in {"whole": events, "cut": held}.items():
        if format == "meds":
            sources.append({"format": "meds", "path": project.write(f"{name}.parquet", rows)})
        else:  # The times of C are given as dates.
            text = pl.col("time").dt.to_string()
            rows = rows.with_columns(pl.when(code="C").then(text.str.head(10)).otherwise(text))
            tables = {"path": project.write(f"{name}.csv", rows)}
            sources.append({"format": "table", "tables": tables})
    assert_same_cells(project, *sources, moments, 2000)


def test_events_that_are_corrected_and_deleted(project):
    random, hour = np.random.default_rng(0), np.timedelta64(3600_000_000, "us")
    start = np.datetime64("2024-01-01T00:30", "us")
    time = start + random.integers(0, 100, 5000) * hour
    rows = pl.DataFrame(
        {
            "subject_id": random.integers(0, 50, 5000),
            "id": random.integers(0, 40, 5000),
            "time": time,
            "code": random.choice(list("ABC"), 5000),
            "numeric_value": random.normal(size=5000).round(2),
            "known_time": time + random.integers(-5, 100, 5000) * hour,
            "status": random.choice(["final", "void"], 5000, p=[0.8, 0.2]),
        }
    )
    no_ties = pl.col("known_time") + pl.duration(milliseconds=pl.int_range(pl.len()))
    rows = rows.with_columns(no_ties)
    moments = pl.DataFrame(
        {"subject_id": range(50), "now": start + random.integers(0, 200, 50) * hour}
    )
    # What stood at each moment is worked out here, and read with no key.
    held = rows.join(moments, on="subject_id", maintain_order="left")
    held = held.filter(pl.col("known_time") <= pl.col("now")).sort(
        "known_time", maintain_order=True
    )
    held = held.unique(["subject_id", "id"], keep="last").filter(status="final")
    keyed = {"path": project.write("whole.csv", rows), "key": "id", "deleted": {"status": "void"}}
    plain = {"path": project.write("cut.csv", held.drop("id", "status", "now"))}
    sources = [{"format": "table", "tables": table} for table in (keyed, plain)]
    assert_same_cells(project, *sources, moments, 2000)


def test_physionet_2012(project, open_data):
    whole = {"format": "physionet2012", "path": open_data("physionet2012"), "sets": "a"}
    with zipfile.ZipFile(open_data("physionet2012/set-a.zip")) as archive:
        names = [name for name in archive.namelist() if name.endswith(".txt")][:100]
        stays = {name.rpartition("/")[2]: archive.read(name).decode() for name in names}
    moments = []
    for number, (name, text) in enumerate(stays.items()):
        now = f"{number % 48:02}:30"
        kept = [line for line in text.splitlines()[1:] if line[:5] <= now]
        project.write(f"cut/set-a/{name}", "\n".join(["Time,Parameter,Value", *kept]))
        moments.append((int(name[:-4]), (number % 48 * 60 + 30) * 60_000_000))
    moments = pl.DataFrame(moments, {"subject_id": pl.Int64, "now": pl.Datetime}, orient="row")
    assert_same_cells(project, whole, whole | {"path": project.folder / "cut"}, moments, 20_000)


def raw_tables(path, subject):
    """Those that are about subjects, as text."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if "/" not in name]
            files = {name: io.BytesIO(archive.read(name)) for name in names}
    else:
        files = {file.name: file for file in path.rglob("*.csv.gz")}
    tables = {
        name.partition(".")[0].lower(): pl.read_csv(
            file, infer_schema=False, null_values=""
        ).rename(str.lower)
        for name, file in files.items()
    }
    return {name: table for name, table in tables.items() if subject in table}


def assert_schema_travels(project, format, path, cut_back, subject, tables, times, seed):
    """Each subject's moment is one of its `times`, drawn at random."""
    drawn = times.drop_nulls().sort(pl.all()).sample(fraction=1, shuffle=True, seed=seed)
    moments = drawn.unique(subject, keep="first", maintain_order=True)
    held = cut_back({name: table.join(moments, on=subject) for name, table in tables.items()})
    for name, table in held.items():
        project.write(f"cut/{name}.csv", table.drop("now"))
    whole = {"format": format, "path": path}
    moments = moments.select("now", subject_id=pl.col(subject).cast(pl.Int64))
    assert_same_cells(project, whole, whole | {"path": project.folder / "cut"}, moments, 1000)


@pytest.mark.parametrize("demo", ["mimic-iii-demo", "mimic-iv-demo"])
@pytest.mark.parametrize(
    ("table", "column", "minutes"),
    [
        ("admissions", "edregtime", 1),
        ("admissions", "admittime", 24 * 60),
        ("admissions", "dischtime", -1),
        ("admissions", "dischtime", 0),
        ("microbiologyevents", "charttime", 60),
        ("outputevents", "charttime", 1),
    ],
)
@pytest.mark.slow
def test_mimic(project, open_data, demo, table, column, minutes):
    path = open_data(demo)
    tables = raw_tables(path, "subject_id")
    now = hindsight.at(column) + pl.duration(minutes=minutes)
    times = tables[table].select("subject_id", now=now)
    assert_schema_travels(
        project, "mimic", path, hindsight.cut_mimic, "subject_id", tables, times, 0
    )


@pytest.mark.parametrize("demo", ["omop-gibleed", "omop-synthea27nj/Synthea27Nj_5.4.zip"])
@pytest.mark.parametrize("hours", [-12, 12])
def test_omop(project, open_data, demo, hours):
    path = open_data(demo)
    tables = raw_tables(path, "person_id")
    now = hindsight.day_of("visit_start_date") + pl.duration(hours=hours)
    times = tables["visit_occurrence"].select("person_id", now=now)
    assert_schema_travels(project, "omop", path, hindsight.cut_omop, "person_id", tables, times, 0)


@pytest.mark.parametrize("name", ["mimic_iv_meds_demo", "mimic_iv_meds_mortality"])
@pytest.mark.slow
def test_the_shipped_meds_pipelines_see_nothing_before_the_raw_tables_had_it(
    project, open_data, name
):
    """No count of an event is higher than that of its kind in the raw form, at the same time."""
    path = open_data("mimic-iv-demo-meds")
    overrides = {"events.path": path}
    if load_pipeline(REPOSITORY / f"pipelines/{name}.yaml").cohort.kind == "labels":
        overrides["cohort.path"] = next((path / "tasks").iterdir())
    meds = project.run_spec(
        REPOSITORY / f"pipelines/{name}.yaml", overrides=overrides, until="features"
    )
    kinds = set(meds.features.columns["code"].str.extract("^([^/]*)"))
    timed = kinds - {"GENDER", "MEDS_BIRTH"}
    assert timed <= {
        "DIAGNOSIS",
        "HOSPITAL_ADMISSION",
        "HOSPITAL_DISCHARGE",
        "ICU_ADMISSION",
        "ICU_DISCHARGE",
    }
    moments = cohort_of(project, meds).select("subject_id", now="prediction_time")
    counts = {"w": windowed(groups={kind: f"{kind}//*" for kind in timed})}
    cohort = labels_at(project, moments) | {"splits": {"train": 1}}
    found = [
        project.run_spec({"name": "p", "events": events, "cohort": cohort, "features": counts})
        for events in (
            {"format": "meds", "path": path},
            {"format": "mimic", "path": open_data("mimic-iv-demo")},
        )
    ]
    stamped, raw = (cells_of(run.features) for run in found)
    assert len(stamped) > 100
    assert all(count <= raw[key] for key, count in stamped.items())
