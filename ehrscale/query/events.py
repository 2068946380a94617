"""A version's stored events: their profile, their accounts, and their export to MEDS."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrscale.core.arrays import borrowed
from ehrscale.core.errors import SpecError
from ehrscale.core.locations import absolute
from ehrscale.core.schema import EVENT_COLUMNS, LABEL_COLUMNS, conform
from ehrscale.core.threads import in_threads
from ehrscale.query.export import make_folder, replacing, write_tables
from ehrscale.query.protection import refuse_overwriting
from ehrscale.sources import source_of
from ehrscale.sources.mapping.dictionaries import parents_in
from ehrscale.sources.mapping.units import mixed_units, units_by_code
from ehrscale.sources.readers.files import exists
from ehrscale.store.layout import read_events
from ehrscale.store.manifest import EventPartition, Manifest
from ehrscale.store.parts import Parts

_MEDS_VERSION = "0.4.1"
_MEDS_TYPES = {
    "subject_id": pa.int64(),
    "code": pa.string(),
    "description": pa.string(),
    "parent_codes": pa.list_(pa.string()),
    "split": pa.string(),
    "categorical_value": pa.string(),
    "float_value": pa.float32(),
}
_PARTITIONS_AT_ONCE = 32


class EventSet:
    def __init__(self, parts: Parts, manifest: Manifest) -> None:
        self.manifest = manifest
        self._parts, self._record = parts, manifest.events

    def __repr__(self) -> str:
        return f"<EventSet {self.manifest.reference}: {self._record.rows:,} events>"

    def batches(self) -> Iterator[pl.DataFrame]:
        """The events of one partition at a time, with each subject's together and in order."""
        return map(self._read, self._record.partitions)

    def tables(self) -> pl.DataFrame:
        """Where the rows of each of the source's tables went."""
        rows = []
        for table in dict.fromkeys(source.table for source in self._record.sources):
            own = [source for source in self._record.sources if source.table == table]
            left_out = sum((Counter(source.left_out) for source in own), Counter())
            rows.append(
                {
                    "table": table,
                    "rows": sum(source.rows for source in own),
                    "extra": sum(source.extra for source in own),
                    "stored": sum(source.kept for source in own),
                    "set_aside": sum(source.set_aside for source in own),
                    "left_out": left_out.total(),
                    "rules": ", ".join(f"{rule}: {n:,}" for rule, n in sorted(left_out.items())),
                }
            )
        return pl.DataFrame(rows)

    def profile(self) -> pl.DataFrame:
        """Each code's events, its share of the subjects, and the range of its values."""
        partitions, merged = self._record.partitions, list[pl.DataFrame]()
        for start in range(0, len(partitions), _PARTITIONS_AT_ONCE):
            some = in_threads(self._profile, partitions[start : start + _PARTITIONS_AT_ONCE])
            totals = pl.exclude("min", "max").sum(), pl.col("min").min(), pl.col("max").max()
            merged = [pl.concat(merged + some).group_by("code").agg(totals)]
        units = {
            code: ", ".join(sorted(u)) for code, u in units_by_code(self._record.sources).items()
        }
        profile = self._parts.read_frame(self._record.codes).join(merged[0], on="code")
        has_one_unit = ~pl.col("code").is_in(list(mixed_units(self._record.sources)))
        profile = profile.with_columns(pl.when(has_one_unit).then(pl.col("min", "max", "sum")))
        return profile.select(
            "code",
            "description",
            "events",
            "subjects",
            (pl.col("subjects") / self._record.subjects).alias("prevalence"),
            "values",
            "min",
            (pl.col("sum") / pl.col("values")).fill_nan(None).cast(pl.Float32).alias("mean"),
            "max",
            "texts",
            unit=pl.col("code").replace_strict(units, default=None, return_dtype=pl.String),
        ).sort("subjects", "events", "code", descending=[True, True, False])

    def to_meds(self, folder: str | os.PathLike[str]) -> int:
        """Write a MEDS data set, with the cohort as its task. Returns the events written."""
        url, record, cohort = absolute(folder), self._record, self.manifest.cohort
        if exists(f"{url}/data"):
            raise SpecError(f"{folder} holds a data set already. Name a new folder.")
        task = f"tasks/{self.manifest.name}"
        for name in ("data/0", "metadata/codes", f"{task}/0"):
            refuse_overwriting(f"{url}/{name}.parquet", self._parts.files, self.manifest)
        for name in ("data", "metadata", *([task] if cohort else [])):
            make_folder(f"{url}/{name}")
        ids = self._integer_ids(url)
        write = partial(_write_meds, ids)
        in_threads(
            lambda i: write(self._read(record.partitions[i]), f"{url}/data/{i}.parquet"),
            [i for i, partition in enumerate(record.partitions) if partition.events.rows],
        )
        write(self._code_metadata(), f"{url}/metadata/codes.parquet")
        if cohort:
            rows = pl.concat(map(self._parts.read_frame, cohort.parts))
            splits = rows.select("subject_id", "split").unique(maintain_order=True)
            write(splits, f"{url}/metadata/subject_splits.parquet")
            label = {LABEL_COLUMNS[cohort.label_type]: "label"} if cohort.label_type else {}
            labels = rows.select("subject_id", "prediction_time", **label).drop_nulls()
            write(labels, f"{url}/{task}/0.parquet")
        # Last, so that a folder without it is known to be unfinished.
        with replacing(f"{url}/metadata/dataset.json") as file:
            about = {
                "dataset_name": self.manifest.name,
                "dataset_version": str(self.manifest.version),
                "etl_name": "ehrscale",
                "meds_version": _MEDS_VERSION,
                "created_at": datetime.now(UTC).isoformat(),
            }
            file.write(json.dumps(about, indent=2).encode())
        return record.rows

    def _read(self, partition: EventPartition) -> pl.DataFrame:
        table = read_events(self._parts, partition, ["subject_id", *EVENT_COLUMNS]).table
        return conform(pl.DataFrame(table), EVENT_COLUMNS | {"code": pl.String()})

    def _profile(self, partition: EventPartition) -> pl.DataFrame:
        events = read_events(self._parts, partition, ["code", "numeric_value", "text_value"])
        counts = events.subjects["events"].to_numpy()
        subject = borrowed(np.repeat(np.arange(len(counts), dtype=np.int32), counts))
        rows = pl.DataFrame(events.table.append_column("subject", subject))
        value = pl.col("numeric_value")
        has_text = pl.col("text_value").count() if "text_value" in rows else pl.lit(0)
        profile = rows.group_by("code").agg(
            subjects=pl.col("subject").n_unique(),
            values=value.count(),
            sum=value.cast(pl.Float64).sum(),
            texts=has_text,
            min=value.min(),
            max=value.max(),
        )
        counted = pl.col("subjects", "values", "texts").cast(pl.Int64)
        return profile.with_columns(counted, pl.col("code").cast(pl.String))

    def _integer_ids(self, url: str) -> pl.DataFrame | None:
        """MEDS has only integer ids. Text ones are numbered, and the key is written too."""
        if self._record.id_type == "integer":
            return None
        tables = [partition.subjects for partition in self._record.partitions]
        tables += self.manifest.cohort.parts if self.manifest.cohort else []
        given = pl.concat(self._parts.read_frame(part, ["subject_id"]) for part in tables)
        ids = given.unique().sort("subject_id").rename({"subject_id": "source_id"})
        ids = ids.with_columns(subject_id=pl.int_range(pl.len()))
        write_tables([ids], f"{url}/metadata/subject_ids.parquet")
        return ids

    def _code_metadata(self) -> pl.DataFrame:
        codes = self._parts.read_frame(self._record.codes, ["code", "description"])
        source = source_of(self.manifest.spec["events"])
        path = self.manifest.spec["events"].get("path")
        if path and not exists(path):  # The store outlives its source.
            return codes.with_columns(parent_codes=pl.lit(None, pl.List(pl.String)))
        parents = parents_in(source, codes["code"]).filter(pl.col("code") != pl.col("parent"))
        listed = parents.group_by("code").agg(parent_codes=pl.col("parent").sort())
        return codes.join(listed, on="code", how="left", maintain_order="left")


def _write_meds(ids: pl.DataFrame | None, rows: pl.DataFrame, url: str) -> None:
    if ids is not None and "subject_id" in rows:
        rows = rows.with_columns(pl.col("subject_id").replace_strict(*ids))
    table = rows.to_arrow()
    fields = [field.with_type(_MEDS_TYPES.get(field.name, field.type)) for field in table.schema]
    with replacing(url) as file:
        pq.write_table(table.cast(pa.schema(fields)), file, compression="zstd")
