"""A version's stored events, and summaries of them by table and by code."""

import os
from collections import Counter
from collections.abc import Iterator

import polars as pl

from ehrscale.core.revisions import latest_revisions
from ehrscale.core.threads import in_threads
from ehrscale.query.meds_export import MedsExport
from ehrscale.query.zones import mark_utc
from ehrscale.store.events import StoredEvents, partitions_for
from ehrscale.store.manifest import AnyManifest
from ehrscale.store.parts import Parts
from ehrscale.store.units import mixed_units, units_by_code

# The totals of this many partitions are merged at a time, so that memory does not grow with them.
_PARTITIONS_AT_ONCE = 32


class EventSet:
    """The events of a version, from `Store.events` or `Result.events`.

    Attributes:
        manifest: The version's record.

    Example:
        >>> events = ehrscale.Store().events("demo")
        >>> common_codes = events.profile().filter(pl.col("prevalence") > 0.2)
        >>> next(events.batches()).columns
        ['subject_id', 'time', 'code', 'numeric_value', 'text_value', 'known_time']
    """

    def __init__(self, parts: Parts, manifest: AnyManifest) -> None:
        self.manifest = manifest
        self._parts = parts
        self._record = manifest.as_pipeline().events
        self._partitions = StoredEvents.of(parts, self._record).partitions(
            partitions_for(self._record.rows)
        )

    def __repr__(self) -> str:
        return f"<EventSet {self.manifest.reference}: {self._record.rows:,} events>"

    def batches(self) -> Iterator[pl.DataFrame]:
        """Stream the events, one partition at a time.

        Yields:
            Tables of `subject_id`, `time`, `code`, `numeric_value`, `text_value` and `known_time`.
            Each holds whole subjects, in order of time. Static facts have no time and come first.
            Of an event with revisions, they have the latest.
        """
        manifest = self.manifest.as_pipeline()
        return (mark_utc(self._read(partition), manifest) for partition in self._partitions)

    def tables(self) -> pl.DataFrame:
        """Account for every row of the source.

        Returns:
            A row for each `table` of the source. Its `rows`, with the `extra` events of rows that
            hold several, equal those `stored`, `set_aside` as unusable, and `left_out` by a rule.
            `rules` says how many each rule left out.
        """
        accounts = []
        for table in dict.fromkeys(file.table for file in self._record.sources):
            files = [file for file in self._record.sources if file.table == table]
            left_out = sum((Counter(file.left_out) for file in files), Counter())
            by_rule = [f"{rule}: {count:,}" for rule, count in sorted(left_out.items())]
            accounts.append(
                {
                    "table": table,
                    "rows": sum(file.rows for file in files),
                    "extra": sum(file.extra for file in files),
                    "stored": sum(file.kept for file in files),
                    "set_aside": sum(file.set_aside for file in files),
                    "left_out": left_out.total(),
                    "rules": ", ".join(by_rule),
                }
            )
        return pl.DataFrame(accounts)

    def profile(self) -> pl.DataFrame:
        """Summarise each code. This reads all the events.

        Returns:
            A row for each `code`, those with most subjects first. It has the `description`, the
            numbers of `events` and `subjects`, the share of all subjects (`prevalence`), the
            number of numeric `values` with their `min`, `mean` and `max`, the number of `texts`,
            and the `unit`. A code that came in several units has no `min`, `mean` or `max`.
        """
        sources = self._record.sources
        units = {code: ", ".join(sorted(names)) for code, names in units_by_code(sources).items()}
        has_one_unit = ~pl.col("code").is_in(list(mixed_units(sources)))
        profile = self._parts.read_frame(self._record.codes, ["code", "description"]).join(
            self._totals(), on="code"
        )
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
        """Write a MEDS 0.4 data set. A cohort gives it splits, and labels under `tasks/NAME/`.

        MEDS has only integer ids. Text ids are numbered, and `metadata/subject_ids.parquet` has
        the key.

        Args:
            folder: A path or an fsspec URL. It is created if need be.

        Returns:
            The number of events written.

        Raises:
            SpecError: If the folder holds a data set already, or a pipeline would read it.
        """
        return MedsExport(self._parts, self.manifest, folder).write(self._partitions, self._read)

    def _read(self, partition: StoredEvents) -> pl.DataFrame:
        return latest_revisions(partition.read()).to_frame()

    def _totals(self) -> pl.DataFrame:
        """Counts of subjects add up, because no subject is in two partitions."""
        partitions = self._partitions
        merge = [pl.exclude("min", "max").sum(), pl.col("min").min(), pl.col("max").max()]
        totals: list[pl.DataFrame] = []
        for start in range(0, len(partitions), _PARTITIONS_AT_ONCE):
            totals += in_threads(self._totals_of, partitions[start : start + _PARTITIONS_AT_ONCE])
            totals = [pl.concat(totals).group_by("code").agg(merge)]
        return totals[0]

    def _totals_of(self, partition: StoredEvents) -> pl.DataFrame:
        events = latest_revisions(partition.read())
        rows = pl.DataFrame(
            {
                "code": events["code"],
                "subject": events.subject_of_each(),
                "value": pl.Series(events["numeric_value"], nan_to_null=True),
                "has_text": False if events.text is None else events.text.is_not_null(),
            }
        )
        value = pl.col("value")
        totals = rows.group_by("code").agg(
            events=pl.len(),
            subjects=pl.col("subject").n_unique(),
            values=value.count(),
            sum=value.cast(pl.Float64).sum(),
            texts=pl.sum("has_text"),
            min=value.min(),
            max=value.max(),
        )
        counts = pl.col("events", "subjects", "values", "texts").cast(pl.Int64)
        return totals.with_columns(counts, code=events.codes.gather(totals["code"]))
