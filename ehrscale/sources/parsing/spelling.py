"""What a pipeline can say of how a file spells things."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import AfterValidator

from ehrscale.core.errors import DataError
from ehrscale.core.spec import OneOrMore, Spec, Text
from ehrscale.sources.endings import is_text, is_workbook
from ehrscale.sources.parsing.values import USUAL_MARKERS, Markers


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name).decode(name, "replace")  # Codecs such as hex and idna are not for files.
        return codecs.lookup(name).name
    except LookupError, UnicodeError:
        raise ValueError(f"unknown encoding '{name}'. Try utf-8, cp1252 or utf-16.") from None


class Spelling(Spec):
    """How a table's files spell things. Whatever is left out is taken from the files."""

    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The character encoding of text files, such as `utf-8`, `cp1252` or `utf-16`. Those three are
    detected; any other must be named."""
    quoting: bool | None = None
    """Whether a `"` at the start of a cell opens a quotation. It does by default, except in the
    tab-separated vocabularies of Athena."""
    sheet: str | None = None
    """The name of the workbook's sheet to read. It is needed only if several sheets have cells."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark: `"."` for 1,234.5 or `","` for 1.234,5. Unset, it is inferred from the
    table's numbers, and the run stops if they leave it in doubt."""
    accounting: bool | None = None
    """Whether `(2.25)` and `2.25-` are negative numbers (`true`) or text (`false`). Unset, such
    cells stop the run, unless they are rare whole numbers."""
    day_first: bool | None = None
    """Whether 01/02/2024 is 1 February (`true`) or 2 January (`false`). Unset, it is inferred from
    the table's dates, and the run stops if they leave it in doubt."""
    missing: OneOrMore[Text] = ()
    """Values that stand for "not known", such as `[-1, "?"]`. A row with one as its value, code or
    recording time is left out. Elsewhere it is an empty cell."""
    also_empty: OneOrMore[Text] = ()
    """How your export writes an empty cell, such as `<null>`. No row is left out for it."""
    not_missing: OneOrMore[Text] = ()
    """Texts that usually mean an empty cell but are real values in this table, such as `NA` where
    that is a subject's id."""

    @property
    def markers(self) -> Markers:
        """The texts that stand for an empty cell in these files."""
        usual = tuple(marker for marker in USUAL_MARKERS if marker not in self.not_missing)
        return Markers(usual=usual, declared=self.missing, added=self.also_empty)

    def unused_options(self, urls: Sequence[str]) -> dict[str, str]:
        """Find the options that are set, but that none of some files can use.

        Args:
            urls: All the files of a table.

        Returns:
            For each such option, the kind of file that it needs.
        """
        needs: dict[str, str] = {}
        if not any(map(is_text, urls)):
            needs |= {"encoding": "text file", "quoting": "text file"}
        if not any(map(is_workbook, urls)):
            needs |= {"sheet": "workbook"}
        return {key: kind for key, kind in needs.items() if getattr(self, key) is not None}

    def refuse_idle(self, urls: Sequence[str]) -> None:
        """Refuse an option that would have no effect, such as `sheet` for a CSV file.

        Args:
            urls: All the files of a table.
        """
        if idle := self.unused_options(urls):
            key, kind = idle.popitem()
            raise DataError(f"{urls[0]} is no {kind}, so `{key}` would have no effect. Remove it.")
