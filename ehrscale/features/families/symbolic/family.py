"""The family, and its passes over the training rows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from string import ascii_lowercase
from typing import Annotated, Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from ehrscale.core.cells import Cells
from ehrscale.core.spec import Count, OneOrMore, Seed
from ehrscale.core.subjects import subject_hashes
from ehrscale.features.base import Measure, State
from ehrscale.features.families.discretisers import MOST_LEVELS, Discretiser, breakpoints, cut_table
from ehrscale.features.families.series import OfSeries
from ehrscale.features.families.symbolic import search
from ehrscale.features.families.symbolic.panels import shapelet_panels
from ehrscale.features.families.windowed import Window
from ehrscale.features.history import History
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.features.training import Sample, Training
from ehrscale.kernels.hashing import hash_integers
from ehrscale.kernels.jit import Array
from ehrscale.kernels.series import Series
from ehrscale.kernels.shapelets import Shapelets, Words, count_distances, measure_distances
from ehrscale.kernels.words import count_words, draw_pieces, reduce_series, to_levels

Alphabet = Annotated[int, Field(ge=2, le=MOST_LEVELS)]
_VALUES_PER_SEARCH = 1 << 18  # Each word has a distance to every candidate.
_MOST_WORDS = 256
_PIECES = {"code": pl.String, "when": pl.Float64, "alphabet": pl.Int64, "shapelet": pl.String}
Drawn = tuple[pl.DataFrame, pl.DataFrame]


class Symbolic(OfSeries):
    """For each code, the distance from its series' word to the shapelet that tells most."""

    kind: Literal["symbolic"] = "symbolic"
    lookback: Window = "90d"
    method: Literal["shapelet", "subsequence", "length"] = "shapelet"
    """`shapelet`, or a baseline: `length`, the number of values, or `subsequence`, the distance to
    the whole word, whose `strategy` is always `plain`."""
    strategy: Literal["lr", "plain", "mc"] = "lr"
    """What a missing series counts as: `lr`, `plain` or `mc`."""
    alphabets: Annotated[OneOrMore[Alphabet], Field(min_length=1)] = (2, 3, 5)
    """Each code takes the size with the greatest information gain."""
    candidates: Annotated[int, Field(ge=1, le=10_000)] = 100
    """Random pieces of training words, for each code and alphabet."""
    shapelets: Annotated[int, Field(ge=0, le=100)] = 1
    """How many to keep for each code."""
    max_sparsity: Annotated[float, Field(ge=0, le=1)] = 1
    """Drop the codes that a greater share of training rows lacks."""
    paa: Count | None = None
    """Average longer series down to this many spans."""
    scope: Literal["series", "code"] = "series"
    """Each `series` is normalised by itself, which erases its level. With `code`, cuts come from
    the code's training values."""
    discretiser: Literal["sax", "quantiles", "equal_width"] = "sax"
    """With `scope: code`: `sax`, `quantiles` or `equal_width`."""
    words: Count | None = None
    """Also count each word of this length."""
    word_alphabet: Alphabet = 3
    """The size of those words' alphabet."""
    sample: Count = 20_000
    """Cuts come from about so many values of each code."""
    seed: Seed = 0
    """Of the candidates and the sample."""

    @model_validator(mode="after")
    def _check_symbols(self) -> Self:
        if self.words and (self.words > 8 or self.word_alphabet**self.words > _MOST_WORDS):
            raise ValueError(f"there may be {_MOST_WORDS} words. Lower `words` or `word_alphabet`.")
        if self.discretiser != "sax" and self.scope != "code":
            raise ValueError("`discretiser` cuts a code's pooled values. Set `scope: code`.")
        if not self.measures:
            raise ValueError("with `shapelets: 0`, give `words`.")
        return self

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if not self.words:
            idle["word_alphabet"] = "`words`"
        if self.method != "shapelet" or not self.shapelets:
            idle["strategy"] = "shapelets"
        return idle

    @property
    def measures(self) -> Sequence[Measure]:
        names = ["length"] if self.method == "length" else map(self._name, range(self.shapelets))
        spellings = product(ascii_lowercase[: self.word_alphabet], repeat=self.words or 0)
        counted = [f"word_{''.join(word)}" for word in spellings if word]
        return [Measure(name, 0, group=name) for name in (*names, *counted)]

    @property
    def needs_labels(self) -> bool:
        return self.method != "length" and self.shapelets > 0

    def fit(self, training: Training) -> State:
        state = {}
        if self.scope == "code":
            values = training.reduce(self._values, self._sampled)
            cuts = {
                a: Discretiser(method=self.discretiser, levels=a).fit(values)
                for a in self._alphabets
            }
            state["cuts"] = pl.concat(own.with_columns(alphabet=a) for a, own in cuts.items())
        counts, pieces = training.reduce(partial(self._draw, state), self._merge_draws)
        sparsity = 1 - pl.col("rows") / training.rows
        dense_enough = counts.with_columns(sparsity=sparsity).filter(
            sparsity <= self.max_sparsity + 1e-9
        )
        state["codes"] = kept = self.common(dense_enough, training.rows)
        if self.needs_labels:
            candidates = (
                pieces.drop("when")
                .unique()
                .join(kept, on="code")
                .sort("code", "alphabet", "shapelet")
            )
            state["shapelets"] = self.select(training, state, candidates)
        return state

    def select(self, training: Training, state: State, candidates: pl.DataFrame) -> pl.DataFrame:
        """The best of these candidates, by exact counts over all training rows."""
        candidates = search.with_places(candidates, sliding=self.method == "shapelet")
        counts = training.reduce(partial(self._count, state, candidates), partial(np.sum, axis=0))
        strategy = self.strategy if self.method == "shapelet" else "plain"
        return search.choose(candidates, counts[:-1], counts[-1], strategy, self.shapelets)

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        chosen = self._for_kernel(state["shapelets"], history) if self.needs_labels else {}
        for found in self.series(history, state["codes"]["code"]):
            spelt = self._words(found, history, state)
            values = np.full((len(self.measures), len(found.row)), np.nan, np.float32)
            if self.method == "length":
                values[0] = np.diff(found.edges)
            for alphabet, (own, rows) in chosen.items():
                measure_distances(spelt[alphabet], own, np.array(rows["rank"]), values)
            if self.words:
                _, edges, symbols = spelt[self.word_alphabet]
                counted = count_words(edges, symbols, self.word_alphabet, self.words)
                values[-len(counted) :] = counted
            yield Cells.of(found.row, found.code, values, history.codes, self.window_names)

    def finished(self, columns: pl.DataFrame, state: State) -> pl.DataFrame:
        """A missing series stands for its shapelet's fill."""
        if not self.needs_labels:
            return columns
        names = pl.col("rank").replace_strict(
            {rank: self._name(rank) for rank in range(self.shapelets)}
        )
        fills = state["shapelets"].select("code", "fill", aggregation=names.cast(pl.String))
        joined = columns.join(fills, ["code", "aggregation"], "left", maintain_order="left")
        return joined.with_columns(empty=pl.coalesce("fill", "empty").cast(pl.Float32)).drop("fill")

    def probe_state(self) -> State:
        ranks = range(self.shapelets)
        chosen = {"code": "value", "alphabet": self.alphabets[0], "shapelet": "abba", "rank": ranks}
        cuts = [("value", np.linspace(-1, 1, a - 1).tolist(), a) for a in self._alphabets]
        return {
            "codes": pl.DataFrame({"code": ["value"]}),
            "shapelets": pl.DataFrame(chosen),
            "cuts": pl.DataFrame(cuts, ["code", "cuts", "alphabet"], orient="row"),
        }

    def in_words(self, column: Mapping[str, Any]) -> str:
        name, _, word = column["aggregation"].partition("_")
        what = {"length": "number of measurements", "word": f"runs shaped '{word}' (a is low)"}
        measure = what.get(name, "distance from its telling shape")
        return f"{column['description'] or column['code']}: {measure}"

    def panels(self, block: ReportedBlock) -> Iterator[Panel]:
        return shapelet_panels(block) if self.needs_labels else iter(())

    @property
    def _alphabets(self) -> list[int]:
        return sorted({*self.alphabets, *[self.word_alphabet] * bool(self.words)})

    def _name(self, rank: int) -> str:
        return f"{self.method}_{rank + 1}" if rank else self.method

    def _words(self, found: Series, history: History, state: State) -> dict[int, Words]:
        by_itself = self.scope == "series"
        edges, values = reduce_series(found.edges, found.value, self.paa or 0, by_itself)
        spelt = {}
        for alphabet in self._alphabets:
            if by_itself:
                cuts = np.tile(breakpoints(alphabet), (len(history.codes), 1))
            else:
                cuts = cut_table(state["cuts"].filter(alphabet=alphabet), history.codes)
            symbols = to_levels(edges, values, found.code, cuts)
            spelt[alphabet] = Words(found.code, edges, symbols)
        return spelt

    def _for_kernel(
        self, table: pl.DataFrame, history: History
    ) -> dict[int, tuple[Shapelets, pl.DataFrame]]:
        sliding = self.method == "shapelet"
        return {
            a: search.for_kernel(table, history.codes, a, sliding=sliding)
            for a in set(self.alphabets)
        }

    def _values(self, sample: Sample) -> pl.DataFrame:
        history, draws = sample.history, sample.draws(self.seed)
        kept = pl.DataFrame(schema={"code": pl.String, "value": pl.Float64, "draw": pl.Float64})
        for found in self.series(history):
            series = np.repeat(np.arange(len(found.row)), np.diff(found.edges))
            codes = history.codes.gather(found.code[series])
            own = {"code": codes, "value": found.value, "draw": draws[found.row[series]]}
            kept = self._sampled([kept, pl.DataFrame(own)])
        return kept

    def _sampled(self, values: list[pl.DataFrame]) -> pl.DataFrame:
        """By code, so that a rare one keeps all its values."""
        return pl.concat(values).filter(pl.col("draw").rank("min").over("code") <= self.sample)

    def _draw(self, state: State, sample: Sample) -> Drawn:
        """How many rows have each code, and pieces of words that may be candidates."""
        history, codes = sample.history, sample.history.codes
        salts, limits = (
            subject_hashes(codes, self.seed),
            np.full(len(codes), np.inf if self.needs_labels else 0.0),
        )
        rows, longest, pieces = np.zeros(len(codes), np.int64), np.zeros(len(codes), np.int64), []
        for found in self.series(history):
            spelt = self._words(found, history, state)
            edges = spelt[self.alphabets[0]].edges
            rows += np.bincount(found.code, minlength=len(codes))
            np.maximum.at(longest, found.code, np.diff(edges))
            keys = hash_integers((sample.keys[found.row] ^ salts[found.code]).view(np.int64))
            when, start, stop = draw_pieces(edges, found.code, keys, limits, self.candidates)
            code, slot = np.nonzero(when < np.inf)
            spans = list(map(slice, start[code, slot].tolist(), stop[code, slot].tolist()))
            for alphabet in set(self.alphabets):
                text = search.spelt(spelt[alphabet].symbols)
                own = codes.gather(code), when[code, slot], alphabet, [text[span] for span in spans]
                pieces.append(pl.DataFrame(dict(zip(_PIECES, own, strict=True)), _PIECES))
        counts = pl.DataFrame({"code": codes, "rows": rows, "longest": longest})
        return counts, pl.concat([pl.DataFrame(schema=_PIECES), *pieces])

    def _merge_draws(self, drawn: list[Drawn]) -> Drawn:
        counts, pieces = (pl.concat(frames) for frames in zip(*drawn, strict=True))
        is_early = pl.col("when").rank("ordinal").over("code", "alphabet") <= self.candidates
        return counts.group_by("code").agg(
            pl.col("rows").sum(), pl.col("longest").max()
        ), pieces.filter(is_early)

    def _count(self, state: State, candidates: pl.DataFrame, sample: Sample) -> Array:
        """All candidates' histograms end to end, and last the size of each class."""
        history = sample.history
        counts = np.zeros((candidates["stop"][-1] + 1 if len(candidates) else 1, 2), np.int64)
        counts[-1] = np.bincount(sample.labels, minlength=2)
        chosen = self._for_kernel(candidates, history)
        for found in self.series(history, state["codes"]["code"], most=_VALUES_PER_SEARCH):
            spelt, labels = self._words(found, history, state), sample.labels[found.row]
            for alphabet, (own, rows) in chosen.items():
                count_distances(spelt[alphabet], labels, own, np.array(rows["start"]), counts)
        return counts
