"""What differs between two versions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

from ehrscale.core.schema import ROW_KEYS
from ehrscale.core.subjects import Subjects
from ehrscale.query.drift import DRIFT_COLUMNS, find_drift
from ehrscale.query.features import FeatureSet
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.parts import Parts
from ehrscale.store.records import content_of
from ehrscale.store.rows import StoredRows


@dataclass(frozen=True)
class Difference:
    """What changed from one version to another. Each pair holds a's value and then b's.

    Attributes:
        a: The first version, as `NAME@N`.
        b: The second.
        spec: The settings that differ, by dotted key. One that a version lacks is None.
        inputs: The URLs of the source and label files that were `added`, `removed` and `changed`.
        events: How many events each version has.
        rows: How many of the cohort's rows were `added`, `removed`, `relabelled`, and `moved` to
            another split.
        columns: The names of the features that were `added` and `removed`.
        identical: For each step that both have (`events`, `cohort`, `block NAME`, `model`),
            whether it is the same byte for byte.
        drift: The features whose mean, or share of filled rows, moved by at least 0.1 standard
            deviations and four standard errors, with the strongest evidence first. It has their
            `name`, their `drift` in standard deviations, and `filled_a`, `mean_a` and `std_a`
            with the same for b.
        metrics: The held-out metrics that differ, by name.
    """

    a: str
    b: str
    spec: dict[str, tuple[Any, Any]]
    inputs: dict[str, list[str]]
    events: tuple[int, int]
    rows: dict[str, int]
    columns: dict[str, list[str]]
    identical: dict[str, bool]
    drift: pl.DataFrame
    metrics: dict[str, tuple[float | None, float | None]]


def diff(parts: Parts, a: PipelineManifest, b: PipelineManifest) -> Difference:
    """Compare two versions. Of the features, only the blocks that differ are read.

    Args:
        parts: The parts of the store that holds both.
        a: The version to compare from.
        b: The version to compare to.

    Returns:
        What changed from a to b.
    """
    steps_a = _content_by_step(a)
    steps_b = _content_by_step(b)
    identical = {step: steps_a[step] == steps_b[step] for step in steps_a if step in steps_b}

    features_a = FeatureSet.of(parts, a) if a.features else None
    features_b = FeatureSet.of(parts, b) if b.features else None
    blocks_a = _block_by_feature(features_a)
    blocks_b = _block_by_feature(features_b)
    may_have_drifted = [
        name
        for name, block in blocks_a.items()
        if name in blocks_b and not identical[f"block {block}"]
    ]
    if features_a and features_b and may_have_drifted:
        drift = find_drift(features_a, features_b, may_have_drifted)
    else:
        drift = pl.DataFrame(schema=DRIFT_COLUMNS)

    return Difference(
        a=a.reference,
        b=b.reference,
        spec=_changed_values(dict(_by_dotted_key(a.spec)), dict(_by_dotted_key(b.spec))),
        inputs=_file_changes(a, b),
        events=(a.events.rows, b.events.rows),
        rows=_row_changes(parts, a, b),
        columns=_added_and_removed(blocks_a, blocks_b),
        identical=identical,
        drift=drift,
        metrics=_changed_values(_metrics(a), _metrics(b)),
    )


def _content_by_step(manifest: PipelineManifest) -> dict[str, Any]:
    """The checksums of what each step stored."""
    steps: dict[str, Any] = {"events": manifest.events.segments}
    if cohort := manifest.cohort:
        steps["cohort"] = [cohort.parts, cohort.deltas]
        for name, block in manifest.features.items():
            steps[f"block {name}"] = [steps["cohort"], block.columns, block.layers, block.parts]
    if manifest.model:
        steps["model"] = [manifest.model.columns, manifest.model.weights]
    return {step: content_of(stored) for step, stored in steps.items()}


def _block_by_feature(features: FeatureSet | None) -> dict[str, str]:
    return dict(features.columns.select("name", "block").iter_rows()) if features else {}


def _metrics(manifest: PipelineManifest) -> dict[str, float | None]:
    return manifest.held_out.metrics if manifest.held_out else {}


def _by_dotted_key(spec: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten a spec. A list of specs is numbered, and a list of plain values is one setting."""
    if isinstance(spec, list) and spec and isinstance(spec[0], dict):
        spec = dict(enumerate(spec))
    if isinstance(spec, dict):
        for key, value in spec.items():
            yield from _by_dotted_key(value, f"{prefix}{key}.")
    else:
        yield prefix.removesuffix("."), spec


def _changed_values(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    return {
        key: (a.get(key), b.get(key))
        for key in {**a, **b}
        if key not in a or key not in b or a[key] != b[key]
    }


def _added_and_removed(a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, list[str]]:
    return {
        "added": [key for key in b if key not in a],
        "removed": [key for key in a if key not in b],
    }


def _file_changes(a: PipelineManifest, b: PipelineManifest) -> dict[str, list[str]]:
    # A generated source has no size, and is not a file.
    before = {file.url: file.checksum for file in a.source_files if file.size}
    after = {file.url: file.checksum for file in b.source_files if file.size}
    changed = [url for url in before if url in after and before[url] != after[url]]
    return _added_and_removed(before, after) | {"changed": changed}


def _row_changes(parts: Parts, a: PipelineManifest, b: PipelineManifest) -> dict[str, int]:
    counts = {"added": 0, "removed": 0, "relabelled": 0, "moved": 0}
    if a.cohort is None or b.cohort is None:
        counts["added"] = b.cohort.rows if b.cohort else 0
        counts["removed"] = a.cohort.rows if a.cohort else 0
        return counts
    # Partitions nest, so each of the coarser version's can be compared by itself.
    count = min(len(a.cohort.parts), len(b.cohort.parts))
    for subjects in Subjects.shared_out(count):
        old = _comparable_rows(StoredRows.of(a.cohort, subjects).read(parts))
        new = _comparable_rows(StoredRows.of(b.cohort, subjects).read(parts))
        both = old.join(new, on=[*ROW_KEYS, "copy"], suffix="_new")
        counts["added"] += len(new) - len(both)
        counts["removed"] += len(old) - len(both)
        counts["relabelled"] += int(both["label"].ne_missing(both["label_new"]).sum())
        counts["moved"] += int((both["split"] != both["split_new"]).sum())
    return counts


def _comparable_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Ids and labels become text, since their types can differ. `copy` numbers equal keys."""
    label = pl.col("label") if "label" in rows else pl.lit(None)
    return rows.select(
        pl.col("subject_id").cast(pl.String),
        "prediction_time",
        "split",
        label=label.cast(pl.String),
        copy=pl.int_range(pl.len()).over(ROW_KEYS),
    )
