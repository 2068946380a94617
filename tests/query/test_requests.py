"""Lesser ways of reading a version, and requests that are refused with their cause."""

import json

import polars as pl
import pytest

import ehrscale
from ehrscale.core.errors import DataError, SpecError, StoreError
from ehrscale.query import conversion
from ehrscale.query.export import write_tables
from tests.support import Project, day, windowed

LAST = windowed("all", "last")
EVENT = {"time": day(1), "code": "K", "numeric_value": 1.0}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A model `p`, and `untested`, which has no held-out rows."""
    project = Project(tmp_path_factory.mktemp("requests"))
    project.events(*[(subject, day(1), "K", subject % 2) for subject in range(40)])
    for name, training in ("untested", 40), ("p", 30):
        rows = [(s, day(2), "train" if s < training else "test", s % 2 == 1) for s in range(40)]
        project.labels(*rows)
        project.run(LAST, model={"kind": "logistic"}, name=name)
    return project


def test_what_is_opened_says_what_it_is(stored):
    store = stored.store
    assert list(map(repr, [store, store.events("p"), store.features("p"), store.model("p")])) == [
        f"Store({store.url!r})",
        "<EventSet p@1: 40 events>",
        "<FeatureSet p@1: 1 columns>",
        "<Model p@1: logistic>",
    ]


def test_a_model_has_metrics_if_it_was_tested(stored):
    assert stored.store.model("p").metrics["auroc"] == 1
    assert set(stored.store.model("untested").metrics.values()) == {None}


@pytest.mark.parametrize(
    ("ask", "error", "cause"),
    [
        (lambda s: s.learned("p", "ww"), SpecError, "block 'ww'"),
        (lambda s: s.features("p").batches(0), SpecError, "at least one row"),
        (lambda s: s.model("p").booster, StoreError, "no XGBoost model"),
        (
            lambda s: s.model("untested").relative_risks("w/K/all/last"),
            StoreError,
            "need held-out rows",
        ),
        (lambda s: s.model("p").relative_risks(by="size"), SpecError, "explanation 'size'"),
        (lambda s: s.model("p").relative_risks("w/K"), SpecError, "feature 'w/K'"),
        (lambda s: s.model("p").score([[EVENT]] * 2, day(2)), SpecError, "one for each"),
        (lambda s: s.model("p").score({"a": [1], "b": []}, day(2)), SpecError, "differ in length"),
        (lambda s: s.report("p", min_count=0), SpecError, "at least 1"),
    ],
)
def test_a_request_is_refused(stored, ask, error, cause):
    with pytest.raises(error, match=cause):
        ask(stored.store)


def test_events_can_be_a_lazy_frame(stored):
    model = stored.store.model("p")
    assert model.score(pl.LazyFrame([EVENT]), day(2)).equals(model.score([EVENT], day(2)))


def test_a_dense_array_must_fit_the_containers_memory(stored, monkeypatch):
    monkeypatch.setattr(conversion, "memory_limit", lambda: 0)
    with pytest.raises(SpecError, match=r"when dense, and 0\.0 GB of memory is free"):
        stored.store.features("p").to_numpy()


def test_an_export_cannot_replace_a_folder(stored, tmp_path):
    with pytest.raises(SpecError, match="it is a folder"):
        stored.store.report("p", tmp_path)


def test_an_export_that_breaks_off_leaves_the_old_file(tmp_path):
    def tables():
        yield pl.DataFrame({"a": [3]})
        raise DataError("broken")

    path = tmp_path / "rows.json"
    write_tables([pl.DataFrame({"a": [1]}), pl.DataFrame({"a": [2]})], path)
    with pytest.raises(DataError, match="broken"):
        write_tables(tables(), path)
    assert json.loads(path.read_text()) == [{"a": 1}, {"a": 2}]
    assert list(tmp_path.iterdir()) == [path]


def test_an_export_cannot_join_a_source_or_replace_that_of_a_fit(project):
    first = project.events((1, day(1), "A"))
    project.labels((1, day(2)))
    pipeline = project.pipeline(table={})
    project.run_spec(pipeline)
    with pytest.raises(SpecError, match="would be read as a source of p@1"):
        project.store.check_output("p", first.with_name("1.parquet"))
    other = {"format": "meds", "path": str(project.events((1, day(1), "A"), name="b/0.parquet"))}
    project.run_spec(pipeline | {"events": other, "features": {}, "fitted": "p@1"})
    with pytest.raises(SpecError, match="would replace a source file of p@2"):
        project.store.check_output("p@2", first)


def test_meds_is_exported_after_its_source_is_gone_with_every_text_id_numbered(project):
    source = project.events(("a", day(1), "K"))
    project.labels(("a", day(2)), ("b", day(2)))
    project.run()
    source.unlink()
    source.parent.rmdir()
    project.store.events("p").to_meds(project.folder / "meds")
    metadata = project.folder / "meds/metadata"
    assert pl.read_parquet(metadata / "subject_ids.parquet").rows() == [("a", 0), ("b", 1)]
    assert pl.read_parquet(metadata / "codes.parquet")["parent_codes"].to_list() == [None]


def test_given_tables_are_read_as_the_sources_were(project):
    header = "subject_id,time,code,numeric_value\n"
    paths = [
        project.write(f"{code}.csv", f"{header}1,30/12/2023 10:00,{code},1\n") for code in "AB"
    ]
    project.labels((1, day(2)))
    tables = [{"path": str(path), "day_first": True} for path in paths]
    project.run_spec(project.pipeline(LAST) | {"events": {"format": "table", "tables": tables}})
    features = project.store.features("p")
    # The first of February is before the prediction only if it is read as the second of January.
    given = [[{"time": "02/01/2024 10:00", "code": code, "numeric_value": 7}] for code in "AB"]
    assert features.compute(given, day(3))["w/A/all/last"].to_list() == [7]
    given[0][0]["subject_id"] = 1
    with pytest.raises(SpecError, match="its subject column, or none"):
        features.compute(given, day(3))


def test_a_transformer_needs_features_and_rows(stored):
    rows = pl.DataFrame(schema={"subject_id": pl.Int64, "prediction_time": pl.Datetime})
    for features, error, cause in (
        ({}, SpecError, "no `features`"),
        ({"w": LAST}, DataError, "no rows"),
    ):
        step = ehrscale.FeatureTransformer(stored.pipeline(features=features), store=stored.store)
        with pytest.raises(error, match=cause):
            step.fit(rows)
