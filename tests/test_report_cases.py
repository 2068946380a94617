"""What a report says, or leaves out, for small and unusual versions."""

import numpy as np
import polars as pl
import pytest

from ehrscale.core.errors import StoreError
from ehrscale.report import sample, support
from ehrscale.report.alerts import alerts_item
from ehrscale.report.disclosure import HIDDEN, Disclosure
from ehrscale.store.results import Alerts
from tests.support import day, windowed

LAST = windowed("all", "last")
BAYES = {"kind": "naive_bayes"}


def write(project, subjects=120, **columns):
    """K tells the outcome. The second half of the subjects are held out. None drops a column."""
    ids = range(subjects)
    project.events(*[(s, day(1), "K", s % 2 + s % 7 / 5) for s in ids])
    rows = {
        "subject_id": ids,
        "prediction_time": day(2),
        "split": ["train" if s < subjects / 2 else "test" for s in ids],
        "boolean_value": [s % 2 == 1 for s in ids],
    }
    rows = {name: values for name, values in (rows | columns).items() if values is not None}
    project.write("labels.parquet", pl.DataFrame(rows))


def test_events_alone_have_no_report(project):
    project.events((1, day(1), "A"))
    project.run()
    with pytest.raises(StoreError, match="p@1 has only events"):
        project.store.report("p")


def test_a_cohort_without_labels_has_no_outcome_and_few_ages_are_hidden(project):
    write(project, boolean_value=None)
    project.events(*[(subject, day(1), "Age", 47) for subject in range(5)], name="events/1.parquet")
    project.run(LAST)
    page = project.store.report("p")
    assert ("Who was studied" in page, "The outcome is" in page) == (True, False)
    assert "47 (47 to 47)" not in page
    assert "47 (47 to 47)" in project.store.report("p", min_count=5)


@pytest.mark.slow
def test_a_test_on_a_later_period_is_called_so(project):
    times = [day(2 if subject < 60 else 20) for subject in range(120)]
    write(project, split=None, prediction_time=times, ward=["north"] * 60 + [None] * 60)
    cohort = {"split_at": {"held_out": "2024-01-10"}, "attributes": {"ward": "ward"}}
    project.run(LAST, cohort=cohort, model=BAYES)
    assert "a later period of the same source, from 2024-01-10" in project.store.report("p")


@pytest.mark.slow
def test_a_fit_on_other_records_is_external_and_a_sample_is_declared(project, monkeypatch):
    write(project)
    project.run(LAST, model=BAYES)
    write(project, 200, split=None)
    fitted = {"version": "p@1", "other_subjects": True}
    project.run(features={}, fitted=fitted, partitions=4)
    monkeypatch.setattr(sample, "_MAX_HELD_OUT_ROWS", 100)
    page = project.store.report("p")
    assert "to other records, so the test is external" in page
    assert "This is a sample of 100 of them" in page


def test_counting_only_the_first_subjects_errs_towards_hiding(project, monkeypatch):
    project.events(*[(s, day(1), "K", s % 3) for s in range(40)])
    project.labels(*[(s, day(d), "train", s % 2 == 0) for s in range(40) for d in (2, 3)])
    project.run({"kind": "patterns", "selection": "frequent"}, partitions=4)
    assert ">Features: w</h2>" in project.store.report("p", min_count=20)
    monkeypatch.setattr(support, "_SAMPLED_SUBJECTS", 1)
    assert ">Features: w</h2>" not in project.store.report("p", min_count=20)


def test_patterns_are_shown_for_a_fit_that_is_applied_without_labels(project):
    write(project)
    project.run({"kind": "patterns", "selection": "frequent"})
    write(project, split=None, boolean_value=None)
    project.run(features={}, fitted="p@1")
    assert ">Features: w</h2>" in project.store.report("p")


@pytest.mark.slow
def test_a_model_of_rare_codes_and_open_windows_shows_no_weights_or_features(project):
    write(project)
    project.events(*[(subject, day(1), f"RARE{subject % 20}") for subject in range(120)])
    project.run(model={"kind": "weighted_forest", "trees": 5})
    page = project.store.report("p")
    assert ("Held-out metrics" in page, "RARE" in page) == (True, False)
    assert "Weights by code and time" not in page


def series(project, subjects_with_series):
    """Those with the outcome have a spike in K. Every subject has the code `seen`."""
    random = np.random.default_rng(0)
    events = [
        (s, day(1, h), "K", random.normal() + 6 * (s % 2) * (h == 3))
        for s in subjects_with_series
        for h in range(8)
    ]
    project.events(*events, *[(subject, day(1), "seen") for subject in range(80)])
    project.labels(*[(subject, day(2), "train", subject % 2 == 1) for subject in range(80)])


@pytest.mark.slow
def test_shapelets_of_a_code_that_some_lack_show_what_absence_adds(project):
    series(project, range(60))
    project.run({"kind": "symbolic"})
    assert "What absence adds" in project.store.report("p")


@pytest.mark.slow
def test_trends_with_nothing_in_the_nearest_step_have_no_chart(project):
    series(project, range(60))
    result = project.run({"kind": "trend", "trends": "local", "lookback": "36h", "step": "12h"})
    assert not result.features.columns.is_empty()
    assert "The shapes that fit" not in project.store.report("p")


@pytest.mark.parametrize(
    ("events", "caught", "words"),
    [(5, 5, HIDDEN), (15, 12, HIDDEN), (40, 37, "all but fewer than 11 of 40")],
)
def test_few_caught_or_missed_events_are_not_counted_out(events, caught, words):
    alerts = Alerts(
        events=events, caught=caught, median_lead_hours=1, false_per_patient_day=0, has_onsets=True
    )
    assert alerts_item({"model": alerts}, Disclosure(11), paced_by="it").table.rows[0][1] == words


@pytest.mark.slow
def test_an_autoencoder_shows_no_cell_that_one_outcome_lacks_and_its_applied_fit_none(project):
    write(project)
    project.events(*[(s, day(1), "AB"[s % 2]) for s in range(120)])
    block = {"kind": "windowed", "lookback": "4d", "step": "2d", "aggregations": "count"}
    project.run(block, model={"kind": "autoencoder", "epochs": 30, "early_stopping": None})
    assert "No code, at any time, differs" in project.store.report("p")
    write(project, split=None)
    project.events(*[(s, day(1), "AB"[s % 2]) for s in range(120)])
    applied = project.run(features={}, fitted={"version": "p@1", "other_subjects": True})
    assert applied.model.explanation()["stands_out"].is_null().all()
    assert "The model was learned in p@1" in project.store.report("p")
