"""Age at the prediction time, and static facts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import polars as pl

from ehrscale.core.cells import Cells
from ehrscale.core.globs import matches
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.features.base import Family, Measure, State
from ehrscale.features.families import aggregation
from ehrscale.features.history import History
from ehrscale.kernels import windows as kernel

_DAYS_PER_YEAR = 365.25
# Older than any prediction, so that the window `all` sees static facts.
_LONG_AGO = kernel.NO_TIME // 2


class Demographics(Family):
    """A fact with a number gives that number. Any other is present or not, by its text."""

    kind: Literal["demographics"] = "demographics"

    needs_text = True
    reads_only_facts = True

    @property
    def window_names(self) -> Sequence[str]:
        return ["static"]

    @property
    def measures(self) -> Sequence[Measure]:
        empties = {"present": 0, "value": None, "age": None}
        return [Measure(name, empty, group=name) for name, empty in empties.items()]

    def feature_name(self) -> pl.Expr:
        measure = pl.col("aggregation")
        of_fact = pl.concat_str("code", measure, separator="/")
        return pl.when(measure == "age").then(measure).otherwise(of_fact)

    def in_words(self, column: Mapping[str, Any]) -> str:
        fact = column["description"] or column["code"].replace("//", ": ")
        return "Age" if column["aggregation"] == "age" else str(fact)

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        facts = self._facts(history)
        is_birth = (facts.codes == BIRTH_CODE).to_numpy()
        for cells in aggregation.aggregate(
            facts, {"static": kernel.ALL}, ["present", "mean", "recency"]
        ):
            present, value, days = cells.values
            born = is_birth[cells.code]
            present[born | ~np.isnan(value)] = np.nan
            days[:] = np.where(born, days / _DAYS_PER_YEAR, np.nan)
            yield cells

    def _facts(self, history: History) -> History:
        """The history cut down to births and static facts."""
        events, rows = history.events, history.rows
        is_birth = matches(history.codes, [BIRTH_CODE]).to_numpy()[events.code]
        kept = np.flatnonzero((events.time == kernel.NO_TIME) != is_birth)
        kept = kept[history.chosen.to_numpy()[events.code[kept]]]
        text = pl.Series(dtype=pl.String).clear(len(kept))
        if history.text is not None:
            text = pl.Series(history.text.take(pl.Series(kept).to_arrow()))
        text = text.str.replace_all("//", "/", literal=True)
        level = pl.when(pl.Series(np.isnan(events.value[kept]) & ~is_birth[kept])).then(text)
        code = history.codes.gather(events.code[kept]).scatter(
            np.flatnonzero(is_birth[kept]), BIRTH_CODE
        )
        name = pl.concat_str(code, level, separator="//", ignore_nulls=True)
        names = pl.select(name).to_series().to_arrow().dictionary_encode()
        facts = kernel.EventArrays(
            time=np.maximum(events.time[kept], _LONG_AGO),
            known_time=events.known_time[kept] if len(events.known_time) else events.known_time,
            code=pl.Series(names.indices).to_numpy(writable=True),
            value=events.value[kept],
        )
        start, stop = np.searchsorted(kept, [rows.start, rows.stop])
        rows = rows._replace(start=start, stop=stop)
        codes = pl.Series(names.dictionary)
        return History(facts, rows, codes, None, codes.is_not_null())
