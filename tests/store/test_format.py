"""`format_1` was written by release 0.1.0. Every later release must open it: never remake it."""

import json
import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ehrscale
from ehrscale.core.errors import StoreError
from tests.support import synthetic

FIXTURE = Path(__file__).parent / "format_1"


@pytest.fixture
def old(project):
    shutil.copytree(FIXTURE / "store", project.folder / "store")
    return project.store


def expected(name, like):
    return pl.read_csv(FIXTURE / name, schema=like.schema)


def test_format_1_opens_whole(old):
    listed = [(v["name"], v["version"], v["tags"]) for v in old.ls()]
    assert listed == [("applied", 1, []), ("old", 2, ["kept"])]
    assert old.verify().faults == old.gc(dry_run=True).parts == []
    features, predictions = old.features("old@kept").to_polars(), old.model("old").predict()
    assert_frame_equal(features, expected("features.csv", features), check_exact=True)
    assert_frame_equal(predictions, expected("predictions.csv", predictions))
    assert old.set_aside("old")["line"].to_list() == [2]
    assert old.describe("applied")["lineage"]["fitted"]["version"] == "old@2"
    assert old.diff("old", "applied").columns == {"added": [], "removed": []}


def test_a_model_of_format_1_scores_fresh_events(old):
    model = old.model("old")
    events = pl.read_parquet(f"{old.url}/{model.manifest.events.segments[0].events.path}")
    subject, at, *_, risk = model.predict(subjects=events["subject_id"][0]).row(0)
    assert model.score(events.filter(subject_id=subject), at).row(0)[-1] == risk


def test_format_1_takes_new_versions(old):
    assert ehrscale.run(synthetic(10, name="old"), store=old, progress=False).version == 3


@pytest.mark.parametrize("partitions", [1, 8])
def test_events_of_format_1_can_be_built_on(old, partitions, tmp_path):
    spec = old.describe("old")["spec"]
    stored = {"format": "stored", "version": "old"}
    rows = old.features("old").rows().select("subject_id", "prediction_time", "split")
    rows.write_parquet(tmp_path / "rows.parquet")
    cohort = {"kind": "labels", "path": str(tmp_path / "rows.parquet")}
    pipeline = {"cohort": cohort, "features": spec["features"], "partitions": partitions}
    result = ehrscale.run(pipeline | {"name": "new", "events": stored}, store=old, progress=False)
    assert result.manifest.events.segments == old.manifest("old").events.segments
    assert result.features.to_polars(long=True).equals(old.features("old").to_polars(long=True))


@pytest.mark.parametrize("path", ["ehrscale-store.json", "versions/old/2.json"])
def test_a_newer_format_is_refused_by_name(old, path):
    file = Path(old.url) / path
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 3}))
    for action in (old.ls, old.gc, lambda: ehrscale.run(synthetic(5, name="old"), store=old)):
        with pytest.raises(StoreError, match="store format 3, and this ehrscale reads up to"):
            action()
