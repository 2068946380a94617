"""Cohorts that are given as label files."""

import re
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AfterValidator

from ehrscale.errors import DataError, SpecError
from ehrscale.schema import LabelType, Split
from ehrscale.sources.base import Piece, Source, Table
from ehrscale.sources.columns import Column, locate
from ehrscale.sources.files import TABLES, find_files
from ehrscale.sources.labels import MEDS_LABEL_TYPES, LabelReader
from ehrscale.sources.tabular import ColumnNames
from ehrscale.sources.times import Timezone
from ehrscale.spec import Location, Seed, Spec

# Unread, such a column would let its held-out subjects be trained on.
_LOOKALIKES = {"split": re.compile(r".*split.*|(sub)?set")}


def _adds_up(shares: dict[Split, float]) -> dict[Split, float]:
    if not (abs(sum(shares.values()) - 1) < 1e-6 and min(shares.values()) >= 0):
        raise ValueError("the shares must add up to 1, as in {train: 0.8, held_out: 0.2}.")
    return shares


class Cohort(Spec):
    """`splits` draws every split afresh, in place of any that the labels or the source give."""

    kind: str
    splits: Annotated[dict[Split, float], AfterValidator(_adds_up)] | None = None
    seed: Seed = 0


class Labels(Cohort, ColumnNames):
    """A file, folder or glob of labels. With no path, the source's own."""

    kind: Literal["labels"] = "labels"
    path: Location | None = None
    subject: str = "subject_id"
    time: str = "prediction_time"
    label: str | None = None
    label_type: LabelType | None = None
    split: str | None = "split"
    stay_start: str | None = "stay_start"
    timezone: Timezone | None = None

    def tables(self, source: Source, *, needs_label: bool) -> tuple[list[Table], list[Table]]:
        """The tables of labels, and of splits if the source has to supply those."""
        if self.path is None:
            if unused := sorted(self.model_fields_set - {"path", *Cohort.model_fields}):
                raise SpecError(f"cohort.{unused[0]} describes a label file. Give cohort.path.")
            return source.label_tables(), [] if self.splits else source.split_tables()

        optional = ["label", "stay_start"] if self.splits else ["label", "stay_start", "split"]
        columns = self.columns(["subject", "time"], optional)
        if self.label is None:
            columns += tuple(Column(name, name, required=False) for name in MEDS_LABEL_TYPES)
        urls = find_files(self.path, TABLES, "cohort.path")
        lookalikes = {} if self.splits else _LOOKALIKES
        headers = {url: self.check_header(url, columns, lookalikes) for url in urls}
        found = {role for url, header in headers.items() for role in locate(url, columns, header)}
        if needs_label and not found & {"label", *MEDS_LABEL_TYPES}:
            raise DataError(
                f"{urls[0]} has no label for the model to learn: none of "
                f"{', '.join(MEDS_LABEL_TYPES)}. Its columns are: {', '.join(headers[urls[0]])}. "
                "Name the right one with the option `label`."
            )
        # A file without a column that the others have would be treated differently, unseen.
        in_all = found & {"split", "stay_start"}
        columns = tuple(replace(c, required=True) if c.role in in_all else c for c in columns)
        for url, header in headers.items():
            locate(url, columns, header)
        timezone = self.timezone or source.local_timezone()
        reader = LabelReader(columns, self.spelling, timezone, self.label_type)
        labels = Table("labels", [Piece.file(url) for url in urls], reader)
        return [labels], [] if self.splits or "split" in found else source.split_tables()
