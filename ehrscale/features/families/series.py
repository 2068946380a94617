"""What the families that look at whole series share."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from ehrscale.core import durations
from ehrscale.features.base import Family
from ehrscale.features.families.windowed import OPEN_ENDED, Window
from ehrscale.features.history import History
from ehrscale.kernels import series as kernel
from ehrscale.kernels.jit import Array
from ehrscale.kernels.series import Series

_VALUES_PER_BATCH = 1 << 20


class OfSeries(Family):
    """A family that looks at each code's values in order of time."""

    lookback: Window
    """A duration, `all` or `stay`."""

    @property
    def window_names(self) -> Sequence[str]:
        return [self.lookback]

    @property
    def needs_stays(self) -> bool:
        return self.lookback == "stay"

    def series(
        self,
        history: History,
        among: pl.Series | None = None,
        *,
        counted: bool = False,
        most: int = _VALUES_PER_BATCH,
    ) -> Iterator[Series]:
        """Batches of the series that rows can see, of the chosen codes that are `among` these."""
        chosen = (
            history.chosen
            if among is None
            else history.chosen & history.codes.is_in(among.implode())
        )
        length = OPEN_ENDED.get(self.lookback) or durations.microseconds(self.lookback)
        flags, row = chosen.to_numpy(writable=True), 0
        while row < len(history.rows.time):
            row, found = kernel.gather_series(
                history.events, history.rows, flags, length, counted, row, most
            )
            yield found


def places_of(codes: pl.Series, among: pl.Series) -> Array:
    """Each code's position among some that are distinct, or -1."""
    places = codes.cast(pl.Enum(among), strict=False).to_physical()
    return np.array(places.cast(pl.Int32).fill_null(-1))
