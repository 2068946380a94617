"""Age at the prediction time, and static facts."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import polars as pl

from ehrscale.core.cells import Cells
from ehrscale.core.globs import matches
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.features.base import Family, Measure, State
from ehrscale.features.families.aggregation import aggregate
from ehrscale.features.history import History
from ehrscale.kernels.jit import Array
from ehrscale.kernels.tallies import NO_TIME, EventArrays
from ehrscale.kernels.windows import ALL

_DAYS_PER_YEAR = 365.25
# Static facts are given this time, before any prediction, so that the window `all` sees them.
_LONG_AGO = NO_TIME // 2


class Demographics(Family):
    """Age at the prediction time, and static facts such as sex. A fact with a number gives that
    number. Any other gives a column of 0 and 1 for each of its texts."""

    kind: Literal["demographics"] = "demographics"

    needs_text = True
    reads_only_facts = True

    @property
    def window_names(self) -> Sequence[str]:
        return ["static"]

    @property
    def measures(self) -> Sequence[Measure]:
        return [
            Measure("present", 0, group="present"),
            Measure("value", None, group="value"),
            Measure("age", None, group="age"),
        ]

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        facts = _births_and_facts(history)
        is_birth_code = (facts.codes == BIRTH_CODE).to_numpy()
        # The three measures are made in place from three aggregations. Age is a birth's recency.
        for cells in aggregate(facts, {"static": ALL}, ["present", "mean", "recency"]):
            present, value, recency = cells.values
            is_birth = is_birth_code[cells.code]
            present[is_birth | ~np.isnan(value)] = np.nan
            recency[:] = np.where(is_birth, recency / _DAYS_PER_YEAR, np.nan)
            yield cells

    def finished(self, columns: pl.DataFrame, state: State) -> pl.DataFrame:
        """Leave the window out of every name, and the code out of the name of age."""
        age = pl.concat_str("block", "aggregation", separator="/")
        fact = pl.concat_str("block", "code", "aggregation", separator="/")
        return columns.with_columns(name=pl.when(aggregation="age").then(age).otherwise(fact))


def _births_and_facts(history: History) -> History:
    """The history cut down to dated births and static facts, of the chosen codes."""
    events = history.events
    is_birth = matches(history.codes, [BIRTH_CODE]).to_numpy()[events.code]
    is_static = events.time == NO_TIME
    kept = np.flatnonzero(is_static != is_birth)
    kept = kept[history.chosen.to_numpy()[events.code[kept]]]
    names = _fact_codes(history, kept, is_birth[kept]).to_arrow().dictionary_encode()
    facts = EventArrays(
        time=np.maximum(events.time[kept], _LONG_AGO),
        known_time=events.known_time[kept] if len(events.known_time) else events.known_time,
        code=pl.Series(names.indices).to_numpy(writable=True),
        value=events.value[kept],
    )
    start, stop = np.searchsorted(kept, [history.rows.start, history.rows.stop])
    rows = history.rows._replace(start=start, stop=stop)
    codes = pl.Series(names.dictionary)
    return History(facts, rows, codes, text=None, chosen=codes.is_not_null())


def _fact_codes(history: History, positions: Array, is_birth: Array) -> pl.Series:
    """The code that each of these events counts under. A fact with no number adds its text."""
    if history.text is None:
        text = pl.Series(dtype=pl.String).clear(len(positions))
    else:
        text = pl.Series(history.text.take(pl.Series(positions).to_arrow()))
    text = text.str.replace_all("//", "/", literal=True)
    is_category = np.isnan(history.events.value[positions]) & ~is_birth
    category = pl.when(pl.Series(is_category)).then(text)
    codes = history.codes.gather(history.events.code[positions])
    codes = codes.scatter(np.flatnonzero(is_birth), BIRTH_CODE)
    return pl.select(pl.concat_str(codes, category, separator="//", ignore_nulls=True)).to_series()
