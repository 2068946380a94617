"""Counts in disjoint bins, which is all that FEMR offers. Its own ingest is not timed."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import meds_reader
import pandas as pd
from femr.featurizers import CountFeaturizer, FeaturizerList
from scipy.sparse import save_npz


class EveryEvent(CountFeaturizer):
    """FEMR would pass over the events that have a value, and fail on static ones."""

    def add_preprocess_data(self, data, subject, labels):
        data["observed_codes"].update(event.code for event in subject.events)

    def get_columns(self, event):
        return (self.code_to_column_index[event.code],) if event.time else ()


if __name__ == "__main__":
    meds, labels, out = map(Path, sys.argv[1:])
    if not (meds / "reader").exists():
        convert = Path(sys.executable).with_name("meds_reader_convert")
        threads = "--num_threads", str(os.cpu_count())
        subprocess.run([convert, meds, meds / "reader", *threads], check=True)
    counts = EveryEvent(time_bins=[timedelta(days) for days in (1, 7, 30, 365, 100_000)])
    counts.excluded_event_filter = None
    featurizers = FeaturizerList([counts])
    with meds_reader.SubjectDatabase(str(meds / "reader"), num_threads=os.cpu_count()) as database:
        list(database.map(bool))  # So that its workers' imports are not timed.
        started, asked = time.perf_counter(), pd.read_parquet(labels)
        featurizers.preprocess_featurizers(database, asked)
        cells = featurizers.featurize(database, asked)["features"]
        save_npz(out / "counts.npz", cells, compressed=False)
        print(time.perf_counter() - started)
