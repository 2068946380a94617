"""Small extracts as text, and what a user would read off their results."""

from bs4 import BeautifulSoup

from tests.support import cohort_of, windowed

YEAR = {"kind": "outcome", "index": "index", "outcome": "outcome", "horizon": "365d"}
MIMIC_ADMISSIONS = (
    "subject_id,hadm_id,admittime,dischtime,deathtime,admission_type,admission_location,"
    "discharge_location,insurance,language,marital_status,race,ethnicity,edregtime"
)


def long_table(project, *rows, header="subject_id,time,code,numeric_value", **options):
    """A source of one table. A row may stop short of the header's last columns."""
    padded = [row + "," * (header.count(",") - row.count(",")) for row in rows]
    path = project.write("events/a.csv", "\n".join([header, *padded]))
    return {"format": "table", "tables": [{"path": path, **options}]}


def omop(project, persons, **tables):
    header = "person_id,year_of_birth,gender_concept_id,race_concept_id,ethnicity_concept_id"
    tables["person"] = "\n".join([header, *(f"{p},1950,8532,0,0" for p in persons)])
    for name, content in tables.items():
        project.write(f"cdm/{name}.csv", content)
    return {"format": "omop", "path": project.folder / "cdm"}


def mimic(project, version, stays, **tables):
    """Each stay is a subject, which is also the stay's id, and its admission and discharge."""
    born = ("dob", "2100-01-01") if version == 3 else ("anchor_age,anchor_year", "50,2150")
    people = [f"{subject},F,{born[1]}," for subject in dict.fromkeys(s for s, *_ in stays)]
    tables["patients"] = "\n".join([f"subject_id,gender,{born[0]},dod", *people])
    rows = [f"{s},{s},{came},{left},,URGENT,ED,HOME,,,,,," for s, came, left in stays]
    tables.setdefault("admissions", "\n".join([MIMIC_ADMISSIONS, *rows]))
    for name, content in tables.items():
        project.write(f"mimic/{name}.csv", content)
    return {"format": "mimic", "path": project.folder / "mimic"}


def run_cohort(project, events, cohort):
    return project.run_spec({"name": "p", "events": events, "cohort": cohort})


def labels_of(project, events, cohort):
    """By subject and the day of the prediction."""
    rows = cohort_of(project, run_cohort(project, events, cohort))
    return {(s, str(time.date())): label for s, time, label, *_ in rows.rows()}


def losses(result):
    rules, rows = result.attrition["rule"], result.attrition["rows"]
    return {rule: -lost for rule, lost in zip(rules[1:], rows.diff()[1:], strict=True) if lost}


def features_at(project, events, rows, block=None):
    """The wide table of one block, for rows of a subject and a time as text."""
    lines = [f"{subject},{time},train" for subject, time in rows]
    path = project.write("labels.csv", "\n".join(["subject_id,prediction_time,split", *lines]))
    pipeline = {"name": "p", "events": events, "cohort": {"kind": "labels", "path": path}}
    result = project.run_spec(pipeline | {"features": {"w": block or windowed()}})
    return result.features.to_polars().to_dict(as_series=False)


def page_of(project, name="p"):
    return BeautifulSoup(project.store.report(name), "html.parser")


def table_under(page, heading):
    table = page.find(["h2", "h3"], string=heading).find_next("table")
    return [[cell.text for cell in row.select("td")] for row in table.select("tr:has(td)")]
