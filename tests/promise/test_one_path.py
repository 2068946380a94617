"""A batch job, `compute`, `score` and `FeatureTransformer` give the same values."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

import ehrscale
from ehrscale.core.errors import DataError, SpecError
from tests.promise.test_time_travel import EVERY_FAMILY
from tests.support import REPOSITORY, day, synthetic, windowed

PLUGINS = {"jumps": {}, "centred": {}}


def assert_equal(values, expected):
    np.testing.assert_array_equal(np.asarray(values, np.float32), expected)


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(EVERY_FAMILY | PLUGINS)))
def test_every_family_has_one_path(project, seed, kind):
    pipeline = synthetic(model={"kind": "xgboost", "rounds": 5}, partitions=2)
    pipeline["events"] |= {"subjects": 300, "seed": seed}
    pipeline["features"] = {"f": {"kind": kind, **(EVERY_FAMILY | PLUGINS)[kind]}}
    if "step" in pipeline["features"]["f"]:  # Outpatients' visits lie months apart.
        pipeline["features"]["f"] |= {"lookback": "360d", "step": "90d"}
    if kind in PLUGINS:
        pipeline["plugins"] = REPOSITORY / f"examples/{kind}.py"
    result = project.run_spec(pipeline)
    rows, batch = result.features.rows(), result.features.to_numpy()
    assert np.nan_to_num(batch).any()

    training = rows.filter(split="train").sample(fraction=1, shuffle=True, seed=seed)
    keys = ["subject_id", "prediction_time"]
    transformer = ehrscale.FeatureTransformer(pipeline, store=project.store)
    transformer.fit(training[keys], training["label"])
    assert transformer.columns_.equals(result.features.columns)
    assert_equal(transformer.transform(rows[keys].reverse()), batch[::-1])

    applying = {key: pipeline[key] for key in ("events", "cohort")} | {"name": "q", "fitted": "p"}
    assert_equal(project.run_spec(applying).features.to_numpy(), batch)

    events, features, model = project.stored_events(result), result.features, result.model
    risks = model.predict()["predicted_boolean_probability"]
    for row in np.random.default_rng(seed).choice(len(rows), 10).tolist():
        subject, at = rows[keys].row(row)
        history = events.filter(subject_id=subject).sample(fraction=1, shuffle=True, seed=seed)
        assert_equal(features.compute(history, at).drop(keys)[0].row(0), batch[row])
        assert model.score(history, at)["predicted_boolean_probability"][0] == risks[row]


def meds_events(*rows):
    return pl.DataFrame(rows, ["time", "code", "numeric_value"], orient="row")


def last_values(project, *ranges):
    """The features of a source with a wide table for each of these `ranges`."""
    tables = []
    for (code, value), limits in zip([("pH", 7.4), ("HR", 80)], ranges, strict=False):
        path = project.write(f"{code}.csv", f"id,charted,{code}\n1,{day(1)},{value}\n")
        table = {"path": path, "subject": "id", "time": "charted", "columns": code}
        tables.append(table | {"ranges": limits})
    project.labels((1, day(5)))
    pipeline = project.pipeline(windowed("all", "last"))
    return project.run_spec(pipeline | {"events": {"format": "table", "tables": tables}}).features


def test_c4_ranges_hold_for_events_in_the_layout_of_meds(project):
    events = meds_events((day(1), "pH", 7.25), (day(2), "pH", 735))
    for ranges in ([{"pH": [6, 8]}], [{"*": [6, 8]}], [{"pH": [6, 8]}, {}]):
        assert last_values(project, *ranges).compute(events, day(5))["w/pH/all/last"][0] == 7.25


def test_c4_one_tables_range_for_every_code_drops_no_other_tables_value(project):
    features = last_values(project, {"*": [6, 8]}, {})
    with pytest.raises(DataError, match="one table for each"):
        features.compute(meds_events((day(1), "HR", 90)), day(5))
    tables = [pl.DataFrame({"charted": [day(1)], code: 90}) for code in ("pH", "HR")]
    assert features.compute(tables, day(5)).row(0)[2:] == (90, None)


def test_c4_each_time_has_its_own_stay(project):
    events = [(1, day(number), "K", 1) for number in (1, 2, 11)]
    project.events(*events)
    stays = {"prediction_time": [day(3), day(12)], "stay_start": [day(0), day(10)]}
    project.write("labels.parquet", pl.DataFrame({"subject_id": 1, "split": "train", **stays}))
    features = project.run(windowed("stay")).features
    assert features.to_numpy().ravel().tolist() == [2, 1]
    fresh = meds_events(*(event[1:] for event in events))
    computed = features.compute(fresh, [day(12), day(3)], stay_start=[day(10), day(0)])
    assert computed["w/K/stay/count"].to_list() == [2, 1]
    assert features.compute(fresh, [day(3), day(12)], stay_start=day(0))[:, -1].to_list() == [2, 3]
    with pytest.raises(SpecError, match="one for each of the 1"):
        features.compute(fresh, day(3), stay_start=[day(0), day(1)])
    with pytest.raises(SpecError, match="Give `stay_start`"):
        features.compute(fresh, day(3))


@pytest.mark.parametrize("by_table", [False, True])
def test_c4_a_new_leaf_counts_under_a_fitted_ancestor(project, by_table):
    old, new, ancestor = "ICD10CM//E11.9", "ICD10CM//E11.65", "ICD10CM//E11"
    table = project.write("parents.csv", f"code,parent\n{old},{ancestor}\n{new},{ancestor}\n")
    project.events((1, day(1), old))
    project.labels((1, day(5)))
    features = project.run(windowed(hierarchy={"path": table} if by_table else "icd10")).features
    computed = features.compute(meds_events((day(1), new, None)), day(5))
    assert computed[f"w/{ancestor}/all/count"][0] == 1
    project.events((1, day(1), new))
    batch = project.run(name="q", features={}, fitted="p").features
    assert computed.row(0)[2:] == tuple(batch.to_numpy()[0])
    with pytest.raises(DataError, match="None of these events has a code"):
        features.compute(meds_events((day(1), "ICD10CM//Z99.2", None)), day(5))


def test_a_model_scores_where_its_hierarchy_cannot_be_read(project, caplog):
    table = project.write("parents.csv", "code,parent\nK,salt\n")
    project.events((1, day(1), "K"))
    project.labels((1, day(5)))
    features = project.run(windowed(hierarchy={"path": table})).features
    table.unlink()
    computed = features.compute(meds_events((day(1), "K", None), (day(1), "NA", None)), day(5))
    assert computed["w/salt/all/count"][0] == 1
    assert "hierarchy of the block 'w' cannot be read" in caplog.text


def test_c5_the_transformer_outlasts_gc(project):
    project.events((1, day(1), "K"), (1, day(2), "K"), (2, day(1), "K"))
    project.labels((1, day(5)))
    rows = pl.DataFrame({"subject_id": [2, 1], "prediction_time": day(5)})
    transformer = ehrscale.FeatureTransformer(project.pipeline(), store=project.store).fit(rows)
    project.store.gc()
    assert not project.parts()
    assert transformer.transform(rows).tolist() == [[1], [2]]


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Tokyo"])
def test_a_versions_own_times_can_be_passed_back(project, zone):
    noon = datetime(2024, 3, 1, 12)
    project.events(*[(1, noon + timedelta(hours=hour), "K", 1) for hour in range(-12, 12)])
    project.labels((1, noon))
    pipeline = project.pipeline(windowed("all", "count"), events={"timezone": zone})
    result = project.run_spec(pipeline)
    features = result.features
    rows = features.rows()
    assert rows["prediction_time"].to_list() == [noon.replace(tzinfo=ZoneInfo(zone))]

    transformer = ehrscale.FeatureTransformer(pipeline, store=project.store)
    assert transformer.fit_transform(rows).tolist() == features.to_numpy().tolist() == [[13]]
    features.write(project.folder / "features.csv")
    for keys in (rows, project.folder / "features.csv"):
        found = features.at(keys)
        assert found["time"].to_list() == found["prediction_time"].to_list()
        assert found["w/K/all/count"].to_list() == [13]
    computed = features.compute(pl.concat(result.events.batches()), rows["prediction_time"])
    assert computed.select("prediction_time", "w/K/all/count").rows() == [(rows.row(0)[1], 13)]


def test_a_measurement_in_a_new_unit_is_not_ignored(project):
    def table(*units):
        rows = [{"time": day(1), "code": "K", "numeric_value": 5, "uom": unit} for unit in units]
        return pl.DataFrame(rows).with_columns(subject_id=1)

    path = project.write("labs.parquet", table("mmol/L"))
    project.labels((1, day(5)))
    events = {"format": "table", "tables": [{"path": str(path), "unit": "uom"}]}
    features = project.run_spec(
        project.pipeline(windowed("all", "last")) | {"events": events}
    ).features
    assert features.compute(table("mmol/L", "mEq/L"), day(5))["w/K//mmol/L/all/last"][0] == 5
    with pytest.raises(DataError, match="'K' is given in mEq/L"):
        features.compute(table("mEq/L"), day(5))
