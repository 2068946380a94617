"""The adverse-drug-event and kidney-injury cohorts."""

from datetime import timedelta

import pytest

from ehrscale.core.errors import DataError, SpecError
from tests.support import REPOSITORY, cohort_of, day, windowed

ADE = {"kind": "adverse_drug_event", "target": "I95.2", "min_positives": 1, "splits": {"train": 1}}
AKI = {"kind": "acute_kidney_injury", "creatinine": "Cr", "admission": "in", "discharge": "out"}


def test_the_target_against_its_siblings(project):
    project.events(
        *[(1, day(at), f"DX//{code}") for at, code in ((2, "I95.0"), (5, "I952†"), (9, "I95.21"))],
        *[(2, day(at), "DX//I95.9") for at in (3, 8)],
        *[(subject, day(1), "DX//I10") for subject in (1, 2, 3)],
        (1, day(5), "DRUG//same instant"),
        (3, day(4), "DIAGNOSIS//ICD//9//I952"),
    )
    block = windowed(hierarchy="icd10")
    result = project.run_spec(project.pipeline() | {"cohort": ADE, "features": {"w": block}})
    before = timedelta(microseconds=1)
    assert result.features.to_polars().drop("split").rows(named=True) == [
        {"subject_id": s, "prediction_time": day(at) - before, "label": s == 1}
        | {"w/DX//I00-I99/all/count": 1, "w/DX//I10/all/count": 1}
        for s, at in ((1, 2), (2, 3))
    ]
    last = project.run_spec(project.pipeline() | {"cohort": ADE | {"take": "last", "gap": "1d"}})
    assert cohort_of(project, last)["prediction_time"].to_list() == [
        day(8) - before,
        day(7) - before,
    ]
    with pytest.raises(DataError, match="1 positives, too few"):
        project.run_spec(project.pipeline() | {"cohort": ADE | {"min_positives": 50}})
    with pytest.raises(SpecError, match=r"no event has K52\.1"):
        project.run_spec(project.pipeline() | {"cohort": ADE | {"target": "K52.1"}})


@pytest.mark.parametrize(
    ("overrides", "low", "high"),
    [
        ({}, 0.7, 1),
        ({"events.signal": 0}, 0.45, 0.55),
        ({"events.signal": 0, "cohort.take": "last"}, 0.45, 0.55),
    ],
)
@pytest.mark.needs_jit
def test_repeated_diagnoses_give_no_signal_away(project, overrides, low, high):
    size = {"events.subjects": 6000, "cohort.splits": {"train": 0.5, "held_out": 0.5}}
    size |= {"model.rounds": 30, "features.history.min_prevalence": 0.1}
    pipeline = REPOSITORY / "pipelines/synthetic_adverse_drug_event.yaml"
    assert low < project.run_spec(pipeline, overrides=size | overrides).metrics["auroc"] < high


def injuries(project, stays, *more, **options):
    events = [(0, day(1), "in"), (0, day(9), "out"), (0, day(1), "Cr", 1), (0, day(5), "Cr", 1)]
    for subject, readings in enumerate(stays, 1):
        events += [(subject, day(1), "in"), (subject, day(9), "out")]
        events += [(subject, day(1, hour), "Cr", value) for hour, value in readings.items()]
    project.events(*events, *more)
    rows = cohort_of(project, project.run_spec(project.pipeline() | {"cohort": AKI | options}))
    assert set(rows.select("prediction_time", "stay_start").rows()) == {(day(3), day(1))}
    by_subject = dict(rows.select("subject_id", "label").rows())
    return [by_subject.get(subject) for subject in range(1, len(stays) + 1)]


def test_the_creatinine_criteria(project):
    cases = [
        ({0: 0.9, 40: 1.2}, None),
        ({0: 1.0, 49: 1.3}, False),
        ({0: 1.0, 60: 1.1, 100: 1.4}, True),
        ({0: 0.6, 60: 0.75, 120: 0.9}, True),
        ({0: 1.6, 72: 1.0}, False),
        ({30: 1.1, 54: 1.4}, True),  # In float32, that rise is under 0.3.
        ({30: 1.1, 54: 1.39}, False),
        ({60: 3}, None),
        ({0: 4.1, 60: 4.1}, None),
        ({0: 1, 60: 1, 200: 3}, False),
    ]
    assert injuries(project, [readings for readings, _ in cases]) == [label for _, label in cases]
    assert injuries(project, [{0: 1.6, 72: 1.0}], baseline="stay_min") == [None]


def test_kidney_exclusions(project):
    others = [
        (1, day(2), "MEDS_DEATH"),
        (2, day(2), "DIAGNOSIS//ICD//9//5856"),
        (3, day(9), "N18.6"),  # At discharge, so it may be a consequence.
    ]
    assert injuries(project, [{0: 1, 12: 1}] * 3, *others) == [None, None, False]


def test_creatinine_in_other_units(project):
    with pytest.raises(SpecError, match="is not in mg/dL"):
        injuries(project, [], (1, day(1), "Cr//µmol/L", 80), creatinine="Cr*")
    assert injuries(project, [{0: 80, 60: 80, 70: 106.5}], unit="umol/L") == [True]


@pytest.mark.needs_jit
def test_synthetic_kidney_injury_can_be_learned(project):
    pipeline = REPOSITORY / "pipelines/synthetic_kidney_injury.yaml"
    assert project.run_spec(pipeline, overrides={"events.subjects": 1500}).metrics["auroc"] > 0.65


def test_a_whole_record_is_one_stay_by_default(project):
    readings = {1: (1, 1.1), 2: (1, 2), 3: (1, 2)}
    events = [
        (s, day(d), "Cr", value)
        for s in readings
        for d, value in zip((1, 4), readings[s], strict=True)
    ]
    project.events(*events, (3, day(2), "dialysis"))
    cohort = {"kind": "acute_kidney_injury", "creatinine": "Cr", "end_stage": "dialysis"}
    rows = cohort_of(project, project.run_spec(project.pipeline() | {"cohort": cohort}))
    assert rows.select("subject_id", "prediction_time", "label").rows() == [
        (1, day(3), False),
        (2, day(3), True),
    ]
