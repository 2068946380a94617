"""What the columns of a table of labels become."""

import pytest

import ehrscale
from ehrscale.cohorts.attributes import ColumnAttribute
from tests.reading.helpers import lines
from tests.support import day


def rows_of(project, columns, *rows, **cohort):
    project.events((1, day(1), "K"))
    timed = [f"1,{day(number)},{row}" for number, row in enumerate(rows, 2)]
    project.write("labels.csv", lines(*timed, header=f"subject_id,prediction_time,{columns}"))
    return project.run(cohort=cohort | {"splits": {"train": 1}}).features.rows()


@pytest.mark.parametrize(
    ("columns", "rows", "cohort", "labels"),
    [
        ("y", ["H", "W"], {"label": "y", "values": {"h": "home", "w": "ward"}}, ["home", "ward"]),
        ("integer_value,float_value", ["2,", ",2.5"], {}, [2, 2.5]),
        # The names of stays are not read as numbers, so these are two.
        (
            "visit,boolean_value",
            ["1.1,true", "1.1,true", "1.10,false"],
            {"per": "stay", "stay": "visit"},
            [True, False],
        ),
    ],
)
def test_labels(project, columns, rows, cohort, labels):
    assert rows_of(project, columns, *rows, **cohort)["label"].to_list() == labels


def test_an_attribute_may_be_given_as_a_spec():
    as_spec = ehrscale.Labels(path="labels.csv", attributes={"site": ColumnAttribute(column="w")})
    assert as_spec == ehrscale.Labels(path="labels.csv", attributes={"site": "w"})
