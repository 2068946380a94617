"""When a subject was last seen, which ends follow-up and the extract."""

from datetime import datetime

import numpy as np
import pytest

import ehrscale
from ehrscale.cohorts.timeline import Timeline
from ehrscale.core.times import ALWAYS
from ehrscale.store.backend import Backend
from ehrscale.store.events import StoredEvents
from tests.support import day, windowed

EVENTS = """subject_id,time,known_time,code,id,status
1,2020-01-01 08:00,2020-01-01 08:00,K,1,final
1,2020-03-01 08:00,2020-03-01 08:00,K,2,final
1,2020-03-01 08:00,2020-03-02 08:00,K,2,void
2,2020-05-01 08:00,2020-05-01 08:00,K,3,final
2,2020-02-01 08:00,2020-05-02 08:00,K,3,corrected
3,2020-01-01 08:00,2020-01-01 08:00,OBSERVATION_START,4,final
4,1900-01-01 08:00,1900-01-01 08:00,K,5,final
4,1980-01-01 08:00,1980-01-01 08:00,MEDS_BIRTH,6,final
"""


def test_only_clinical_events_that_still_stand_count(project):
    path = project.write("results.csv", EVENTS)
    table = {"path": path, "key": "id", "deleted": {"status": "void"}}
    pipeline = {"name": "p", "events": {"format": "table", "tables": [table]}}
    record = ehrscale.run(pipeline, store=project.store, progress=False).manifest.events
    timeline = Timeline(StoredEvents.of(Backend(project.store.url).parts, record).read(), {})
    subjects = np.arange(5)  # The last has no events.
    seen = np.array([datetime(2020, 1, 1, 8), datetime(2020, 2, 1, 8)], "datetime64[us]")
    expected = [*seen.astype(np.int64), ALWAYS, ALWAYS, ALWAYS]
    assert timeline.last_clinical_time(subjects).tolist() == expected
    assert timeline.clinical.last_ever(subjects).tolist() == expected


@pytest.mark.parametrize(
    "strays",
    [
        [(subject, day(500), "MEDS_DEATH") for subject in range(10)],
        [(0, day(5000), "VISIT"), (1, day(6000), "VISIT")],
    ],
    ids=["a registry's later deaths", "mistyped years"],
)
def test_strays_do_not_move_the_end_of_a_small_extract(project, strays):
    visits = [(subject, day(n), "VISIT") for subject in range(100) for n in (1, 100, 120)]
    project.events(*visits, (5, day(110), "RELAPSE"), *strays)
    cohort = {"index": "VISIT", "outcome": "RELAPSE", "horizon": "30d", "follow_up": "last_event"}
    pipeline = project.pipeline(features={"w": windowed()}) | {
        "cohort": {"kind": "outcome"} | cohort
    }
    rows = project.run_spec(pipeline).features.rows()
    assert rows["prediction_time"].unique().to_list() == [day(1)]


def test_a_cohort_from_real_events_is_not_described_as_synthetic(project):
    project.events((1, day(1), "VISIT"), (1, day(5), "RELAPSE"))
    cohort = {"index": "VISIT", "outcome": "RELAPSE", "horizon": "30d", "follow_up": "complete"}
    project.run_spec(project.pipeline() | {"cohort": {"kind": "outcome"} | cohort})
    lineage = project.cli("describe", "p").stdout
    assert "events/0.parquet" in lineage
    assert "synthetic" not in lineage
