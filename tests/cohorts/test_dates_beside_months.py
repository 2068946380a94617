"""A code whose times are days for some subjects, and only a month for another."""

from tests.reading.helpers import lines


def test_only_the_month_leaves_an_outcome_open(project):
    starts = [f"{subject},2024-01-13,in," for subject in range(9)]
    outcomes = ["0,2024-01,stroke,", *(f"{subject},2024-01-20,stroke," for subject in range(1, 9))]
    project.write("events/a.csv", lines(*starts, *outcomes))
    cohort = {"kind": "outcome", "index": "in", "outcome": "stroke"}
    cohort |= {"horizon": "30d", "follow_up": "complete"}
    # Some partitions hold no month.
    result = project.run_spec(project.pipeline(table={}, partitions=4) | {"cohort": cohort})
    rows_left = dict(result.attrition.select("rule", "rows").rows())
    assert rows_left["only a month or a year is known, which leaves it open"] == 8
    assert result.attrition["rows"][0] == 9
    assert result.attrition["rows"][-1] == 8
