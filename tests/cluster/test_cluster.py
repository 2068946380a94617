import subprocess
import sys

import psutil
import pytest

from ehrscale.core.errors import DataError
from tests.support import Project, day, synthetic


@pytest.mark.slow
def test_a_real_cluster_gives_the_same_features_and_a_like_model(tmp_path, scheduler):
    pipeline = synthetic(6000, model={"kind": "xgboost"}, partitions=4)
    here = Project(tmp_path / "here").run_spec(pipeline)
    there = Project(tmp_path / "there").run_spec(pipeline, scheduler=scheduler)
    assert there.features.to_polars().equals(here.features.to_polars())
    assert there.features.columns.equals(here.features.columns)
    assert there.metrics["auroc"] == pytest.approx(here.metrics["auroc"], abs=0.02)
    # A member that had trained alone would have seen half of the rows.
    cover = [r.model.booster.trees_to_dataframe()["Cover"][0] for r in (here, there)]
    assert cover[1] == pytest.approx(cover[0], rel=0.05)


def test_a_worker_with_no_rows_does_not_stall_training(project, scheduler):
    project.events(*[(1, day(at), "A") for at in range(8)])
    project.labels(*[(1, day(at), "train", at > 3) for at in range(8)])
    pipeline = project.pipeline(model={"kind": "xgboost", "rounds": 3}, partitions=4)
    assert len(project.run_spec(pipeline, scheduler=scheduler).model.predict()) == 8


def test_a_workers_error_reaches_the_user_as_it_is(project, scheduler):
    project.events((7, day(1), "A"))
    project.labels(("007", day(2)))
    with pytest.raises(DataError, match="leading zeros"):
        project.run_spec(project.pipeline(), scheduler=scheduler)


def test_a_default_run_opens_no_socket_to_listen_on(project):
    path = project.save(synthetic(3000, model={"kind": "xgboost"}))
    run = subprocess.Popen(
        [sys.executable, "-m", "ehrscale", "run", path, "--store", project.store.url]
    )
    process, looks, listening = psutil.Process(run.pid), 0, []
    while run.poll() is None:
        try:
            for member in (process, *process.children(recursive=True)):
                listening += member.net_connections("inet")
            looks += 1
        except psutil.Error:
            continue
    assert (run.returncode, listening) == (0, [])
    assert looks > 10
