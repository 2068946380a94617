"""What must hold of every family beyond the windows."""

import polars as pl
import pytest

import ehrscale
from tests.support import Project

pytestmark = pytest.mark.needs_jit

STEPS = {"lookback": "48h", "step": "12h", "sample": 150}
BLOCKS = {
    "trend": {"kind": "trend", "step": "12h"},
    "patterns": {"kind": "patterns", **STEPS, "keep": 50},
    "ucpd": {"kind": "patterns", **STEPS, "discretiser": "ucpd", "selection": "jep", "keep": 20},
    "intervals": {"kind": "intervals", **STEPS, "support": 0.3},
    "weighted": {"kind": "weighted", "weights": "learned", "trees": 30, "sample": 150},
    "by_type": {"kind": "weighted", "weights": "learned", "trees": 5, "granularity": "type"},
    "symbolic": {
        "kind": "symbolic",
        "lookback": "stay",
        "shapelets": 2,
        "words": 2,
        "candidates": 20,
    },
    "pooled": {"kind": "symbolic", "scope": "code", "paa": 4, "sample": 100, "candidates": 20},
}
COHORT = {"kind": "outcome", "index": "HOSPITAL_ADMISSION", "until": "HOSPITAL_DISCHARGE"}
COHORT |= {"outcome": "MEDS_DEATH", "offset": "48h"}


def run(project, events, labels, **options):
    project.write("events/0.parquet", events)
    project.write("labels.parquet", labels)
    more = {"features": BLOCKS, "partitions": options.pop("partitions", 1)}
    return project.run_spec(project.pipeline() | more | options.pop("more", {}), **options)


def values(result):
    return result.features.to_polars().drop("label")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("learned"))
    source = {"format": "synthetic", "scenario": "hospital", "subjects": 300}
    who = {"who": {"kind": "demographics"}}
    made = project.run_spec({"name": "made", "events": source, "cohort": COHORT, "features": who})
    events, labels = (
        pl.concat(made.events.batches()),
        made.features.rows().rename({"label": "boolean_value"}),
    )
    model = {"model": {"kind": "weighted_forest", "trees": 30}}
    return events, labels, run(project, events, labels, more=model, workers=1)


@pytest.mark.slow
def test_the_same_for_any_order_partitions_and_workers(first, project, scheduler):
    events, labels, result = first
    shuffled = (table.sample(fraction=1, shuffle=True, seed=0) for table in (events, labels))
    model = {"model": result.manifest.spec["model"]}
    other = run(project, *shuffled, partitions=8, scheduler=scheduler, more=model)
    assert values(other).equals(values(result))
    assert other.model.predict().equals(result.model.predict())


def test_held_out_labels_and_unseen_events_change_no_feature(first, project):
    events, labels, result = first
    flipped = labels.with_columns(pl.col("boolean_value") ^ (pl.col("split") != "train"))
    is_seen = pl.col("time") <= pl.col("subject_id").replace_strict(
        *labels.group_by("subject_id").agg(pl.col("prediction_time").max()), default=None
    )
    changed = events.with_columns(pl.col("numeric_value") + pl.when(is_seen).then(0).otherwise(50))
    late = events.with_columns(known_time=pl.datetime(2200, 1, 1)).drop_nulls("time")
    assert values(run(project, pl.concat([changed, late]), flipped)).equals(values(result))


def test_held_out_events_change_nothing_that_is_learned(first, project):
    events, labels, result = first
    is_other = ~pl.col("subject_id").is_in(labels.filter(split="train")["subject_id"].implode())
    other = run(project, events.with_columns(pl.col("numeric_value") * (1 + 9 * is_other)), labels)
    assert values(other).filter(split="train").equals(values(result).filter(split="train"))


def test_one_patient_is_scored_as_in_the_batch(first):
    events, labels, result = first
    subject, at, start = labels.select("subject_id", "prediction_time", "stay_start").row(7)
    fresh = result.features.compute(events.filter(subject_id=subject), at, stay_start=start)
    assert fresh.equals(values(result).select(fresh.columns)[7])


def test_the_transformer_learns_what_a_run_does(first):
    _, labels, result = first
    transformer = ehrscale.FeatureTransformer(result.manifest.spec, store=result.store)
    training = labels.filter(split="train")
    transformed = transformer.fit(training, training["boolean_value"]).transform(labels)
    assert transformed == pytest.approx(result.features.to_numpy(), nan_ok=True)


@pytest.mark.parametrize(
    ("scenario", "cohort", "titles"),
    [
        (
            "hospital",
            COHORT,
            {
                "symbolic": "The most telling shapes",
                "trend": "The shapes that fit",
                "patterns": "The most telling patterns",
            },
        ),
        (
            "adverse_drug_event",
            {"kind": "adverse_drug_event", "target": "I95.2"},
            {"weighted": "Weights by code and time"},
        ),
    ],
)
def test_each_has_its_panels(project, scenario, cohort, titles):
    # What is learned is shown only if held-out rows bear it out, so something must be planted.
    source = {"format": "synthetic", "scenario": scenario, "subjects": 3000, "signal": 2}
    blocks = {name: BLOCKS[name] for name in titles}
    project.run_spec({"name": "p", "events": source, "cohort": cohort, "features": blocks})
    page = project.store.report("p", min_count=3)
    assert [title for title in titles.values() if title not in page] == []
