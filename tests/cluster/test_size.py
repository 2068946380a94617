"""The paths that only large data takes, at small size."""

import operator
from unittest.mock import Mock

import polars as pl
import pytest
from distributed import Client

from ehrscale.cluster.progress import Progress
from ehrscale.cluster.remote import Remote
from ehrscale.pipeline import plan
from ehrscale.stages import event_writing, staging
from ehrscale.store import events as stored_events
from ehrscale.store import spills
from tests.support import Project, day, synthetic, windowed


def test_regrouped_spills_give_the_same_store(project, tmp_path_factory, monkeypatch):
    events = project.stored_events(project.run_spec(synthetic(300, name="source")))
    for number, shard in enumerate(
        events.sample(fraction=1, shuffle=True, seed=0).iter_slices(9000)
    ):
        project.write(f"events/{number}.parquet", shard)
    project.write(
        "labels.parquet", pl.DataFrame({"subject_id": range(300), "prediction_time": day(1)})
    )
    pipeline = project.pipeline(events={"repeated_rows": "drop"}, partitions=32)
    direct = Project(tmp_path_factory.mktemp("direct")).run_spec(pipeline)

    for name, value in (
        ("_FAN_OUT", 2),
        ("_MOST_PARTITIONS_PER_SPILL", 4),
        ("ROWS_PER_SPILL", 4000),
    ):
        monkeypatch.setattr(spills, name, value)
    monkeypatch.setattr(event_writing, "ROWS_PER_SPILL", 1000)
    monkeypatch.setattr(stored_events, "MOST_EVENTS_PER_PARTITION", 2000)
    planner = Mock(wraps=spills.plan_regroupings)
    monkeypatch.setattr(staging, "plan_regroupings", planner)
    regrouped = project.run_spec(pipeline)
    assert planner.call_count > 3
    assert regrouped.manifest.events.repeats == direct.manifest.events.repeats > 0
    assert project.stored_events(regrouped).equals(
        pl.concat(direct.events.batches()).sort(pl.all())
    )
    assert project.parts("spills") == set()


def test_many_prediction_rows_make_more_partitions(project, monkeypatch):
    monkeypatch.setattr(plan, "_MOST_ROWS_PER_PARTITION", 500)
    project.events(*[(i, day(1), "A") for i in range(40)])
    assert project.run().summary()["events"]["partitions"] == 1
    project.labels(*[(i, day(1, hours)) for i in range(40) for hours in range(48)])
    result = project.run(windowed("1d"))
    assert len(result.manifest.cohort.parts) == 4
    assert result.features.to_numpy().sum() == 40 * 24


def test_training_from_disk_gives_the_same_model(project):
    models = [
        project.run_spec(synthetic(2000, model={"kind": "xgboost", "on_disk": on_disk})).model
        for on_disk in (False, True)
    ]
    assert models[0].predict().equals(models[1].predict())


def test_training_from_disk_across_workers(project, scheduler):
    model = {"kind": "xgboost", "on_disk": True, "rounds": 30}
    here = project.run_spec(synthetic(3000, model=model, partitions=4))
    there = project.run_spec(
        synthetic(3000, model=model | {"rounds": 31}, partitions=4), scheduler=scheduler
    )
    assert there.metrics["auroc"] == pytest.approx(here.metrics["auroc"], abs=0.03)


@pytest.mark.slow
def test_the_graph_for_ten_thousand_partitions_schedules(scheduler):
    with Client(scheduler, set_as_default=False) as client:
        results, total = Remote(Progress(), client).map_and_merge(
            "features", operator.itemgetter(0, 0), [(i,) for i in range(10_000)], sum, int
        )
    assert (results, total) == (list(range(10_000)), sum(range(10_000)))
