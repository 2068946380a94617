"""What a page is made of. Every text in it is escaped, but for the figures' own SVG."""

from dataclasses import dataclass, field

from markupsafe import Markup


@dataclass(frozen=True)
class Bar:
    share: float
    tone: str  # "up", "down" or "flat".


@dataclass(frozen=True)
class ReportTable:
    header: list[str]
    rows: list[list[str | Bar]]  # A row of one cell is a heading.
    texts: tuple[int, ...] = (0,)  # The columns that are not numbers.


@dataclass(frozen=True)
class Item:
    title: str = ""
    text: str = ""
    table: ReportTable | None = None
    figures: tuple[Markup, ...] = ()


@dataclass(frozen=True)
class Card:
    value: str
    label: str
    note: str = ""


@dataclass
class Page:
    lead: str = ""
    cards: list[Card] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sections: dict[str, list[Item]] = field(default_factory=dict)
