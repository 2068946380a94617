"""What a page is made of. The template escapes every text in it, but for the figures' SVG."""

from dataclasses import dataclass, field
from typing import Literal

from markupsafe import Markup

Tone = Literal["up", "down", "flat"]


@dataclass(frozen=True)
class Bar:
    """A table's cell that shows a bar in place of a number.

    Attributes:
        share: How much of the cell it fills, from 0 to 1.
        tone: Its colour: red for `up`, blue for `down` and grey for `flat`.
    """

    share: float
    tone: Tone


TableRow = list[str | Bar]


@dataclass(frozen=True)
class ReportTable:
    """A table whose cells are already in words.

    Attributes:
        header: A title for each column.
        rows: A row of one cell is a heading over the rows below it.
        text_columns: The positions of the columns that are set to the left and may wrap. The
            others are set as numbers.
    """

    header: list[str]
    rows: list[TableRow]
    text_columns: tuple[int, ...] = (0,)


@dataclass(frozen=True)
class Item:
    """A part of a section: its title, text, figures and table, in that order. Each is optional."""

    title: str = ""
    text: str = ""
    table: ReportTable | None = None
    figures: tuple[Markup, ...] = ()


@dataclass(frozen=True)
class Card:
    """One large number at the top of the page, with a label and a note in small print."""

    value: str
    label: str
    note: str = ""


@dataclass
class Page:
    """All that a report says.

    Attributes:
        lead: The opening paragraph.
        cards: The main results, below the lead.
        warnings: Reasons to doubt the results, above the lead.
        sections: By heading, in order. One with no items is left out.
    """

    lead: str = ""
    cards: list[Card] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sections: dict[str, list[Item]] = field(default_factory=dict)
