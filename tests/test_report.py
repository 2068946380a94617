import json
import os
import re
import shutil

import polars as pl
import pytest
from bs4 import BeautifulSoup
from selenium import webdriver

import ehrscale
from ehrscale.report.disclosure import Disclosure
from tests.support import REPOSITORY, day, synthetic, windowed

HOSTILE = '<script>alert(1)</script><img src="x.png"> $a^$'


@pytest.fixture
def browser(tmp_path):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    for flag in [*quiet.split(), "disable-component-update", "disable-sync"]:
        options.add_argument(f"--{flag}")
    options.add_argument(
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"
    )
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def assert_opens_cleanly(browser, path):
    browser.get_log("performance")
    browser.get(path.as_uri())
    messages = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requested = [
        message["params"]["request"]["url"]
        for message in messages
        if message["method"] == "Network.requestWillBeSent"
    ]
    assert [url for url in requested if not url.startswith(("data:", "chrome"))] == [path.as_uri()]
    assert browser.get_log("browser") == []


def table_rows(page):
    soup = BeautifulSoup(page, "html.parser")
    return [[cell.text for cell in row.select("td")] for row in soup.select("tr")]


@pytest.mark.slow
def test_physionet_opens_with_no_error_and_no_request(project, open_data, browser):
    overrides = {"events.path": open_data("physionet2012"), "model.rounds": 60}
    project.run_spec(REPOSITORY / "pipelines/physionet2012_mortality.yaml", overrides=overrides)
    assert project.cli("report", "physionet2012_mortality", "--output", "r.html").returncode == 0
    assert_opens_cleanly(browser, project.folder / "r.html")
    text = browser.find_element("tag name", "main").text
    assert re.search("Glasgow Coma Scale: .* when higher, lower risk", text)
    assert all(words in text for words in ("80 and over", "female", "ROC curve", "1,122"))


@pytest.fixture
def sensitive(project):
    """Telling ids, a hostile code, a code of three patients and a hospital of four."""
    ids = [f"MRN{number:05}x" for number in range(400)]
    events = [(s, day(1), HOSTILE, i % 2 + i % 5) for i, s in enumerate(ids)]
    project.events(
        *events, *[(s, day(1), "rare disease") for s in ids[1:6:2]], name="events/MRN00001x.parquet"
    )
    site = ["Tiny"] * 4 + [HOSTILE] * 196 + ["Large"] * 200
    rows = {"subject_id": ids, "prediction_time": day(2), "site": site}
    split = ["train" if i % 4 < 2 else "test" for i in range(400)]
    labels = pl.DataFrame(
        rows | {"split": split, "boolean_value": [i % 2 == 1 for i in range(400)]}
    )
    project.write("labels.parquet", labels)
    cohort = {"attributes": {"site": "site", "person": "subject_id"}}
    model = {"kind": "xgboost", "rounds": 10, "early_stopping": None}
    return project.pipeline(windowed("all", ["count", "last"]), cohort=cohort, model=model)


def test_a_report_names_nobody_and_keeps_text_as_text(project, sensitive):
    project.run_spec(sensitive)
    page = project.store.report("p")
    soup = BeautifulSoup(page, "html.parser")
    assert not any(secret in page for secret in ("MRN0", "Tiny", "rare disease"))
    assert HOSTILE in soup.text
    assert not soup.select("script, img")
    rows = table_rows(page)
    assert ["all rarer values", "hidden", "hidden"] in rows
    assert ["Large", "100 (50.0%)", "100 (50.0%)"] in rows
    assert "Tiny" in project.store.report("p", min_count=1)


def test_a_studys_report(project, sensitive, browser):
    grid = {
        "model": {HOSTILE: {"kind": "logistic"}, "b": {"kind": "naive_bayes"}, "c": {"kind": "svm"}}
    }
    study = {"name": "s", "pipeline": sensitive, "folds": 3, "grid": grid}
    ehrscale.compare(study, store=project.store, progress=False)
    page = project.store.report("s", project.folder / "r.html")
    assert_opens_cleanly(browser, project.folder / "r.html")
    assert "MRN0" not in page
    assert "Corrected t test over 3 folds" in page
    assert not browser.find_elements("css selector", "script, img")


