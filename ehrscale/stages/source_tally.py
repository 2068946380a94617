"""Accounting for every row of a source file, batch by batch as it is read."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import polars as pl

from ehrscale.sources.batches import RowBatch
from ehrscale.sources.parsing.votes import for_the_manifest, sum_votes
from ehrscale.stages.inputs import Input
from ehrscale.store.records import Part, SourceFile, Votes


@dataclass
class SourceTally:
    """Running totals over the batches of one input. `RowBatch` and `SourceFile` explain them.

    Attributes:
        kept: Rows that are passed on to be stored.
        set_aside: Rows that could not be used.
        has_text_ids: Whether some subject id is not an integer.
    """

    kept: int = 0
    set_aside: int = 0
    has_text_ids: bool = False
    extra: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    filled: Counter[str] = field(default_factory=Counter)
    zoned: set[bool] = field(default_factory=set)
    precisions: set[tuple[str, str]] = field(default_factory=set)
    units: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    partial_codes: set[str] = field(default_factory=set)
    static_codes: set[str] = field(default_factory=set)
    encodings: set[str] = field(default_factory=set)
    votes: dict[str, Votes] = field(default_factory=dict)

    def add(self, batch: RowBatch) -> None:
        """Count a batch in.

        Args:
            batch: The next one that the input's reader gave.
        """
        self.kept += len(batch.rows)
        self.set_aside += sum(map(len, batch.set_aside))
        if any(
            len(rows) and rows["subject_id"].dtype == pl.String
            for rows in (batch.rows, *batch.deletions)
        ):
            self.has_text_ids = True
        self.extra += batch.extra
        self.left_out += batch.left_out
        self.filled += Counter({column.name: column.count() for column in batch.rows})
        self.zoned |= batch.zoned
        self.precisions |= batch.precisions
        for code, unit in batch.units:
            self.units[code].add(unit)
        self.partial_codes |= batch.partial_codes
        self.static_codes |= batch.static_codes
        self.encodings |= batch.encodings
        self.votes = sum_votes([self.votes, batch.votes])

    def source_file(
        self, item: Input, input_id: str, subjects: int, set_aside_parts: list[Part]
    ) -> SourceFile:
        """Sum up the input, once all its batches are counted.

        Args:
            item: The input that was read.
            input_id: The `id` of its record.
            subjects: How many it has.
            set_aside_parts: Where its unusable rows are stored.

        Returns:
            The record that a manifest keeps of it.
        """
        precisions_by_column = defaultdict(list)
        for column, precision in sorted(self.precisions):
            precisions_by_column[column].append(precision)
        return SourceFile(
            id=input_id,
            subjects=subjects,
            has_text_ids=self.has_text_ids,
            url=item.piece.url,
            last_url=item.piece.files[-1] if len(item.piece.files) > 1 else None,
            table=item.table,
            reader=item.reader_key,
            size=item.content.size,
            checksum=item.content.checksum,
            rows=self.kept + self.set_aside + self.left_out.total() - self.extra,
            extra=self.extra,
            encodings=sorted(self.encodings),
            set_aside=self.set_aside,
            left_out=self.left_out,
            zoned=sorted(self.zoned),
            precisions=precisions_by_column,
            partial_codes=sorted(self.partial_codes),
            votes=for_the_manifest(self.votes),
            filled=self.filled,
            units={code: sorted(names) for code, names in self.units.items()},
            static_codes=sorted(self.static_codes),
            set_aside_parts=set_aside_parts,
        )
