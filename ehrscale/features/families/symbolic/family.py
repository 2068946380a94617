"""The family `symbolic`, and its passes over the training rows.

A series becomes a word, with a letter for each value's level. A shapelet is a piece of a training
word. Fitting takes up to three passes: one for the cuts between levels, one that draws candidate
shapelets, and one that counts the training rows at each distance from each candidate.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from string import ascii_lowercase
from typing import Annotated, Literal, NamedTuple, Self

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
from ehrscale.features.families.windowed import Window
from ehrscale.features.history import History
from ehrscale.features.selection import common_codes
from ehrscale.features.training import Sample, Training
from ehrscale.kernels.hashing import hash_integers
from ehrscale.kernels.jit import Array
from ehrscale.kernels.series import Series
from ehrscale.kernels.shapelets import Shapelets, Words, count_distances, measure_distances
from ehrscale.kernels.words import count_words, draw_pieces, reduce_series, to_levels

Alphabet = Annotated[int, Field(ge=2, le=MOST_LEVELS)]
_VALUES_PER_SEARCH = 1 << 18  # Batches are small, as each word has a distance to every candidate.
_MOST_WORDS = 256
_LONGEST_WORD = 8  # Even two letters make more than `_MOST_WORDS` longer words.
# Pieces of words. Each code's candidates are its pieces that have the earliest `arrival`.
_PIECES = {"code": pl.String, "arrival": pl.Float64, "alphabet": pl.Int64, "shapelet": pl.String}


class _DrawnPieces(NamedTuple):
    codes: pl.DataFrame  # Each `code`, the `rows` that have a series of it, and its `longest` word.
    pieces: pl.DataFrame  # The columns of `_PIECES`.


class Symbolic(OfSeries):
    """Each code's series is written as a word, with a letter for each value's level. A feature is
    the edit distance from that word to a shapelet: the piece of a training word that best tells the
    labels apart."""

    kind: Literal["symbolic"] = "symbolic"
    lookback: Window = "90d"
    method: Literal["shapelet", "subsequence", "length"] = "shapelet"
    """What a feature measures. `shapelet` is the distance from a shapelet to the nearest window of
    the word. The others are baselines: `subsequence` is the distance to the whole word, and
    `length` is the number of values, which needs no labels."""
    strategy: Literal["lr", "plain", "mc"] = "lr"
    """The distance that a row with no series gets. `lr` takes 0 or one past the greatest,
    whichever tells more: pick it where being measured at all may be the signal. `plain` takes the
    shapelet's length. `mc` takes the commonest distance, and ignores such rows when shapelets are
    chosen: pick it where absence should tell nothing."""
    alphabets: Annotated[OneOrMore[Alphabet], Field(min_length=1)] = (2, 3, 5)
    """The numbers of levels that are tried for writing values as letters. Each code takes the one
    whose shapelet has the greatest information gain."""
    candidates: Annotated[int, Field(ge=1, le=10_000)] = 100
    """How many random pieces of training words are tried as shapelets, for each code and alphabet.
    The search takes time in proportion."""
    rows_per_subject: Count | None = 100
    """Candidates are judged on at most so many of each subject's training rows, drawn at random,
    since the rows of a long stay are much alike. A revision of its events starts the count again.
    `null` counts every row."""
    shapelets: Annotated[int, Field(ge=0, le=100)] = 1
    """How many shapelets are kept for each code, each as a column. With 0, only `words` are
    counted."""
    max_sparsity: Annotated[float, Field(ge=0, le=1)] = 1
    """Drop a code if more than this share of training rows has no series of it."""
    paa: Count | None = 64
    """Shorten a longer series to this many means of equal spans (piecewise aggregate
    approximation), before it is written as a word. `null` keeps every value, and a search then
    takes time with the cube of a series' length."""
    scope: Literal["series", "code"] = "series"
    """What a value's level is relative to. With `series`, each series is standardised by itself,
    so only its shape remains. With `code`, cuts come from the code's training values, so high and
    low keep their meaning."""
    discretiser: Literal["sax", "quantiles", "equal_width"] = "sax"
    """How `scope: code` cuts a code's training values into levels: into equal shares of a normal
    curve (`sax`), equal shares of the values (`quantiles`, for skewed ones), or equal parts of
    their range (`equal_width`)."""
    words: Count | None = None
    """Also count how often each run of this many letters occurs in a series, with a column for
    each possible run."""
    word_alphabet: Alphabet = 3
    """The number of levels in the runs that `words` counts."""
    sample: Count = 20_000
    """With `scope: code`, cuts are learned from about this many values of each code."""
    seed: Seed = 0
    """Seeds the draw of candidate shapelets, and the sample from which cuts are learned."""

    @model_validator(mode="after")
    def _check_symbols(self) -> Self:
        length = self.words
        if length and (length > _LONGEST_WORD or self.word_alphabet**length > _MOST_WORDS):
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
        if not self.needs_labels:
            idle["rows_per_subject"] = "shapelets"
        if self.method != "shapelet" or not self.shapelets:
            idle["strategy"] = "shapelets"
        return idle

    @property
    def measures(self) -> Sequence[Measure]:
        if self.method == "length":
            names = ["length"]
        else:
            names = [self._measure_name(rank) for rank in range(self.shapelets)]
        if self.words:
            spellings = product(ascii_lowercase[: self.word_alphabet], repeat=self.words)
            names += [f"word_{''.join(letters)}" for letters in spellings]
        return [Measure(name, 0, group=name) for name in names]

    @property
    def needs_labels(self) -> bool:
        """Whether it learns shapelets. Nothing else here reads labels."""
        return self.method != "length" and self.shapelets > 0

    def fit(self, training: Training) -> State:
        state = {}
        if self.scope == "code":
            state["cuts"] = self._fit_cuts(training)
        codes, pieces = training.reduce(partial(self._draw_pieces, state), self._merge_pieces)
        codes = codes.with_columns(sparsity=1 - pl.col("rows") / training.rows)
        dense_enough = codes.filter(pl.col("sparsity") <= self.max_sparsity + 1e-9)
        state["codes"] = common_codes(self, dense_enough, training.rows)
        if self.needs_labels:
            candidates = (
                pieces.drop("arrival")
                .unique()
                .join(state["codes"], on="code")
                .sort("code", "alphabet", "shapelet")
            )
            state["shapelets"] = self._best_shapelets(training, state, candidates)
        return state

    def extract(self, history: History, state: State) -> Iterator[Cells]:
        by_alphabet = self._for_kernel(state["shapelets"], history) if self.needs_labels else {}
        for series in self.series(history, state["codes"]["code"]):
            words = self._words(series, history, state)
            values = np.full((len(self.measures), len(series.row)), np.nan, np.float32)
            if self.method == "length":
                values[0] = np.diff(series.edges)
            for alphabet, (shapelets, table) in by_alphabet.items():
                measure_distances(words[alphabet], shapelets, np.array(table["rank"]), values)
            if self.words:
                _, edges, symbols = words[self.word_alphabet]
                word_counts = count_words(edges, symbols, self.word_alphabet, self.words)
                values[-len(word_counts) :] = word_counts
            yield Cells.of(series.row, series.code, values, history.codes, self.window_names)

    def finished(self, columns: pl.DataFrame, state: State) -> pl.DataFrame:
        """Make the distance that `strategy` gives a missing series each column's empty value."""
        if not self.needs_labels:
            return columns
        names = {rank: self._measure_name(rank) for rank in range(self.shapelets)}
        measure = pl.col("rank").replace_strict(names).cast(pl.String)
        fills = state["shapelets"].select("code", "fill", aggregation=measure)
        joined = columns.join(fills, ["code", "aggregation"], "left", maintain_order="left")
        return joined.with_columns(empty=pl.coalesce("fill", "empty").cast(pl.Float32)).drop("fill")

    def made_up_state(self) -> State:
        shapelets = {
            "code": "value",
            "alphabet": self.alphabets[0],
            "shapelet": "abba",
            "rank": range(self.shapelets),
        }
        cuts = [
            ("value", np.linspace(-1, 1, alphabet - 1).tolist(), alphabet)
            for alphabet in self._all_alphabets
        ]
        return {
            "codes": pl.DataFrame({"code": ["value"]}),
            "shapelets": pl.DataFrame(shapelets),
            "cuts": pl.DataFrame(cuts, ["code", "cuts", "alphabet"], orient="row"),
        }

    @property
    def _all_alphabets(self) -> list[int]:
        """Those of the shapelets, and that of `words`."""
        alphabets = set(self.alphabets)
        if self.words:
            alphabets.add(self.word_alphabet)
        return sorted(alphabets)

    def _measure_name(self, rank: int) -> str:
        return f"{self.method}_{rank + 1}" if rank else self.method

    def _words(self, series: Series, history: History, state: State) -> dict[int, Words]:
        """The series as words, in each alphabet."""
        standardise = self.scope == "series"
        edges, values = reduce_series(series.edges, series.value, self.paa or 0, standardise)
        words = {}
        for alphabet in self._all_alphabets:
            if standardise:
                cuts = np.tile(breakpoints(alphabet), (len(history.codes), 1))
            else:
                cuts = cut_table(state["cuts"].filter(alphabet=alphabet), history.codes)
            symbols = to_levels(edges, values, series.code, cuts)
            words[alphabet] = Words(series.code, edges, symbols)
        return words

    def _for_kernel(
        self, table: pl.DataFrame, history: History
    ) -> dict[int, tuple[Shapelets, pl.DataFrame]]:
        sliding = self.method == "shapelet"
        return {
            alphabet: search.for_kernel(table, history.codes, alphabet, sliding=sliding)
            for alphabet in set(self.alphabets)
        }

    # The first pass: each code's cuts.

    def _fit_cuts(self, training: Training) -> pl.DataFrame:
        values = training.reduce(self._sample_values, self._merge_values)
        tables = []
        for alphabet in self._all_alphabets:
            cuts = Discretiser(method=self.discretiser, levels=alphabet).fit(values)
            tables.append(cuts.with_columns(alphabet=alphabet))
        return pl.concat(tables)

    def _sample_values(self, sample: Sample) -> pl.DataFrame:
        row_draws = sample.draws(self.seed)
        kept = pl.DataFrame(schema={"code": pl.String, "value": pl.Float64, "draw": pl.Float64})
        for series in self.series(sample.history):
            series_of_value = np.repeat(np.arange(len(series.row)), np.diff(series.edges))
            columns = {
                "code": sample.history.codes.gather(series.code[series_of_value]),
                "value": series.value,
                "draw": row_draws[series.row[series_of_value]],
            }
            kept = self._merge_values([kept, pl.DataFrame(columns)])
        return kept

    def _merge_values(self, parts: list[pl.DataFrame]) -> pl.DataFrame:
        """Keep the lowest draws of each code, so that a rare code keeps all its values."""
        return pl.concat(parts).filter(pl.col("draw").rank("min").over("code") <= self.sample)

    # The second pass: how common each code is, and its candidates.

    def _draw_pieces(self, state: State, sample: Sample) -> _DrawnPieces:
        codes = sample.history.codes
        code_hashes = subject_hashes(codes, self.seed)
        # No piece arrives before 0, so none is drawn if no shapelets are wanted.
        deadlines = np.full(len(codes), np.inf if self.needs_labels else 0.0)
        rows = np.zeros(len(codes), np.int64)
        longest = np.zeros(len(codes), np.int64)
        pieces = [pl.DataFrame(schema=_PIECES)]
        for series in self.series(sample.history):
            words = self._words(series, sample.history, state)
            edges = words[self.alphabets[0]].edges  # They are the same in every alphabet.
            rows += np.bincount(series.code, minlength=len(codes))
            np.maximum.at(longest, series.code, np.diff(edges))
            seeds = sample.keys[series.row] ^ code_hashes[series.code]
            keys = hash_integers(seeds.view(np.int64))
            arrival, start, stop = draw_pieces(edges, series.code, keys, deadlines, self.candidates)
            code, slot = np.nonzero(arrival < np.inf)
            spans = list(
                map(slice, start[code, slot].tolist(), stop[code, slot].tolist(), strict=True)
            )
            for alphabet in set(self.alphabets):
                text = search.spelt(words[alphabet].symbols)
                columns = {
                    "code": codes.gather(code),
                    "arrival": arrival[code, slot],
                    "alphabet": alphabet,
                    "shapelet": [text[span] for span in spans],
                }
                pieces.append(pl.DataFrame(columns, _PIECES))
        counts = pl.DataFrame({"code": codes, "rows": rows, "longest": longest})
        return _DrawnPieces(counts, pl.concat(pieces))

    def _merge_pieces(self, parts: list[_DrawnPieces]) -> _DrawnPieces:
        codes = pl.concat(part.codes for part in parts)
        codes = codes.group_by("code").agg(pl.col("rows").sum(), pl.col("longest").max())
        is_early = pl.col("arrival").rank("ordinal").over("code", "alphabet") <= self.candidates
        return _DrawnPieces(codes, pl.concat(part.pieces for part in parts).filter(is_early))

    # The third pass: the candidates' distances from every training word.

    def _best_shapelets(
        self, training: Training, state: State, candidates: pl.DataFrame
    ) -> pl.DataFrame:
        sliding = self.method == "shapelet"
        candidates = search.with_histogram_ranges(candidates, sliding=sliding)
        counts = training.reduce(partial(self._count, state, candidates), partial(np.sum, axis=0))
        histograms, class_sizes = counts[:-1], counts[-1]
        strategy = self.strategy if sliding else "plain"
        return search.choose(candidates, histograms, class_sizes, strategy, self.shapelets)

    def _count(self, state: State, candidates: pl.DataFrame, sample: Sample) -> Array:
        """Bins by classes: the candidates' histograms end to end, and last the classes' sizes."""
        if self.rows_per_subject:
            sample = sample.at_most(self.rows_per_subject, self.seed)
        history = sample.history
        bins = candidates["stop"][-1] if len(candidates) else 0
        counts = np.zeros((bins + 1, 2), np.int64)
        counts[-1] = np.bincount(sample.labels, minlength=2)
        by_alphabet = self._for_kernel(candidates, history)
        for series in self.series(history, state["codes"]["code"], most=_VALUES_PER_SEARCH):
            words = self._words(series, history, state)
            labels = sample.labels[series.row]
            for alphabet, (shapelets, table) in by_alphabet.items():
                starts = np.array(table["start"])
                count_distances(words[alphabet], labels, shapelets, starts, counts)
        return counts
