"""Cohorts that are given as a table: a file of labels, or any column of a source's own table."""

import re
from collections.abc import Callable
from typing import Literal, Self

import polars as pl
from pydantic import model_validator

from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.base import AttributeTable, Cohort, ColumnAttribute
from ehrscale.cohorts.matching import first_place
from ehrscale.cohorts.stays import spell_numbers
from ehrscale.core import durations
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.schema import ROW_KEYS, LabelType
from ehrscale.core.spec import Duration, Location, Signed, Text
from ehrscale.sources.base import Source, SourceTable, Withheld
from ehrscale.sources.endings import TABLES
from ehrscale.sources.mapping.labels import ATTRIBUTE, MEDS_LABEL_TYPES, LabelReader, are_booleans
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.rules import Rules
from ehrscale.sources.mapping.templates import Templates, optional, placeholders
from ehrscale.sources.parsing.clock import Timezone
from ehrscale.sources.readers.headers import columns_in_words
from ehrscale.sources.readers.listing import find_files

# Unread, such a column would let its held-out subjects be trained on.
_LOOKALIKES = {"split": re.compile(r".*split.*|(sub)?set")}


class Labels(Cohort, Rules):
    """A file, folder or glob of labels. With no path, the source's own."""

    kind: Literal["labels"] = "labels"
    path: Location | None = None
    """MEDS label files and ACES output need no other key."""
    subject: Templates = ("subject_id",)
    """The subject's id."""
    time: Templates = ("prediction_time",)
    """The prediction time. A date means the start of that day, and `time: 2024-01-01` is one time
    for all."""
    at: Signed | None = None
    """In place of `time`: so long after `origin`."""
    offset: Signed | None = None
    """Predict so long after `time`."""
    label: Templates | None = None
    """By default, the MEDS label column that has values. A column that gives the label gives no
    events."""
    label_type: LabelType | None = None
    """`boolean`, `class` or `number`. By default a MEDS column has its own type, and any other is
    boolean, unless `values` shows otherwise."""
    values: dict[Text, Text | None] | None = None
    """What each cell means, in any letter case. Any other is unknown."""
    per: Literal["row", "stay"] = "row"
    """One prediction for each `row`; or for each `stay`, at its first time."""
    stay: Templates | None = None
    """The column that tells a subject's stays apart."""
    combine: Literal["same", "any"] = "same"
    """A stay's rows have the `same` label. With `any`, the first true row is an onset, and a stay
    that has had it by the prediction time is left out."""
    split: Templates | None = ("split",)
    """`train`, `tuning` (or `validation`) and `held_out` (or `test`). Used if present."""
    stay_start: Templates | None = ("stay_start",)
    """Where the window `stay` begins. Used if present."""
    stay_end: Templates | None = None
    """Rows whose stay has ended by their time are left out. For `per: stay`, the latest counts."""
    onset: Templates | None = None
    """When the outcome began, where rows are repeated through a stay. Only an earlier alert catches
    it, and lead time runs up to it."""
    onset_after: Signed | None = None
    """In place of `onset`: it is so long after a stay's first true row, as in `6h` for labels that
    turn true six hours ahead."""
    repeated_rows: Literal["keep", "drop"] | None = None
    """Whether to `keep` or `drop` a row that another label file has too. Unset, it stops the
    run."""
    horizon: Duration | None = None
    """How long after its time a label is settled. Only `split_at` uses it."""
    timezone: Timezone | None = None
    """The zone of times that have no offset. By default, that of the events."""

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        given = self.model_fields_set
        if self.at and "time" in given:
            raise ValueError("give `time` or `at`. To move a column's times, use `offset`.")
        if self.per == "row" and given & {"stay", "combine"}:
            raise ValueError("`stay` and `combine` belong to `per: stay`.")
        if self.combine == "any" and self.label_type not in (None, "boolean"):
            raise ValueError("`combine: any` needs labels that are true or false.")
        if self.onset and self.onset_after:
            raise ValueError("give `onset` or `onset_after`, and not both.")
        if self.values is not None and not self.label:
            raise ValueError("`values` maps the column that `label` names. Give `label`.")
        return self

    @property
    def missing_markers(self) -> tuple[str, ...]:
        return tuple(self.missing)

    def tables(
        self, source: Source, *, needs_label: bool
    ) -> tuple[list[SourceTable], list[SourceTable]]:
        if self.path is None:
            columns = [n for n, a in self.attributes.items() if isinstance(a, ColumnAttribute)]
            unused = self.model_fields_set - {
                "path",
                "offset",
                "horizon",
                "onset_after",
                *Cohort.model_fields,
            }
            for key in [*sorted(unused), *(f"attributes.{name}" for name in columns)]:
                raise SpecError(f"cohort.{key} describes a label file. Give cohort.path.")
            return source.label_tables(), super().tables(source, needs_label=needs_label)[1]

        layout = self._layout()
        pieces = layout.pieces(self.path, "cohort.path")
        headers = {url: layout.header(url) for piece in pieces for url in piece.files}
        present = {url: layout.present(url, header) for url, header in headers.items()}
        found = set().union(*present.values())
        for url, header in headers.items():
            layout.require(url, header, ["subject", "time"])
            if "split" not in self.model_fields_set:
                layout.refuse_lookalikes(url, header, _LOOKALIKES)
            # A file without a column that the others have would be treated differently, unseen.
            for role in found & {"split", "stay_start"} - present[url]:
                raise DataError(f"{url} has no column '{role}', and other label files do. Add it.")
        if needs_label and not found & {"label", *MEDS_LABEL_TYPES}:
            url = pieces[0].url
            raise DataError(
                f"{url} has no label for the model to learn: none of "
                f"{', '.join(MEDS_LABEL_TYPES)}. {columns_in_words(url, headers[url])} "
                "Name the right one with the option `label`."
            )
        mapped_to_classes = self.values and not are_booleans(self.values.values())
        label_type = self.label_type or ("class" if mapped_to_classes else None)
        timezone = self.timezone or source.local_timezone()
        reader = LabelReader(layout, timezone, label_type, self.values, self.at)
        splits = [] if self.makes_splits or "split" in found else source.split_tables()
        return [SourceTable("labels", pieces, reader)], splits

    def withheld(self) -> Withheld:
        if self.path is None:
            return Withheld()
        paths = [self.path, *(join.path for join in self.join)]
        others = [self.split, self.stay, self.stay_start, self.stay_end, self.onset]
        for each in self.attributes.values():
            others.append(each.column if isinstance(each, ColumnAttribute) else None)
            if isinstance(each, AttributeTable):
                paths.append(each.path)
                others.append(each.value)
        return Withheld(
            frozenset(url for path in paths for url in find_files(path, TABLES, "cohort.path")),
            tuple(each.name for each in placeholders(self.label or tuple(MEDS_LABEL_TYPES))),
            tuple(each.name for given in others for each in placeholders(given or ())),
        )

    def rows(self, labels: pl.DataFrame) -> Candidates:
        """One partition's prediction rows. `labels` has a column `label`."""
        funnel, time = Candidates("rows of labels", labels), pl.col("prediction_time")
        self._settle_repeats(funnel)
        self._add_outcome_times(funnel)
        if self.per == "stay":
            funnel.rows = self._by_stay(funnel.rows)
            funnel.note("one row for each stay")
        _refuse_contradictions(funnel.rows)
        if self.offset:
            later = time + pl.duration(microseconds=durations.signed(self.offset))
            funnel.rows = funnel.rows.with_columns(later)
        if self.combine == "any":
            funnel.drop("not at risk: positive by then", pl.col("first_true") <= time)
        if self.stay_end:
            funnel.drop("not at risk: its stay had ended", pl.col("stay_end") <= time)
        horizon = pl.duration(microseconds=durations.signed(self.horizon or "0"))
        end = time + horizon if self.horizon else pl.coalesce("stay_end", time)
        funnel.rows = funnel.rows.with_columns(label_end=end)
        return funnel

    def outcome_in_words(self, describe: Callable[[str], str]) -> str:
        column = " ".join(each.name for each in placeholders(self.label or ()))
        cases = [cell for cell, meant in (self.values or {}).items() if meant == "true"]
        if column and cases:
            column += f" = {' or '.join(cases)}"
        return column

    def _settle_repeats(self, funnel: Candidates) -> None:
        rows = funnel.rows
        if self.repeated_rows == "keep":
            return
        if self.repeated_rows is None and rows["file"].n_unique() < 2:
            return
        twins = rows.with_row_index().filter(rows.select(ROW_KEYS).is_duplicated())
        # As with events, a row's second copy in one file matches only a second copy in another.
        same = [*_identity(rows), "label"]
        twins = twins.sort("file", "line").with_columns(
            copy=pl.int_range(pl.len()).over(*same, "file")
        )
        repeats = twins.filter(~pl.struct(*same, "copy").is_first_distinct())
        if self.repeated_rows == "drop":
            is_repeat = pl.int_range(pl.len()).is_in(repeats["index"].implode())
            funnel.drop("a repeat of another file's row", is_repeat)
        elif len(repeats):
            raise DataError(
                f"{first_place(repeats)}: another label file has this row too, so it would count "
                "twice. Remove the copy, or set cohort.repeated_rows to `drop` or `keep`."
            )

    def _add_outcome_times(self, funnel: Candidates) -> None:
        if not (self.onset or self.onset_after):
            return
        if funnel.rows["label"].dtype != pl.Boolean:
            raise SpecError("cohort: an onset needs labels that are true or false. Remove it.")
        onset = pl.col("onset")
        if self.onset_after:
            first_true = pl.when("label").then("prediction_time").min()
            onset = first_true + pl.duration(microseconds=durations.signed(self.onset_after))
        # A table may give the onset on just one of a stay's rows.
        rows = funnel.rows.sort(ROW_KEYS, maintain_order=True)
        rows = rows.with_columns(spell=spell_numbers(rows))
        of_stay = onset.min().over("subject_id", "stay", "stay_start", "spell")
        funnel.rows = rows.with_columns(outcome_time=pl.coalesce("onset", of_stay)).drop("spell")
        if len(untimed := funnel.rows.filter("label", pl.col("outcome_time").is_null())):
            raise DataError(
                f"{first_place(untimed)}: the label is true, and no row of its stay has an onset. "
                "Fill that in, or remove cohort.onset."
            )

    def _by_stay(self, labels: pl.DataFrame) -> pl.DataFrame:
        keys, label = ["subject_id", "stay"], pl.col("label")
        torn = labels.filter(label.drop_nulls().n_unique().over(keys) > 1)
        if self.combine == "same" and len(torn):
            raise DataError(
                f"{first_place(torn)}: this stay's rows differ in their label. Set `per: row`, "
                "or `combine: any` if the first true row is the onset."
            )
        attributes = [name for name in labels.columns if name.startswith(ATTRIBUTE)]
        ordered = labels.sort("prediction_time", *attributes, "file", "line")
        is_true = label if labels["label"].dtype == pl.Boolean else pl.lit(False)
        return ordered.group_by(keys).agg(
            pl.exclude(*keys, "label", "stay_end").drop_nulls().first(),
            label.max() if self.label_type or labels["label"].count() else label.first(),
            pl.col("stay_end").max(),
            first_true=pl.when(is_true).then("prediction_time").min(),
        )

    def _layout(self) -> Layout:
        others = ["label", "stay", "stay_start", "stay_end", "onset"]
        if not self.makes_splits:
            others.append("split")
        roles = self.roles(["subject"] if self.at else ["subject", "time"], others)
        if self.label is None:
            roles |= {name: (optional(name),) for name in MEDS_LABEL_TYPES}
        for name, each in self.attributes.items():
            if isinstance(each, ColumnAttribute):
                roles[ATTRIBUTE + name] = each.column
        return Layout(roles, self.part(Rules))


def _identity(rows: pl.DataFrame) -> list[str]:
    """The columns that tell two predictions apart."""
    return [*ROW_KEYS, "stay_start", "stay", *(c for c in rows.columns if c.startswith(ATTRIBUTE))]


def _refuse_contradictions(rows: pl.DataFrame) -> None:
    same = _identity(rows)
    twins = rows.filter(rows.select(ROW_KEYS).is_duplicated()).drop_nulls("label")
    if len(torn := twins.filter(pl.col("label").n_unique().over(same) > 1)):
        raise DataError(
            f"{first_place(torn)}: another row has this subject and time with another label. "
            "Correct one, or tell them apart by `stay_start` or an attribute."
        )
