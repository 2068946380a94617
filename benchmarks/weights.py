"""The weighted forest against scikit-learn's, and pre-assigned weighting against Polars.

    python benchmarks/weights.py forest
    python benchmarks/weights.py weighting

The data is synthetic, and both sides use every core.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from common import machine, write_meds
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score

import ehrscale
from ehrscale.core.threads import in_threads
from ehrscale.models import forests

EDGES = [1, 2, 3, 4, 5, 6, 7, 14, 21, 30, 60, 90]


def forest(trees: int) -> None:
    """Rows of about 100 counts, in columns of Zipf frequencies."""
    random, rows, width = np.random.default_rng(0), 12_000, 30_000
    shares = 1 / np.arange(10, width + 10)
    cells = (
        np.repeat(np.arange(rows), 100),
        random.choice(width, 100 * rows, p=shares / shares.sum()),
    )
    counts = sparse.csr_matrix((np.ones(100 * rows, "f4"), np.array(cells, "i4")), (rows, width))
    labels = counts[:, :200] @ random.normal(size=200) + 2 * random.normal(size=rows) > 3
    known, new = counts[:10_000], counts[10_000:]
    forests.grow(forests.sorted_cells(known[:50], labels[:50]), None, 0, range(1))

    started = time.perf_counter()
    table = forests.sorted_cells(known, labels[:10_000])
    shares = in_threads(partial(forests.grow, table, None, 0), forests.shares_of(trees))
    ours = time.perf_counter() - started
    started = time.perf_counter()
    rival = RandomForestClassifier(trees, n_jobs=-1, random_state=0).fit(known, labels[:10_000])
    theirs = time.perf_counter() - started

    risks = np.mean([ehrscale.WeightedForest.predict(share, new) for share in shares], axis=0)
    areas = [roc_auc_score(labels[10_000:], r[:, 1]) for r in (risks, rival.predict_proba(new))]
    print(
        f"ehrscale {ours:.1f} s (AUROC {areas[0]:.3f}), "
        f"scikit-learn {theirs:.1f} s ({areas[1]:.3f})"
    )
    print(f"{theirs / ours:.1f} times as fast")


def with_polars(folder: Path, shards: list[Path]) -> None:
    weights = pl.Series([1 / min(e for e in EDGES if day < e) for day in range(90)])
    labels = pl.read_parquet(folder / "labels.parquet").with_row_index("row")
    age = (pl.col("prediction_time") - pl.col("time")).dt.total_microseconds()
    for shard in shards:
        events = pl.scan_parquet(shard).select("subject_id", "time", "code")
        seen = events.join(labels.lazy(), "subject_id").filter(
            age.is_between(0, 90 * 86_400_000_000 - 1)
        )
        weighted = seen.select("row", "code", weight=pl.lit(weights).gather(age // 86_400_000_000))
        sums = weighted.group_by("row", "code").agg(pl.col("weight").sum().cast(pl.Float32))
        sums.sink_parquet(folder / f"polars-{shard.name}", compression="lz4")


def weighting(subjects: int, predictions: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_meds(folder, subjects, predictions, 20_000)
        pipeline = {
            "name": "weighting",
            "events": {"format": "meds", "path": folder},
            "cohort": {"kind": "labels", "path": folder / "labels.parquet", "splits": {"train": 1}},
            "features": {"w": {"kind": "weighted", "weights": "linear"}},
        }
        run = partial(ehrscale.run, pipeline, store=folder / "store", progress=False)
        run()  # Ingests, and loads the kernel.
        result = run(overrides={"features.w.weights": "reciprocal"})
        started = time.perf_counter()
        with_polars(folder, sorted((folder / "data").iterdir()))
        ours, theirs = result.seconds["features"], time.perf_counter() - started
        sums = pl.read_parquet(folder / "polars-*")["weight"].cast(pl.Float64)
        values = result.features.to_scipy().data.astype(float)
    assert len(sums) == len(values)
    assert np.allclose(np.sort(sums), np.sort(values))
    print(f"ehrscale {ours:.2f} s, Polars {theirs:.2f} s, for {len(values):,} equal cells")
    print(f"{theirs / ours:.1f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["forest", "weighting"])
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--subjects", type=int, default=200_000)
    parser.add_argument("--predictions", choices=["subject", "visit"], default="subject")
    options = parser.parse_args()
    print(machine())
    if options.job == "forest":
        forest(options.trees)
    else:
        weighting(options.subjects, options.predictions)


if __name__ == "__main__":
    main()
