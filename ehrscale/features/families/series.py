"""What the families that look at whole series share."""

from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from ehrscale.features.base import Family
from ehrscale.features.families.windowed import Window, window_length
from ehrscale.features.history import History
from ehrscale.kernels.jit import Array
from ehrscale.kernels.series import Series, gather_series

_VALUES_PER_BATCH = 1 << 20


class OfSeries(Family):
    """A family that looks at each code's values in order of time."""

    lookback: Window
    """How far back from the prediction time a series reaches: a duration, `all` for the whole
    history, or `stay` for the current stay."""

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
        """Gather the values that each row may see, as one series for each chosen code.

        Args:
            history: Rows and events.
            among: If given, only these of the chosen codes get series.
            counted: Whether an event with no value takes part, as NaN.
            most: A batch ends with the row that brings it to this many values.

        Yields:
            Batches of whole rows, in order.

        Example:
            for series in self.series(history):
                latest = series.value[series.edges[1:] - 1]
        """
        chosen = history.chosen
        if among is not None:
            chosen = chosen & history.codes.is_in(among.implode())
        is_chosen = chosen.to_numpy(writable=True)
        length = window_length(self.lookback)
        next_row = 0
        while next_row < len(history.rows.time):
            next_row, batch = gather_series(
                history.events, history.rows, is_chosen, length, counted, next_row, most
            )
            yield batch


def positions_among(codes: pl.Series, among: pl.Series) -> Array:
    """Number some codes by their positions in a list.

    Args:
        codes: The codes to look up.
        among: Distinct codes.

    Returns:
        An int32 for each of `codes`, which is -1 if `among` lacks it.
    """
    positions = codes.cast(pl.Enum(among), strict=False).to_physical()
    return np.array(positions.cast(pl.Int32).fill_null(-1))
