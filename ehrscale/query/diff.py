"""What differs between two versions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from ehrscale.core.schema import ROW_KEYS
from ehrscale.query.features import FeatureSet
from ehrscale.store.manifest import Manifest, Part, content_of
from ehrscale.store.parts import Parts

# The usual bound below which a standardised difference is called negligible.
_DRIFT_FROM = 0.1
# In standard errors. Among thousands of columns, chance alone reaches three.
_BEYOND_CHANCE = 4
_LARGEST_DRIFT = 100  # That of a constant which changed.
_MEASURES = ("drift", "filled_a", "filled_b", "mean_a", "mean_b", "std_a", "std_b")
_DRIFT = {"name": pl.String, **dict.fromkeys(_MEASURES, pl.Float64)}


@dataclass(frozen=True)
class Difference:
    a: str
    b: str
    spec: dict[str, tuple[Any, Any]]  # By dotted key.
    inputs: dict[str, list[str]]  # URLs added, removed and changed.
    events: tuple[int, int]
    rows: dict[str, int]  # Added, removed, relabelled, and moved to another split.
    columns: dict[str, list[str]]  # Added and removed.
    identical: dict[str, bool]  # Whether the events, cohort, each block and model are the same.
    drift: pl.DataFrame  # The shared columns that drifted, those with most evidence first.
    metrics: dict[str, tuple[float | None, float | None]]


def diff(parts: Parts, a: Manifest, b: Manifest) -> Difference:
    files = [{s.url: s.checksum for s in m.source_files if s.size} for m in (a, b)]
    sets = [FeatureSet.of(parts, m) if m.features else None for m in (a, b)]
    names = [dict.fromkeys(each.columns["name"] if each else ()) for each in sets]
    steps_a, steps_b = _steps(a), _steps(b)
    identical = {step: steps_a[step] == steps_b[step] for step in steps_a if step in steps_b}
    shared = [
        n for n in names[0] if n in names[1] and not identical[f"block {n.partition('/')[0]}"]
    ]
    return Difference(
        a=a.reference,
        b=b.reference,
        spec=_changed(dict(_flat(a.spec)), dict(_flat(b.spec))),
        inputs=_added_and_removed(*files)
        | {
            "changed": [url for url, sum_a in files[0].items() if files[1].get(url, sum_a) != sum_a]
        },
        events=(a.events.rows, b.events.rows),
        rows=_row_changes(parts, *(m.cohort.parts if m.cohort else [] for m in (a, b))),
        columns=_added_and_removed(*names),
        identical=identical,
        drift=_drift(sets[0], sets[1], shared),
        metrics=_changed(*(m.held_out.metrics if m.held_out else {} for m in (a, b))),
    )


def _steps(manifest: Manifest) -> dict[str, Any]:
    """The stored bytes of each step."""
    steps: dict[str, Any] = {"events": manifest.events.partitions}
    if cohort := manifest.cohort:
        steps["cohort"] = cohort.parts
        for name, block in manifest.features.items():
            steps[f"block {name}"] = [cohort.parts, block.columns, block.parts]
    if manifest.model:
        steps["model"] = [manifest.model.columns, manifest.model.weights]
    return {step: content_of(stored) for step, stored in steps.items()}


def _flat(spec: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(spec, list) and spec and isinstance(spec[0], dict):
        spec = dict(enumerate(spec))
    if not isinstance(spec, dict):
        yield prefix[:-1], spec
        return
    for key, value in spec.items():
        yield from _flat(value, f"{prefix}{key}.")


def _changed(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {
        key: (a.get(key), b.get(key)) for key in {**a, **b} if a.get(key, ...) != b.get(key, ...)
    }


def _added_and_removed(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, list[str]]:
    return {"added": [k for k in b if k not in a], "removed": [k for k in a if k not in b]}


def _row_changes(parts: Parts, a: Sequence[Part], b: Sequence[Part]) -> dict[str, int]:
    counts = Counter(dict.fromkeys(("added", "removed", "relabelled", "moved"), 0))
    if not (a and b):
        counts.update(added=sum(p.rows for p in b), removed=sum(p.rows for p in a))
        return dict(counts)
    # Partitions nest, so each of the coarser ones can be compared by itself.
    groups = min(len(a), len(b))

    def rows(cohort: Sequence[Part], group: int) -> pl.DataFrame:
        width = len(cohort) // groups
        frame = pl.concat(map(parts.read_frame, cohort[group * width : (group + 1) * width]))
        return frame.select(
            pl.col("subject_id").cast(pl.String),
            "prediction_time",
            "split",
            label=(pl.col("label") if "label" in frame else pl.lit(None)).cast(pl.String),
            copy=pl.int_range(pl.len()).over(ROW_KEYS),
        )

    for group in range(groups):
        old, new = rows(a, group), rows(b, group)
        both = old.join(new, on=[*ROW_KEYS, "copy"])
        counts.update(
            added=len(new) - len(both),
            removed=len(old) - len(both),
            relabelled=int(both["label"].ne_missing(both["label_right"]).sum()),
            moved=int((both["split"] != both["split_right"]).sum()),
        )
    return dict(counts)


def _drift(a: FeatureSet | None, b: FeatureSet | None, names: list[str]) -> pl.DataFrame:
    if not (a and b and names):
        return pl.DataFrame(schema=_DRIFT)
    both = _profile(a, names, "a").join(_profile(b, names, "b"), on="name")

    def shift(measure: str, variance: pl.Expr, count: str) -> tuple[pl.Expr, pl.Expr]:
        """The standardised difference, and that difference in standard errors."""
        one, other = pl.col(f"{measure}_a"), pl.col(f"{measure}_b")
        gap = (one - other).abs()
        size = (gap / (variance / 2).sqrt()).fill_nan(0).clip(upper_bound=_LARGEST_DRIFT)
        errors = size / (1 / pl.col(f"{count}_a") + 1 / pl.col(f"{count}_b")).sqrt()
        is_real = (gap > 1e-6 * one.abs()) & (size >= _DRIFT_FROM) & (errors >= _BEYOND_CHANCE)
        return pl.when(is_real).then(size), pl.when(is_real).then(errors)

    filled = pl.col("filled_a", "filled_b")
    sizes, errors = zip(
        shift("mean", pl.sum_horizontal(pl.col("std_a", "std_b") ** 2), "n"),
        shift("filled", pl.sum_horizontal(filled * (1 - filled)), "rows"),
        strict=True,
    )
    drifted = both.with_columns(drift=pl.max_horizontal(sizes)).drop_nulls("drift")
    ranked = drifted.sort(pl.max_horizontal(errors), "name", descending=[True, False])
    return ranked.select(list(_DRIFT)).fill_nan(None)


def _profile(features: FeatureSet, names: list[str], side: str) -> pl.DataFrame:
    """Each column's share of filled cells, and the moments of its values. An empty count is 0."""
    features = features.with_columns(features.columns.filter(pl.col("name").is_in(names)))
    width, rows = len(features.columns), 0
    filled, sums, squares = np.zeros((3, width))
    for batch in features.batches():
        columns, values = batch.values.indices, batch.values.data.astype(np.float64)
        for total, weights in ((filled, None), (sums, values), (squares, values**2)):
            total += np.bincount(columns, weights, width)
        rows += len(batch.rows)
    empty = features.columns["empty"].fill_null(0).to_numpy()
    sums, squares = sums + (rows - filled) * empty, squares + (rows - filled) * empty**2
    n = np.where(features.columns["empty"].is_null(), filled, rows)
    with np.errstate(invalid="ignore"):
        mean = sums / n
        std = np.sqrt(np.maximum(squares / n - mean**2, 0))
    measures = {"rows": rows, "n": n, "filled": filled / rows, "mean": mean, "std": std}
    return pl.DataFrame(
        {"name": features.columns["name"], **{f"{k}_{side}": v for k, v in measures.items()}}
    )
