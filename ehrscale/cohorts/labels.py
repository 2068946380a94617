"""Cohorts that are given as a table: a file of labels, or any column of a source's own table."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, Self

import polars as pl
from pydantic import model_validator

from ehrscale.cohorts.attributes import AttributeTable, ColumnAttribute
from ehrscale.cohorts.attrition import Candidates
from ehrscale.cohorts.base import Cohort
from ehrscale.cohorts.inputs import CohortPartition, CohortSetup, WholeSource
from ehrscale.cohorts.matching import first_place, matched_ids
from ehrscale.cohorts.stays import spell_numbers
from ehrscale.core import durations
from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.schema import LABEL_COLUMNS, ROW_KEYS
from ehrscale.core.spec import Duration, Location, SignedDuration, Text
from ehrscale.core.terms import LabelType
from ehrscale.sources.base import Piece, Source, SourceTable, Withheld
from ehrscale.sources.endings import TABLES
from ehrscale.sources.mapping.labels import ATTRIBUTE, MEDS_LABEL_TYPES, LabelReader, are_booleans
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.rules import RowOptions
from ehrscale.sources.mapping.templates import Templates, optional, placeholders
from ehrscale.sources.parsing.clock import Timezone
from ehrscale.sources.readers.headers import columns_in_words
from ehrscale.sources.readers.listing import find_files
from ehrscale.store.records import SourceFile

# If such a column went unread, its held-out subjects would be trained on.
_SPLIT_LOOKALIKES = {"split": re.compile(r".*split.*|(sub)?set")}
# These apply to a source's own labels too. All other keys describe a label file.
_KEYS_WITHOUT_A_FILE = {"path", "offset", "horizon", "onset_after"}


class Labels(Cohort, RowOptions):
    """Rows and labels from a table. With no `path`, the source's own labels."""

    kind: Literal["labels"] = "labels"
    path: Location | None = None
    """The table of labels: a file, a folder or a glob. MEDS label files and ACES output need no
    other key. By default, the source's own labels are used."""
    subject: Templates = ("subject_id",)
    """The column that holds the subject's id."""
    time: Templates = ("prediction_time",)
    """The column that holds the prediction time. A date means the start of that day, and
    `time: 2024-01-01` is one time for all rows."""
    at: SignedDuration | None = None
    """In place of `time`: predict for every row so long after `origin`, as in `24h`."""
    offset: SignedDuration | None = None
    """Predict so long after each row's `time`, or before it if this is negative."""
    label: Templates | None = None
    """The column that holds the label. By default, the MEDS label column that has values. A column
    that gives the label gives no events."""
    label_type: LabelType | None = None
    """`boolean` for true or false, `class` for one of several names, or `number` for regression. By
    default a MEDS column has its own type, and any other is boolean, unless `values` shows
    otherwise."""
    values: dict[Text, Text | None] | None = None
    """What each cell of the `label` column means, in any letter case: `{Expired: true, Alive:
    false}`. Any other cell is an unknown label."""
    per: Literal["row", "stay"] = "row"
    """Make one prediction for each `row` of the table, or one for each `stay`, at its first
    time. A stay's attribute is its first value in the rows up to the prediction."""
    stay: Templates | None = None
    """With `per: stay`, the column that tells a subject's stays apart. By default a subject has
    one stay."""
    combine: Literal["same", "any"] = "same"
    """With `per: stay`, how a stay's rows give its label. With `same` they must agree. With `any`,
    the first true row is an onset, and a stay that has had it by the prediction time is left
    out."""
    split: Templates | None = ("split",)
    """The column that holds each row's split: `train`, `tuning` (or `validation`) or `held_out` (or
    `test`). The default column is used if present."""
    stay_start: Templates | None = ("stay_start",)
    """The column that holds the time at which the window `stay` begins. The default column is used
    if present."""
    stay_end: Templates | None = None
    """The column that holds the end of the stay. Rows whose stay has ended by their prediction time
    are left out. With `per: stay`, the latest end counts."""
    onset: Templates | None = None
    """The column that says when the outcome began, where rows are repeated through a stay. An
    alert counts as a catch only if it comes before this time, and lead time runs up to it."""
    onset_after: SignedDuration | None = None
    """In place of `onset`: the outcome begins so long after a stay's first true row, as in `6h` for
    labels that turn true six hours ahead."""
    repeated_rows: Literal["keep", "drop"] | None = None
    """Whether to `keep` or `drop` a row that another label file has too. By default such a row
    stops the run."""
    horizon: Duration | None = None
    """How long after its prediction time a label is settled. Only `split_at` uses it, to leave out
    rows whose label is settled in the next period."""
    timezone: Timezone | None = None
    """The zone of times that have no offset, such as `Europe/Paris`. By default, that of the
    events."""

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
    def reads_events(self) -> bool:
        return bool(self.selectors())

    @property
    def missing_markers(self) -> tuple[str, ...]:
        return tuple(self.missing)

    def tables(
        self, source: Source, *, needs_label: bool
    ) -> tuple[list[SourceTable], list[SourceTable]]:
        if self.path is None:
            self._refuse_keys_of_a_file()
            labels = source.label_tables()
            return labels, [] if self.makes_splits else source.split_tables()

        layout = self._layout()
        pieces = layout.pieces(self.path, "cohort.path")
        roles = self._check_headers(layout, pieces, needs_label=needs_label)
        timezone = self.timezone or source.local_timezone()
        reader = LabelReader(layout, timezone, self._declared_label_type(), self.values, self.at)
        splits = [] if self.makes_splits or "split" in roles else source.split_tables()
        return [SourceTable("labels", pieces, reader)], splits

    def withheld(self) -> Withheld:
        if self.path is None:
            return Withheld()
        paths = [self.path, *(join.path for join in self.join)]
        other_columns = [self.split, self.stay, self.stay_start, self.stay_end, self.onset]
        for attribute in self.attributes.values():
            if isinstance(attribute, ColumnAttribute):
                other_columns.append(attribute.column)
            elif isinstance(attribute, AttributeTable):
                paths.append(attribute.path)
                other_columns.append(attribute.value)
        return Withheld(
            frozenset(url for path in paths for url in find_files(path, TABLES, "cohort.path")),
            _column_names(self.label or tuple(MEDS_LABEL_TYPES)),
            tuple(name for templates in other_columns for name in _column_names(templates)),
        )

    def set_up(self, source: WholeSource) -> CohortSetup:
        has_stays = any("stay_start" in file.filled for file in source.files)
        return CohortSetup(_label_type_in(source.files), has_stays)

    def find_rows(self, partition: CohortPartition, setup: CohortSetup) -> Candidates:
        # With no labels, any of the label columns serves: they are all empty.
        label = pl.col(LABEL_COLUMNS[setup.label_type or "boolean"])
        ids = matched_ids(partition.labels, partition.subjects)
        candidates = Candidates("rows of labels", partition.labels.with_columns(ids, label=label))
        self._settle_repeats(candidates)
        if self.onset or self.onset_after:
            candidates.rows = self._with_outcome_times(candidates.rows)
        if self.per == "stay":
            candidates.rows = self._one_row_per_stay(candidates.rows)
            candidates.note("one row for each stay")
        _refuse_contradictions(candidates.rows)

        time = pl.col("prediction_time")
        if self.offset:
            candidates.rows = candidates.rows.with_columns(time + _duration(self.offset))
        if self.combine == "any":
            candidates.drop("not at risk: positive by then", pl.col("first_true") <= time)
        if self.stay_end:
            candidates.drop("not at risk: its stay had ended", pl.col("stay_end") <= time)
        end = time + _duration(self.horizon) if self.horizon else pl.coalesce("stay_end", time)
        candidates.rows = candidates.rows.with_columns(label_end=end)
        return candidates

    def outcome_in_words(self, describe: Callable[[str], str]) -> str:
        column = " ".join(_column_names(self.label))
        cases = [cell for cell, meaning in (self.values or {}).items() if meaning == "true"]
        if column and cases:
            return f"{column} = {' or '.join(cases)}"
        return column

    def _refuse_keys_of_a_file(self) -> None:
        keys = sorted(self.model_fields_set - _KEYS_WITHOUT_A_FILE - set(Cohort.model_fields))
        keys += [f"attributes.{name}" for name in self.column_attributes]
        if keys:
            raise SpecError(f"cohort.{keys[0]} describes a label file. Give cohort.path.")

    def _layout(self) -> Layout:
        required = ["subject"] if self.at else ["subject", "time"]
        others = ["label", "stay", "stay_start", "stay_end", "onset"]
        if not self.makes_splits:
            others.append("split")
        roles = self.roles(required, others)
        if self.label is None:
            roles |= {name: (optional(name),) for name in MEDS_LABEL_TYPES}
        for name, attribute in self.column_attributes.items():
            roles[ATTRIBUTE + name] = attribute.column
        return Layout(roles, self.as_base(RowOptions))

    def _check_headers(
        self, layout: Layout, pieces: Sequence[Piece], *, needs_label: bool
    ) -> set[str]:
        """Check every file's columns, and return the roles that some file has a column for."""
        headers = layout.headers(pieces)
        roles_by_file = {url: layout.filled_roles(url, header) for url, header in headers.items()}
        roles = set[str]().union(*roles_by_file.values())
        for url, header in headers.items():
            layout.require(url, header, ["subject", "time"])
            if "split" not in self.model_fields_set:
                layout.refuse_lookalikes(url, header, _SPLIT_LOOKALIKES)
            # A file without a column that the others have would silently be treated differently.
            if lacking := (roles & {"split", "stay_start"}) - roles_by_file[url]:
                raise DataError(
                    f"{url} has no column '{min(lacking)}', and other label files do. Add it."
                )
        if needs_label and not roles & {"label", *MEDS_LABEL_TYPES}:
            url = pieces[0].url
            raise DataError(
                f"{url} has no label for the model to learn: none of "
                f"{', '.join(MEDS_LABEL_TYPES)}. {columns_in_words(url, headers[url])} "
                "Name the right one with the option `label`."
            )
        return roles

    def _declared_label_type(self) -> LabelType | None:
        """The type that the settings give. With None, the label's column decides."""
        if self.label_type:
            return self.label_type
        if self.values and not are_booleans(self.values.values()):
            return "class"
        return None

    def _settle_repeats(self, candidates: Candidates) -> None:
        """Keep, drop or refuse the rows that an earlier file has too."""
        if self.repeated_rows == "drop":
            repeats = _repeats_across_files(candidates.rows)
            is_repeat = pl.int_range(pl.len()).is_in(repeats["index"].implode())
            candidates.drop("a repeat of another file's row", is_repeat)
        elif self.repeated_rows is None and candidates.rows["file"].n_unique() > 1:
            repeats = _repeats_across_files(candidates.rows)
            if len(repeats):
                raise DataError(
                    f"{first_place(repeats)}: another label file has this row too, so it would "
                    "count twice. Remove the copy, or set cohort.repeated_rows to `drop` or `keep`."
                )

    def _with_outcome_times(self, rows: pl.DataFrame) -> pl.DataFrame:
        if not _has_boolean_labels(rows):
            raise SpecError("cohort: an onset needs labels that are true or false. Remove it.")
        if self.onset_after:
            onset = pl.when("label").then("prediction_time").min() + _duration(self.onset_after)
        else:
            onset = pl.col("onset")
        rows = rows.sort(ROW_KEYS, maintain_order=True)
        # Where no column tells stays apart, a long pause between rows does.
        rows = rows.with_columns(spell=spell_numbers(rows))
        # A table may give the onset on just one of a stay's rows.
        onset_of_stay = onset.min().over("subject_id", "stay", "stay_start", "spell")
        rows = rows.with_columns(outcome_time=pl.coalesce("onset", onset_of_stay)).drop("spell")
        untimed = rows.filter("label", pl.col("outcome_time").is_null())
        if len(untimed):
            raise DataError(
                f"{first_place(untimed)}: the label is true, and no row of its stay has an onset. "
                "Fill that in, or remove cohort.onset."
            )
        return rows

    def _one_row_per_stay(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Make one row of each stay, with its label, its latest end and its `first_true` time.

        Every other column takes its first value that is not null.
        """
        keys = ["subject_id", "stay"]
        label = pl.col("label")
        if self.combine == "same":
            conflicting = rows.filter(label.drop_nulls().n_unique().over(keys) > 1)
            if len(conflicting):
                raise DataError(
                    f"{first_place(conflicting)}: this stay's rows differ in their label. Set "
                    "`per: row`, or `combine: any` if the first true row is the onset."
                )
        attributes = _attribute_columns(rows)
        # A score that is first filled in on a later row was not there at the prediction.
        first_time = pl.col("prediction_time").min().over(keys)
        predicted = pl.max_horizontal(first_time, first_time + _duration(self.offset or "0"))
        is_in_time = pl.col("prediction_time") <= predicted
        rows = rows.with_columns(pl.when(is_in_time).then(name).alias(name) for name in attributes)
        ordered = rows.sort("prediction_time", *attributes, "file", "line")
        is_true = label if _has_boolean_labels(rows) else pl.lit(False)
        return ordered.group_by(keys).agg(
            pl.exclude(*keys, "label", "stay_end").drop_nulls().first(),
            label.max(),  # The rows agree, or with `any` a true one wins.
            pl.col("stay_end").max(),
            first_true=pl.when(is_true).then("prediction_time").min(),
        )


def _label_type_in(files: Sequence[SourceFile]) -> LabelType | None:
    """The type of the one label column that has values. ACES writes the others as nulls."""
    urls = {
        label_type: file.url
        for file in files
        for label_type, column in LABEL_COLUMNS.items()
        if column in file.filled
    }
    if len(urls) > 1:
        types = " and ".join(f"{label_type} labels ({url})" for label_type, url in urls.items())
        raise DataError(f"The cohort has {types}. Choose one column with cohort.label.")
    return next(iter(urls), None)


def _has_boolean_labels(rows: pl.DataFrame) -> bool:
    return rows["label"].dtype == pl.Boolean


def _duration(text: str) -> pl.Expr:
    return pl.duration(microseconds=durations.signed_microseconds(text))


def _column_names(templates: Templates | None) -> tuple[str, ...]:
    return tuple(placeholder.name for placeholder in placeholders(templates or ()))


def _attribute_columns(rows: pl.DataFrame) -> list[str]:
    return [name for name in rows.columns if name.startswith(ATTRIBUTE)]


def _identifying_columns(rows: pl.DataFrame) -> list[str]:
    """The columns that tell two predictions apart."""
    return [*ROW_KEYS, "stay_start", "stay", *_attribute_columns(rows)]


def _repeats_across_files(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows that an earlier file has too, with their `index` among all rows."""
    simultaneous = rows.with_row_index().filter(rows.select(ROW_KEYS).is_duplicated())
    content = [*_identifying_columns(rows), "label"]
    # As with events, a row's second copy in one file matches only a second copy in another.
    numbered = simultaneous.sort("file", "line").with_columns(
        copy=pl.int_range(pl.len()).over(*content, "file")
    )
    return numbered.filter(~pl.struct(*content, "copy").is_first_distinct())


def _refuse_contradictions(rows: pl.DataFrame) -> None:
    simultaneous = rows.filter(rows.select(ROW_KEYS).is_duplicated()).drop_nulls("label")
    labels_per_prediction = pl.col("label").n_unique().over(_identifying_columns(rows))
    conflicting = simultaneous.filter(labels_per_prediction > 1)
    if len(conflicting):
        raise DataError(
            f"{first_place(conflicting)}: another row has this subject and time with another "
            "label. Correct one, or tell them apart by `stay_start` or an attribute."
        )
