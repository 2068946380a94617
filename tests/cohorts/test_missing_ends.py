"""Stays whose end was never recorded."""

from tests.support import day


def test_ends_that_are_missing_evenly_do_not_mark_the_extracts_end(project):
    subjects = range(100)
    finished = [subject for subject in subjects if subject % 4]
    project.events(
        *[(subject, day(subject), "in") for subject in subjects],
        *[(subject, day(subject + 2), "out") for subject in finished],
        (1, day(2), "sepsis"),
    )
    cohort = {"kind": "outcome", "index": "in", "outcome": "sepsis", "until": "out"}
    result = project.run_spec(project.pipeline() | {"cohort": cohort})
    assert result.attrition["rows"][-1] == len(finished)
    assert not result.attrition["rule"].str.contains("extract's end").any()
