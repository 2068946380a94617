from typing import get_args

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from ehrscale import Synthetic
from ehrscale.sources.formats import synthetic
from tests.support import Project, windowed


def generate(project, partitions=None, **options):
    pipeline = {"name": "p", "events": {"format": "synthetic", **options}, "partitions": partitions}
    return project.stored_events(project.run_spec(pipeline))


def test_a_subject_depends_only_on_its_id_and_the_seed(project, tmp_path_factory, monkeypatch):
    few = generate(project, subjects=100)
    assert not few.equals(generate(project, subjects=100, seed=1))
    monkeypatch.setattr(synthetic, "_SUBJECTS_PER_PIECE", 40)
    more = generate(Project(tmp_path_factory.mktemp("other")), 4, subjects=300)
    assert_frame_equal(few, more.filter(pl.col("subject_id") < 100))


def test_its_shape(project):
    events = generate(project, subjects=4000)
    lengths = events["subject_id"].value_counts()["count"]
    assert lengths.mean() == pytest.approx(200, rel=0.1)
    assert lengths.max() > 8 * lengths.median()
    assert events["code"].n_unique() == pytest.approx(5000, rel=0.05)
    diagnoses = events.filter(pl.col("code").str.starts_with("DIAGNOSIS"))["code"]
    counts = diagnoses.value_counts(sort=True)["count"]
    assert counts[0] / counts[9] == pytest.approx(10, rel=0.3)
    assert (events["code"] == "MEDS_BIRTH").sum() == 4000
    last = events.drop_nulls("time").sort("time").group_by("subject_id").last()
    assert 0 < (last["code"] == "MEDS_DEATH").sum() == (events["code"] == "MEDS_DEATH").sum()


@pytest.mark.needs_jit
def test_the_outcome_needs_more_than_counts(project):
    def auroc(aggregations):
        pipeline = {
            "name": "p",
            "events": {"format": "synthetic", "subjects": 8000},
            "cohort": {"kind": "labels", "splits": {"train": 0.6, "held_out": 0.4}},
            "features": {"w": windowed("all", aggregations, max_codes=40)},
            "model": {"kind": "xgboost"},
        }
        return project.run_spec(pipeline).metrics["auroc"]

    assert 0.55 < auroc(["count"]) < auroc(["count", "recency", "slope"]) - 0.05 < 0.85


@pytest.mark.parametrize("scenario", get_args(Synthetic.model_fields["scenario"].annotation))
def test_in_every_scenario_more_subjects_leave_the_first_as_they_were(project, scenario):
    def events(subjects):
        source = {"format": "synthetic", "subjects": subjects, "scenario": scenario}
        return project.stored_events(project.run_spec({"name": "p", "events": source}))

    few = events(30)
    assert few["subject_id"].n_unique() == 30
    assert events(40).join(few, on="subject_id", how="semi").sort(pl.all()).equals(few)