@pytest.mark.parametrize(
    ("until", "label"), [("cohort", "boolean"), ("model", "number"), ("model", "class")]
)
def test_other_versions_have_reports_too(project, sensitive, until, label):
    labels = pl.read_parquet(project.labels_path).cast({"boolean_value": pl.Int8})
    project.write("labels.parquet", labels)
    project.run_spec(sensitive, until=until, overrides={"cohort.label_type": label})
    assert ("Held-out metrics" in project.store.report("p")) == (until == "model")


def test_many_rows_of_two_subjects_are_a_small_count(project):
    project.events(*[(subject, day(1), "A") for subject in range(100)])
    rows = [
        (s, day(d), "train", s < 2 or s >= 70, "north" if s < 30 else "south")
        for s in range(100)
        for d in range(2, 10)
    ]
    names = ["subject_id", "prediction_time", "split", "boolean_value", "ward"]
    project.write("labels.parquet", pl.DataFrame(rows, names, orient="row"))
    project.run_spec(project.pipeline(windowed(), cohort={"attributes": {"ward": "ward"}}))
    assert ["north", "hidden", "hidden"] in table_rows(project.store.report("p"))


@pytest.mark.parametrize(
    ("block", "model"),
    [
        ({"kind": "patterns", "selection": "frequent"}, {"kind": "c45"}),
        ({"kind": "symbolic"}, {"kind": "ripper"}),
        (windowed(["2d", "9d"]), {"kind": "weighted_forest", "weights": "learned", "trees": 10}),
    ],
)
def test_a_code_of_two_subjects_with_many_rows_is_not_named(project, block, model):
    events = [(s, day(1), "SECRET" if s < 2 else "common", s % 3) for s in range(200)]
    project.events(*events, *[(s, day(1), "telling", 1) for s in range(5, 200, 5)])
    rows = [(s, day(2), "train" if s % 2 else "test", s % 5 == 0) for s in range(2, 200)]
    project.labels(*rows, *[(s, day(2, h / 9), "train", True) for s in (0, 1) for h in range(90)])
    project.run(block, model=model)
    page = project.store.report("p")
    assert "SECRET" not in page
    assert ("Weights by code and time" in page) == ("trees" in model)
    assert "telling" in page


@pytest.mark.parametrize(
    ("counts", "stated", "expected"),
    [
        ([0, 11, 500], None, [False, False, False]),
        ([3, 40, 500], None, [True, True, False]),
        ([6, 7, 500], None, [True, True, False]),
        ([3, 40, 500], 1, [True, False, True]),
    ],
)
def test_a_hidden_count_cannot_be_had_by_subtraction(counts, stated, expected):
    assert Disclosure(11).rows_to_hide(counts, stated=stated) == expected


def test_a_total_is_rounded_only_beside_a_close_one():
    disclosure = Disclosure(11)
    assert disclosure.count_beside(1003, [1003, 1014]) == "1,003"
    assert disclosure.count_beside(1003, [1013]) == "about 1,000"
    assert disclosure.count_beside(4, [9]) == "<11"


def test_an_external_validation_has_a_report(project):
    fit = project.run_spec(synthetic(1500, model={"kind": "logistic"}))
    pipeline = {"name": "external", "events": {"format": "synthetic", "subjects": 900, "seed": 1}}
    fitted = {"version": fit.manifest.reference, "other_subjects": True}
    project.run_spec(pipeline | {"cohort": {"kind": "labels"}, "fitted": fitted})
    project.store.report("external", project.folder / "report.html")
    page = (project.folder / "report.html").read_text()
    assert "It was tested on 900 predictions" in page
    assert f"The model was learned in {fit.manifest.reference}." in page
