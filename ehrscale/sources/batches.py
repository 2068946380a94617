"""Rows on their way from a file to the store, with an account of those that are dropped."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.sources.parsing.values import as_text, concat_cells
from ehrscale.sources.parsing.votes import sum_votes
from ehrscale.store.records import Votes

# In a batch, these prefixes tell a file's own columns from the roles that are made of them.
NAMED = "$"  # An option of the pipeline names this column.
WIDE = "wide:"  # This column of a wide table is to become a code.

# This is what is kept of each row that has a fault.
SET_ASIDE = pl.Schema(
    {
        "file": pl.String,
        "line": pl.Int64,
        "reason": pl.String,
        "subject": pl.String,
        "row": pl.String,
        "code": pl.String,
    }
)


@dataclass
class RowBatch:
    """Some rows of a piece, and what reading them has shown.

    Each row of a file is accounted for: it is kept, set aside for a fault, or left out by a rule.

    Attributes:
        rows: The rows that are kept. Each step of reading replaces them.
        deletions: Rows in the form of events, each of which only deletes the event with its key.
            They count as left out.
        set_aside: The rows with a fault, in frames with the columns of `SET_ASIDE`.
        left_out: How many rows each rule has left out.
        zoned: Holds True if some times had a known zone, and False if some had none.
        precisions: Each role of times, paired with `date` or `time` for what it has held.
        partial_codes: The codes for which some time is only a month or a year.
        separator: That of a text file. Files that differ in it likely come from different
            systems, so their votes are counted apart.
        votes: What the cells show of the decimal mark and the order of dates, by column and
            separator.
        units: Each code, paired with each unit in which it has a number.
        static_codes: Those of the codes in `units` that have static events.
        extra: The number of events beyond the first, in rows that hold several.
        encodings: The encodings that were detected, other than UTF.
        joined: For each column from a joined table, the column that says which rows had a match.
    """

    rows: pl.DataFrame
    set_aside: list[pl.DataFrame] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    zoned: set[bool] = field(default_factory=set)
    precisions: set[tuple[str, str]] = field(default_factory=set)
    partial_codes: set[str] = field(default_factory=set)
    separator: str = ""
    votes: dict[str, Votes] = field(default_factory=dict)
    units: set[tuple[str, str]] = field(default_factory=set)
    static_codes: set[str] = field(default_factory=set)
    extra: int = 0
    encodings: set[str] = field(default_factory=set)
    joined: dict[str, str] = field(default_factory=dict)
    deletions: list[pl.DataFrame] = field(default_factory=list)

    @staticmethod
    def concat(batches: Sequence[RowBatch]) -> RowBatch:
        """Stack batches whose cells are not yet parsed.

        Args:
            batches: At least one. What only parsing fills in, such as `units`, is not kept.

        Returns:
            One batch, with the separator of the first.
        """
        if len(batches) == 1:
            return batches[0]
        return RowBatch(
            concat_cells([batch.rows for batch in batches]),
            [frame for batch in batches for frame in batch.set_aside],
            sum((batch.left_out for batch in batches), Counter()),
            separator=batches[0].separator,
            votes=sum_votes(batch.votes for batch in batches),
            encodings={name for batch in batches for name in batch.encodings},
            joined={key: name for batch in batches for key, name in batch.joined.items()},
        )

    def leave_out(self, rule: str, condition: pl.Expr | pl.Series) -> None:
        """Drop some rows that are not wanted, and count them.

        Args:
            rule: The name under which the summary counts them.
            condition: True for the rows to drop. A null keeps its row.
        """
        leaving = self.rows.select(condition).to_series().fill_null(False)
        if count := int(leaving.sum()):
            self.left_out[rule] += count
            self.rows = self.rows.filter(~leaving)

    def add_votes(self, column: str, votes: Votes | None) -> None:
        """Note what a column has shown of its decimal mark or its order of dates.

        Args:
            column: The name under which its votes are added up.
            votes: None, or votes of no cells, change nothing.
        """
        if votes and votes.cells:
            self.votes = sum_votes([self.votes, {f"{column} {self.separator}": votes}])

    def refuse_faults(self, fix: str) -> None:
        """Stop at the first row that was set aside, for a table in which none may be.

        Args:
            fix: A sentence that tells the user what to do.
        """
        if self.set_aside:
            file, line, reason, *_ = self.set_aside[0].row(0)
            raise DataError(f"{file}, line {line}: {reason}. {fix}")

    def put_aside(
        self,
        faults: Mapping[str, pl.Expr],
        codes: Callable[[pl.DataFrame], pl.Series] | None = None,
    ) -> None:
        """Move the rows that have a fault to `set_aside`. They need `file` and `line`.

        Args:
            faults: For each reason, which rows have it. A row is listed under its first.
            codes: Gives the codes that the faulty rows would have had.
        """
        is_faulty = self.rows.select(
            pl.any_horizontal(faults.values()).fill_null(False)
        ).to_series()
        if not is_faulty.any():
            return
        faulty = self.rows.filter(is_faulty)
        types = faulty.schema
        written = [name for name in types if name.startswith((NAMED, WIDE))]
        texts = [as_text(name, types[name]).fill_null("") for name in written]
        aside = faulty.select(
            "file",
            "line",
            reason=pl.coalesce(pl.when(fault).then(pl.lit(why)) for why, fault in faults.items()),
            subject=as_text("subject", types["subject"]) if "subject" in types else None,
            row=pl.concat_str(texts, separator=" | "),
            code=codes(faulty) if codes else None,
        )
        self.set_aside.append(aside.cast(SET_ASIDE))
        self.rows = self.rows.filter(~is_faulty)
