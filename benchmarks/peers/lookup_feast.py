"""Feast's side of `lookup.py`, run in Feast's own environment. It prints its seconds."""

import os
import sys
import time
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast.types import Float32

folder = Path(sys.argv[1])
os.chdir(folder)
names = [name for name in pq.read_schema("stored.parquet").names if name.startswith("f")]
subject = Entity(name="subject", join_keys=["subject_id"], value_type=ValueType.INT64)
view = FeatureView(
    name="stored",
    entities=[subject],
    schema=[Field(name=name, dtype=Float32) for name in names],
    source=FileSource(path=str(folder / "stored.parquet"), timestamp_field="prediction_time"),
    online=False,
)
store = FeatureStore(config=RepoConfig(project="lookup", registry="registry.db", provider="local"))
store.apply([subject, view])
asked = pd.read_parquet("asked.parquet").rename(columns={"time": "event_timestamp"})

started = time.perf_counter()
found = store.get_historical_features(asked, [f"stored:{name}" for name in names]).to_df()
print(time.perf_counter() - started)
found.to_parquet("feast.parquet")
