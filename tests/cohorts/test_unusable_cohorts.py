"""A cohort that cannot be built as it is written is refused with its cause."""

import polars as pl
import pytest

from ehrscale.core.errors import DataError, SpecError
from tests.support import day, synthetic

OUTCOME = {"kind": "outcome", "index": "in", "outcome": "K"}
MONTH = OUTCOME | {"horizon": "30d", "follow_up": "complete"}
KIDNEY = {"kind": "acute_kidney_injury", "creatinine": "K", "admission": "in"}
HEADER = "subject_id,prediction_time"


@pytest.fixture
def stay(project):
    project.events((1, day(1), "in"), (1, day(2), "K", 1), (1, day(9), "out"), (2, day(1), "K", 1))
    return project


@pytest.mark.parametrize(
    ("cohort", "error", "cause"),
    [
        (MONTH | {"attributes": {"site": "ward"}}, SpecError, "site names a column"),
        (MONTH | {"include": {"codes": "K", "within": "stay"}}, DataError, "needs stays"),
        (OUTCOME | {"until": "out", "step": "1ms"}, SpecError, "1ms gives over 50,000,000 rows"),
        (KIDNEY, SpecError, "discharge is missing"),
        ({"kind": "labels"}, SpecError, "a 'meds' source has no labels of its own"),
    ],
)
def test_cohorts_from_events(stay, cohort, error, cause):
    with pytest.raises(error, match=cause):
        stay.run_spec(stay.pipeline() | {"cohort": cohort})


@pytest.mark.parametrize(
    ("scenario", "cohort", "cause"),
    [
        ("outpatient", {"label": "y"}, "cohort.label describes a label file"),
        ("hospital", {}, "'hospital' has no labels of its own"),
    ],
)
def test_a_sources_own_labels(project, scenario, cohort, cause):
    pipeline = synthetic(20, cohort={"kind": "labels", **cohort})
    pipeline["events"]["scenario"] = scenario
    with pytest.raises(SpecError, match=cause):
        project.run_spec(pipeline)


def test_kidney_stays_that_mostly_start_again_before_they_end(project):
    marks = [(1, "in"), (2, "in"), (8, "out"), (9, "out")]
    events = [(subject, day(at), code) for subject in range(15) for at, code in marks]
    project.events(*events, (99, day(1), "in"), (99, day(2), "K", 1), (99, day(9), "out"))
    with pytest.raises(DataError, match="over a third of the stays start again"):
        project.run_spec(project.pipeline() | {"cohort": KIDNEY | {"discharge": "out"}})


@pytest.mark.parametrize(
    ("rows", "options", "error", "cause"),
    [
        (
            ["float_value", "2.5", "3.5"],
            {"onset_after": "6h"},
            SpecError,
            "an onset needs labels that are true or false",
        ),
        (
            ["boolean_value,began", f"true,{day(30)}", "true,"],
            {"onset": "began"},
            DataError,
            "line 3: the label is true, and no row of its stay has an onset",
        ),
        (
            ["boolean_value,site", "true,north", "false,north"],
            {
                "attributes": {"site": "site"},
                "group_by": "site",
                "split_at": {"held_out": "2024-01-15"},
                "horizon": "1d",
            },
            DataError,
            "1 values of 'site' lie in several of the splits that `split_at` makes",
        ),
    ],
)
def test_a_table_of_labels(stay, rows, options, error, cause):
    keys = [HEADER, f"1,{day(10)}", f"2,{day(20)}"]
    stay.write("labels.csv", "\n".join(map(",".join, zip(keys, rows, strict=True))))
    with pytest.raises(error, match=cause):
        stay.run(cohort=options)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (
            {"boolean_value": True, "split": "train"},
            {"boolean_value": True},
            r"2\.parquet has no column 'split', and other label files do",
        ),
        (
            {"boolean_value": True},
            {"float_value": 2.5},
            r"has boolean labels \(.*1\.parquet\) and number labels \(.*2\.parquet\)",
        ),
    ],
)
def test_label_files_that_differ(stay, first, second, cause):
    for subject, cells in enumerate([first, second], 1):
        row = {"subject_id": subject, "prediction_time": day(10), **cells}
        stay.labels_path = stay.write(f"labels/{subject}.parquet", pl.DataFrame([row])).parent
    with pytest.raises(DataError, match=cause):
        stay.run()


def test_an_attribute_with_two_values_for_a_subject(stay):
    stay.labels((1, day(10)), (2, day(10)))
    sites = stay.write("sites.csv", "subject_id,site\n2,north\n1,north\n1,south\n")
    with pytest.raises(DataError, match=r"line 3: this subject has several values for .* 'site'"):
        stay.run(cohort={"attributes": {"site": {"path": sites, "value": "site"}}})


def test_a_comparator_that_is_no_number(project):
    project.events(*[(n, day(1), "K", n) for n in range(40)])
    rows = [f"{n},{day(5)},{'train' if n < 20 else 'held_out'},{n % 2},high" for n in range(40)]
    project.write("labels.csv", "\n".join([f"{HEADER},split,boolean_value,sofa", *rows]))
    with pytest.raises(DataError, match="values of the attribute 'sofa' are no numbers"):
        project.run(
            cohort={"attributes": {"sofa": "sofa"}}, model={"kind": "logistic"}, comparators="sofa"
        )
