"""What must hold for a whole table, found by reading no more of it than that takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import polars as pl

from ehrscale.sources.base import Piece
from ehrscale.sources.numbers import decimal_marks
from ehrscale.sources.tabular import Spelling
from ehrscale.sources.times import ambiguous_order, parse_times
from ehrscale.store.manifest import Reading

# Cells by role. Those whose role starts with "number" are numbers, and all others are times.
Sample = Mapping[str, pl.Series]

_MAY_HOLD_DATES = ("time", "known_time")
# A decimal comma that shows only later stops the run, which then asks for `decimal`.
_ROWS_SEARCHED_FOR_A_MARK = 200_000


def survey_table(
    pieces: Sequence[Piece],
    samples: Callable[[Piece], Iterator[Sample]],
    spelling: Spelling,
    known: Reading,
) -> Reading:
    survey = _Survey(known, spelling)
    for piece in pieces:
        for sample in samples(piece):
            if any(map(len, sample.values())) and not survey.wants_more_after(sample):
                break
        if survey.is_settled:
            break
    if survey.needs_order:
        raise ambiguous_order(pieces[0].url)
    return survey.reading()


class _Survey:
    def __init__(self, known: Reading, spelling: Spelling) -> None:
        self._holds_dates = dict(known.holds_dates)
        self._day_first = known.day_first if spelling.day_first is None else spelling.day_first
        self._decimal = spelling.decimal or known.decimal
        self._only_midnights: set[str] = set()
        self._has_ordered_dates = self._has_points = False
        self._rows = 0
        self.is_settled = False

    @property
    def needs_order(self) -> bool:
        return self._has_ordered_dates and self._day_first is None

    def wants_more_after(self, cells: Sample) -> bool:
        """Take in a batch, and say whether the rest of its file could tell more."""
        self._rows += max(map(len, cells.values()))
        roles = [role for role in cells if not role.startswith("number")]
        undecided = [role for role in roles if self._could_show_a_time(role, cells[role])]
        texts = [c for role, c in cells.items() if role not in roles and c.dtype == pl.String]
        for text in texts:
            self._decimal = self._decimal or next(iter(decimal_marks(text)), None)
            self._has_points = self._has_points or text.str.contains(r"^[+-]?\d+\.\d+$").any()
        needs_mark = bool(texts) and not self._decimal and self._rows < _ROWS_SEARCHED_FOR_A_MARK
        unsure = self.needs_order or needs_mark
        open_roles = {*roles} & {*_MAY_HOLD_DATES} - {*self._holds_dates}
        self.is_settled = not (unsure or open_roles)
        return unsure or bool(undecided)

    def reading(self) -> Reading:
        return Reading(
            holds_dates=dict.fromkeys(sorted(self._only_midnights), True) | self._holds_dates,
            day_first=self._day_first,
            # A file that is added later must not read these points another way.
            decimal=self._decimal or ("." if self._has_points else None),
        )

    def _could_show_a_time(self, role: str, cells: pl.Series) -> bool:
        parts = parse_times(cells, self._day_first)
        if self._day_first is None and parts["needs_order"].any():
            self._has_ordered_dates = True
            other = parse_times(cells, day_first=True)
            if other["wall"].count() != parts["wall"].count():
                self._day_first = other["wall"].count() > parts["wall"].count()
                parts = other if self._day_first else parts
        times = parts.drop_nulls("wall")
        if role in self._holds_dates or role not in _MAY_HOLD_DATES:
            return False
        if times.is_empty():
            return True
        if (times["wall"] != times["wall"].dt.truncate("1d")).any():
            self._holds_dates[role] = False
            return False
        self._only_midnights.add(role)
        return not times["date_only"].all()
