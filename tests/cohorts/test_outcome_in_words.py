"""What a report calls the outcome, if it is given no `outcome_name`."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import ehrscale
from tests.cohorts.test_new_kinds import NEW_COHORT
from tests.support import Project, day, windowed


@pytest.mark.parametrize(
    ("cohort", "words"),
    [
        (
            ehrscale.AcuteKidneyInjury(creatinine="Cr", offset="24h"),
            "acute kidney injury after the first 24h of a stay",
        ),
        (
            ehrscale.Labels(path="l.csv", label="end", values={"Died": True, "Home": False}),
            "end = Died",
        ),
        (
            ehrscale.Outcome(index="in", outcome=list("ABCD"), horizon="30d", follow_up="complete"),
            "A or B or C or ... within 30d",
        ),
    ],
)
def test_built_in_cohorts(cohort, words):
    assert cohort.outcome_in_words(str) == words


def report_of(folder, pipeline):
    project = Project(folder)
    project.run_spec(pipeline)
    return project.store.report("p")


@pytest.mark.slow
def test_a_new_kind_of_cohort_needs_no_words(project):
    project.events(*[(subject, day(subject), "K") for subject in range(30)])
    pipeline = project.pipeline(
        plugins=str(project.write("unseen.py", NEW_COHORT)), features={"w": windowed()}
    )
    pipeline["cohort"] = {"kind": "days_unseen"}
    # A kind stays registered in its process, and other tests list all kinds.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        page = pool.submit(report_of, project.folder, pipeline).result()
    assert "The outcome is the outcome that its table of labels gives." in page
