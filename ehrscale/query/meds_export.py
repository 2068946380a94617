"""Writing a version's events and cohort as a MEDS data set."""

import json
import os
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from ehrscale.core.errors import SpecError
from ehrscale.core.locations import absolute
from ehrscale.core.schema import ROW_KEYS
from ehrscale.core.threads import in_threads
from ehrscale.models.targets import target_for
from ehrscale.query.export import make_folder, replacing, write_tables
from ehrscale.query.protection import refuse_overwriting
from ehrscale.sources import source_of
from ehrscale.sources.mapping.dictionaries import parents_in
from ehrscale.sources.readers.files import exists
from ehrscale.store.events import StoredEvents
from ehrscale.store.manifest import AnyManifest
from ehrscale.store.parts import Parts
from ehrscale.store.records import CohortRecord
from ehrscale.store.rows import read_all_rows

_MEDS_VERSION = "0.4.1"
# The columns whose type in MEDS is not the one that Polars would give them.
_MEDS_TYPES = {
    "subject_id": pa.int64(),
    "code": pa.string(),
    "description": pa.string(),
    "parent_codes": pa.list_(pa.string()),
    "split": pa.string(),
    "categorical_value": pa.string(),
    "float_value": pa.float32(),
}


class MedsExport:
    """One export of a version to a folder.

    Args:
        parts: The store's parts.
        manifest: The version. Of a study, the first data set is written.
        folder: A path or a URL. It must not hold a data set yet.
    """

    def __init__(self, parts: Parts, manifest: AnyManifest, folder: str | os.PathLike[str]) -> None:
        self._parts = parts
        self._manifest = manifest
        self._dataset = manifest.as_pipeline()
        self._folder = folder
        self._url = absolute(folder)
        self._task = f"tasks/{manifest.name}"
        self._numbered_ids: pl.DataFrame | None = None

    def write(
        self,
        partitions: Sequence[StoredEvents],
        read_partition: Callable[[StoredEvents], pl.DataFrame],
    ) -> int:
        """Write all the files, with one shard of events for each partition that has any.

        Args:
            partitions: The version's events.
            read_partition: Gives those of one as a table.

        Returns:
            The number of events written.
        """
        events = self._dataset.events
        self._make_folders()
        if events.id_type == "text":
            self._numbered_ids = self._number_subjects(partitions)
            write_tables([self._numbered_ids], f"{self._url}/metadata/subject_ids.parquet")

        def write_shard(number: int) -> int:
            shard = read_partition(partitions[number])
            if len(shard):
                self._write_table(shard, f"data/{number}")
            return len(shard)

        written = sum(in_threads(write_shard, range(len(partitions))))
        self._write_table(self._codes(), "metadata/codes")
        if self._dataset.cohort:
            self._write_cohort(self._dataset.cohort)
        # This comes last, so that a folder without it is known to be unfinished.
        self._write_dataset_json()
        return written

    def _make_folders(self) -> None:
        if exists(f"{self._url}/data"):
            raise SpecError(f"{self._folder} holds a data set already. Name a new folder.")
        for name in ("data/0", "metadata/codes", f"{self._task}/0"):
            refuse_overwriting(f"{self._url}/{name}.parquet", self._parts.files, self._manifest)
        make_folder(f"{self._url}/data")
        make_folder(f"{self._url}/metadata")
        if self._dataset.cohort:
            make_folder(f"{self._url}/{self._task}")

    def _number_subjects(self, partitions: Sequence[StoredEvents]) -> pl.DataFrame:
        """MEDS has only integer ids, so each text `source_id` gets a `subject_id` from 0."""
        tables = [partition.ids().to_frame() for partition in partitions]
        if self._dataset.cohort:
            tables.append(read_all_rows(self._parts, self._dataset.cohort).select("subject_id"))
        ids = pl.concat(tables)
        ids = ids.unique().sort("subject_id").rename({"subject_id": "source_id"})
        return ids.with_columns(subject_id=pl.int_range(pl.len()))

    def _codes(self) -> pl.DataFrame:
        """Each code with its description and, if the source can still be read, its parents."""
        codes = self._parts.read_frame(self._dataset.events.codes, ["code", "description"])
        source = source_of(self._dataset.spec["events"])
        path = self._dataset.spec["events"].get("path")
        if path and not exists(path):
            return codes.with_columns(parent_codes=pl.lit(None, pl.List(pl.String)))
        pairs = parents_in(source, codes["code"]).filter(pl.col("code") != pl.col("parent"))
        parents = pairs.group_by("code").agg(parent_codes=pl.col("parent").sort())
        return codes.join(parents, on="code", how="left", maintain_order="left")

    def _write_cohort(self, cohort: CohortRecord) -> None:
        rows = read_all_rows(self._parts, cohort)
        splits = rows.select("subject_id", "split").unique(maintain_order=True)
        self._write_table(splits, "metadata/subject_splits")
        labels = rows.select(ROW_KEYS)
        if cohort.label_type:
            label_column = target_for(cohort.label_type).label_column
            labels = labels.with_columns(rows["label"].alias(label_column))
        self._write_table(labels.drop_nulls(), f"{self._task}/0")

    def _write_dataset_json(self) -> None:
        metadata = {
            "dataset_name": self._dataset.name,
            "dataset_version": str(self._dataset.version),
            "etl_name": "ehrscale",
            "meds_version": _MEDS_VERSION,
            "created_at": datetime.now(UTC).isoformat(),
        }
        with replacing(f"{self._url}/metadata/dataset.json") as file:
            file.write(json.dumps(metadata, indent=2).encode())

    def _write_table(self, rows: pl.DataFrame, name: str) -> None:
        ids = self._numbered_ids
        if ids is not None and "subject_id" in rows:
            numbered = pl.col("subject_id").replace_strict(ids["source_id"], ids["subject_id"])
            rows = rows.with_columns(numbered)
        table = rows.to_arrow()
        schema = pa.schema(
            field.with_type(_MEDS_TYPES.get(field.name, field.type)) for field in table.schema
        )
        with replacing(f"{self._url}/{name}.parquet") as file:
            pq.write_table(table.cast(schema), file, compression="zstd")
