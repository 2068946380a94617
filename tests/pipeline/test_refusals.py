"""Settings that contradict each other, or cannot work, are refused with their cause."""

import pytest

import ehrscale
from ehrscale.core.errors import DataError, SpecError, StoreError
from ehrscale.pipeline.file import load_pipeline
from tests.support import day, synthetic, windowed

OUTCOME = {"kind": "outcome", "index": "A", "outcome": "B"}
MONTH = OUTCOME | {"horizon": "30d"}
STEPS = {"lookback": "4d", "step": "1d"}


def labels(**options):
    return {"cohort": {"kind": "labels", "path": "labels.csv", **options}}


def block(kind, **options):
    return {"features": {"w": {"kind": kind, **options}}}


def table(**options):
    return {"events": {"format": "table", "tables": [{"path": "events.csv", **options}]}}


def tuned(**space):
    return {"model": {"kind": "logistic", "tune": {"trials": 2, "space": space}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (labels(splits={"train": 0.5}), "add up to 1"),
        (labels(split_at={"held_out": "2024-01-01T00:00Z"}), "without an offset"),
        (labels(split_at={"tuning": "2024-02-01", "held_out": "2024-01-01"}), "start before"),
        (labels(splits={"train": 1}, split_at={"held_out": "2024-01-01"}), "only one of"),
        (labels(group_by="site"), "`group_by` names 'site'"),
        (labels(split_values={"held_out": "A"}), "lists values of the attribute"),
        (labels(attributes={"label": "x"}), "label"),
        (labels(time="t", at="1d"), "`time` or `at`"),
        (labels(combine="any"), "belong to `per: stay`"),
        (labels(per="stay", combine="any", label_type="number"), "true or false"),
        (labels(onset="t", onset_after="6h"), "and not both"),
        (labels(values={"yes": True}), "Give `label`"),
        ({"cohort": OUTCOME}, "how long to look"),
        ({"cohort": MONTH | {"step": "1d"}}, "needs `until`"),
        ({"cohort": MONTH | {"index_starts_stay": False}}, "no effect without `until`"),
        ({"cohort": MONTH | {"gap": "30d"}}, "gap"),
        ({"cohort": MONTH | {"follow_up": "2024-13-45"}}, "follow_up"),
        ({"cohort": MONTH | {"index_between": ["2024-02-01", "2024-01-01"]}}, "earlier day first"),
        ({"cohort": MONTH | {"include": {"age": {"min": 18}, "events": 2}}}, "include"),
        ({"cohort": {"kind": "adverse_drug_event", "target": "L27"}}, "below a category"),
        (block("windowed", bins=["1d", "stay"]), "edge of a bin"),
        (block("windowed", hierarchy="snomed"), "For a table"),
        (block("patterns", **STEPS, discretiser="expert"), "go under `cuts`"),
        (block("patterns", **STEPS, discretiser={"method": "ucpd", "levels": 4}), "levels"),
        (block("symbolic", shapelets=0), "give `words`"),
        (block("symbolic", words=40), "Lower `words`"),
        (block("weighted", weights="heavy"), "weights"),
        (tuned(c={"low": 2, "high": 1}), "below `high`"),
        (tuned(c=[]), "cannot be nothing"),
        (tuned(c=[-1]), "cannot be -1"),
        (
            {"model": {"kind": "ensemble", "members": [{"kind": "c45"}] * 2, "weights": [1]}},
            "one weight",
        ),
        ({"model": {"kind": "estimator", "estimator": "forest"}}, "a scikit-learn estimator"),
        ({"model": {"kind": "logistic"}, "features": {}}, "at least one block"),
        ({"model": {"kind": "logistic"}, "comparators": "sofa"}, "sofa"),
        ({"partitions": 3}, "Try 4"),
        (table(columns="*", one_per="id"), "one event in a row"),
        (table(split={"note": ";"}), "`split` names 'note'"),
        (table(from_path="("), "no regular expression"),
        ({"events": {"format": "meds", "path": "x", "timezone": "Paris"}}, "unknown time zone"),
        ({"events": {"format": "synthetic", "signal": 0}}, "other scenarios"),
        ({"events": {"format": "synthetic", "seed": 1, "Seed": 2}}, "two spellings"),
    ],
)
def test_before_any_work(settings, cause):
    with pytest.raises(SpecError, match=cause):
        load_pipeline(synthetic(**settings), None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workers": 0}, "at least 1"),
        ({"workers": 2, "scheduler": "scheduler.json"}, "either workers or a scheduler"),
        ({"until": "feature"}, "features"),
    ],
)
def test_the_arguments_of_a_run(project, options, cause):
    with pytest.raises(SpecError, match=cause):
        project.run_spec(synthetic(), **options)


def test_an_override_can_pick_an_item_of_a_list():
    pipeline = synthetic(features={"w": ehrscale.Windowed(windows=["1d", "7d"])})
    overridden = load_pipeline(pipeline, {"features.w.windows.1": "30d"})
    assert overridden.features["w"].windows == ("1d", "30d")


@pytest.mark.parametrize(
    ("label", "options", "error", "cause"),
    [
        (lambda n: None, {}, DataError, "No training row has a label"),
        (lambda n: n % 2 == 0, {"block": windowed("1h")}, SpecError, "no columns"),
        (str, {"cohort": {"label_type": "class"}}, DataError, "the limit is 200"),
        (float, {"model": {"kind": "xgboost", "threshold": 0.3}}, SpecError, "true or false"),
    ],
)
def test_what_cannot_be_learned(project, label, options, error, cause):
    project.events(*[(subject, day(1), "K") for subject in range(300)])
    rows = [f"{n},{day(5)},train,{'' if label(n) is None else label(n)}" for n in range(300)]
    project.write("labels.csv", "\n".join(["subject_id,prediction_time,split,y", *rows]))
    cohort = {"label": "y", "label_type": "number" if label is float else "boolean"}
    settings = {"model": {"kind": "xgboost"}} | options
    settings["cohort"] = cohort | options.get("cohort", {})
    with pytest.raises(error, match=cause):
        project.run(**settings)


def test_a_fit_needs_features_and_labels_of_its_type(project):
    project.run_spec(synthetic(200), until="events")
    project.run_spec(synthetic(200, model={"kind": "logistic"}))
    project.write("labels.csv", f"subject_id,prediction_time,float_value\n1,{day(1)},2.5")
    pipeline = {"name": "applied", "events": synthetic(200)["events"]}
    pipeline["cohort"] = {"kind": "labels", "path": str(project.labels_path)}
    with pytest.raises(StoreError, match="p@1 has no features"):
        project.run_spec(pipeline | {"fitted": "p@1"})
    with pytest.raises(DataError, match="predicts boolean labels"):
        project.run_spec(pipeline | {"fitted": "p@2"})
