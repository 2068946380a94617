import gzip
import json
import os

import fsspec
import polars as pl
import pytest

import ehrscale
from ehrscale.core.errors import DataError, StoreError
from tests.support import command, day, synthetic


def test_everything_on_s3_equals_a_local_run(project, bucket):
    local = project.run_spec(synthetic(model={"kind": "xgboost", "rounds": 5}))
    s3 = fsspec.filesystem("s3")
    events = project.stored_events(local)
    is_early = pl.col("time").dt.year().fill_null(0) < 2018
    project.write("events.parquet", events.filter(is_early))
    s3.put(str(project.folder / "events.parquet"), f"{bucket}/meds/data/0.parquet")
    project.write("events.parquet", events.filter(~is_early))
    labels = local.features.rows().rename({"label": "boolean_value"})
    s3.pipe(f"{bucket}/labels.csv.gz", gzip.compress(labels.write_csv().encode()))
    pipeline = local.manifest.spec | {
        "events": {"format": "meds", "path": "../meds"},
        "cohort": {"kind": "labels", "path": "../labels.csv.gz"},
    }
    s3.pipe(f"{bucket}/specs/p.yaml", json.dumps(pipeline).encode())
    store = ehrscale.Store(f"{bucket}/store")

    def run():
        return ehrscale.run(f"{bucket}/specs/p.yaml", store=store, progress=False)

    assert (run().is_new, run().is_new) == (True, False)
    s3.put(str(project.folder / "events.parquet"), f"{bucket}/meds/data/1.parquet")
    remote = run()
    assert remote.features.to_polars().equals(local.features.to_polars())
    assert remote.model.predict().equals(local.model.predict())
    done = command("query", "p", "--store", store.url, "--output", f"{bucket}/out.parquet")
    assert done.returncode == 0, done.stderr
    assert pl.read_parquet(s3.cat(f"{bucket}/out.parquet")).equals(local.features.to_polars())
    assert remote.features.write_sparse(f"{bucket}/sparse") == 600
    secret = os.environ["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in content for content in s3.cat(s3.find(store.url)).values())


def test_a_changed_object_is_noticed(project, bucket):
    def value_after(value):
        content = f"subject_id,time,code,numeric_value\n1,{day(1)},A,{value}\n"
        fsspec.filesystem("s3").pipe(f"{bucket}/labs/a.csv", content.encode())
        result = project.run(table={"path": f"{bucket}/labs/*.csv"})
        return project.stored_events(result)["numeric_value"][0]

    assert (value_after(1), value_after(2)) == (1, 2)


def test_missing_things_are_named(project, bucket):
    with pytest.raises(DataError, match=f"{bucket}/none does not exist"):
        project.run(events={"path": f"{bucket}/none"})
    with pytest.raises(StoreError, match="Cannot write s3://absent/store"):
        ehrscale.run(synthetic(5), store="s3://absent/store", progress=False)


def test_wrong_credentials_are_not_repeated(bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    done = command("ls", "--store", f"{bucket}/store")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert "wrong-secret" not in done.stderr


def test_a_file_system_without_exclusive_create_is_not_written_to(tmp_path):
    with pytest.raises(StoreError, match="no exclusive create"):
        ehrscale.run(synthetic(5), store=f"simplecache::file://{tmp_path}", progress=False)
