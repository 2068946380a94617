"""A stored study: its table, its folds and its tests."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from ehrscale.core.errors import SpecError, StoreError, unknown
from ehrscale.evaluation import statistics
from ehrscale.evaluation.metrics import TITLES, goodness
from ehrscale.pipeline.summary import alerts_in_words, as_text, shortcuts_in_words, with_interval
from ehrscale.store.manifest import Manifest, StudyResult
from ehrscale.store.parts import Parts


@dataclass(frozen=True)
class Tests:
    """Blocks are the data sets if there are several, and otherwise the folds."""

    metric: str
    blocks: int
    over: str
    ranks: dict[str, float]  # Best first.
    test: str | None = None  # None with under two blocks or candidates.
    statistic: float | None = None
    p: float | None = None
    correction: str | None = None
    pairs: dict[tuple[str, str], float] = field(default_factory=dict)
    anova: pl.DataFrame | None = None

    def differ(self, a: str, b: str, level: float = 0.05) -> bool:
        return self.pairs.get((a, b), self.pairs.get((b, a), 1)) < level


class StudyResults:
    def __init__(self, parts: Parts, manifest: Manifest) -> None:
        if manifest.study is None:
            raise StoreError(f"{manifest.reference} is no study. `ehrscale compare` makes one.")
        self.manifest, self.record, self._parts = manifest, manifest.study, parts

    def __repr__(self) -> str:
        return as_text([("version", self.manifest.reference), *self.lines()])

    def table(self) -> pl.DataFrame:
        """Each candidate's means over the folds, with the ends of their 95% intervals."""
        rows = []
        for result in self.record.results:
            row: dict[str, Any] = {"dataset": result.dataset, "candidate": result.candidate}
            row |= {factor: result.levels.get(factor) for factor in self.record.factors}
            for name, value in result.evaluation.metrics.items():
                low, high = result.evaluation.intervals.get(name, (None, None))
                row |= {name: value, f"{name}_low": low, f"{name}_high": high}
            rows.append(row | result.facts)
        return pl.DataFrame(rows, infer_schema_length=None)

    def folds(self) -> pl.DataFrame:
        """Each fold's metrics."""
        return self._parts.read_frame(self.record.scores)

    def predictions(self, candidate: str, dataset: str = "") -> pl.DataFrame:
        """Each row's `score` from the fold that held it out, once for each repeat."""
        own = {r.candidate: r for r in self.record.results if r.dataset == dataset}
        if not own:
            raise SpecError(unknown("dataset", dataset, {r.dataset for r in self.record.results}))
        if candidate not in own:
            raise SpecError(unknown("candidate", candidate, own))
        return pl.concat(
            self._parts.read_frame(part)
            .drop("is_risk")
            .with_columns(repeat=number // self.record.folds, fold=number % self.record.folds)
            for number, part in enumerate(own[candidate].predictions)
        )

    def tests(self, metric: str | None = None) -> Tests:
        metric, folds = metric or self.record.metric, self.folds()
        if metric not in folds or metric not in TITLES:
            raise SpecError(unknown("metric", metric, [name for name in TITLES if name in folds]))
        unranked = [result.candidate for result in self.record.results if result.is_partial]
        folds = folds.filter(~pl.col("candidate").is_in(unranked))
        over = "data sets" if folds["dataset"].n_unique() > 1 else "folds"
        block = pl.col("dataset") if over == "data sets" else pl.format("{} {}", "repeat", "fold")
        long = folds.group_by(block.alias("block"), "candidate", maintain_order=True).agg(
            score=pl.col(metric).mean()
        )
        long = long.filter(pl.col("score").count().over("candidate") > 0)
        names = long["candidate"].unique(maintain_order=True).to_list()
        long = long.filter(pl.col("score").count().over("block") == len(names))
        if len(names) < 2 or (blocks := long["block"].n_unique()) < 2:
            return Tests(metric, 0, over, {})
        ordered = long.sort("block", pl.col("candidate").cast(pl.Enum(names)))
        scores = goodness(metric, ordered["score"].to_numpy().reshape(blocks, len(names)))
        ranks = statistics.mean_ranks(scores)
        by_rank = {names[i]: float(ranks[i]) for i in np.lexsort((-scores.mean(axis=0), ranks))}
        overlap = 1.0
        if over == "folds":
            test, correction = "Corrected t", "Holm" if len(names) > 2 else None
            statistic, pairs = statistics.corrected_t(scores, self.record.folds)
            p, overlap = min(pairs.values()), statistics.overlap_factor(blocks, self.record.folds)
        elif len(names) == 2:
            test, correction = "Wilcoxon", None
            statistic, p = statistics.wilcoxon(scores[:, 0] - scores[:, 1])
            pairs = {(0, 1): p}
        else:
            is_few = len(names) <= statistics.MOST_FOR_BERGMANN_HOMMEL
            test, correction = "Friedman", "Bergmann-Hommel" if is_few else "Holm"
            (statistic, p), pairs = statistics.friedman(scores), statistics.pairwise(ranks, blocks)
        named = {(names[i], names[j]): value for (i, j), value in pairs.items()}
        anova = self._anova(long, overlap)
        return Tests(metric, blocks, over, by_rank, test, statistic, p, correction, named, anova)

    def summary(self) -> dict[str, Any]:
        tests = self.tests()
        pairs = [{"a": a, "b": b, "p": p} for (a, b), p in tests.pairs.items()]
        anova = None if tests.anova is None else tests.anova.to_dicts()
        return {
            "name": self.manifest.name,
            "version": self.manifest.version,
            "warnings": list(self.warnings()),
            "shortcuts": {
                dataset.name: dataset.model_dump(include={"shortcuts"})["shortcuts"]
                for dataset in self.record.datasets
            },
            "results": self.table().to_dicts(),
            "tests": vars(tests) | {"pairs": pairs, "anova": anova},
        }

    def ranked(self) -> dict[str, list[StudyResult]]:
        """By data set, best first. Comparators that only some rows have come last."""
        table, metric = self.table(), self.record.metric
        merit = pl.Series(goodness(metric, table[metric].cast(pl.Float64).to_numpy())).fill_nan(
            None
        )
        order = merit.arg_sort(descending=True, nulls_last=True)
        results = sorted((self.record.results[i] for i in order), key=lambda r: r.is_partial)
        datasets = dict.fromkeys(result.dataset for result in self.record.results)
        return {name: [r for r in results if r.dataset == name] for name in datasets}

    def warnings(self, *, name_columns: bool = True) -> Iterator[str]:
        record, names = self.record, dict.fromkeys(r.dataset for r in self.record.results)
        for name, area in self.giveaways().items():
            what = name if name_columns else "A feature"
            yield f"{what} alone gives an AUROC of {area:.3f}. Was it known in time?"
        if len(record.datasets) > len(names):
            yield (
                "The candidates have different cohorts, so a difference may lie in who was tested, "
                "and one may learn from another's held-out subjects. Put cohorts under `across`."
            )
        lacking = (
            self.folds()
            .group_by("dataset", "candidate", maintain_order=True)
            .agg(lacking=pl.col(record.metric).null_count())
        )
        total = record.folds * record.repeats
        for dataset, candidate, count in lacking.filter(pl.col("lacking") > 0).rows():
            yield (
                f"{TITLES[record.metric]} is undefined in {count} of the {total} folds of "
                f"{', '.join(filter(None, [dataset, candidate]))}, as when a fold has one "
                "outcome. The mean leaves them out. Use fewer folds."
            )
        for name in dict.fromkeys(r.candidate for r in record.results if r.is_partial):
            yield (
                f"Only some rows have {name}, so it takes no rank. Its difference is from the best "
                "candidate on those same rows."
            )

    def giveaways(self) -> dict[str, float]:
        """Columns that nearly decide the label, by their own AUROC in one fold's training rows."""
        return {n: v for r in self.record.results for n, v in r.evaluation.giveaways.items()}

    def lines(self) -> Iterator[tuple[str, str]]:
        record, metric = self.record, self.record.metric
        repeats = f", {record.repeats} times" * (record.repeats > 1)
        rows = sum(dataset.rows for dataset in record.datasets)
        grouping = f"grouped by {record.group_by or 'subject'}"
        over = f"{rows:,} rows" + f" in {len(record.datasets)} cohorts" * (len(record.datasets) > 1)
        yield "study", f"{record.folds} stratified folds{repeats}, {grouping}, over {over}"
        if left_out := sum(dataset.left_out for dataset in record.datasets):
            yield "", f"{left_out:,} rows are left out, whose subject or group is in another fold"
        width = max(len(result.candidate) for result in record.results)
        for dataset, results in self.ranked().items():
            means = f"{TITLES[metric]}, mean over folds (95% interval)"
            yield "results", f"{dataset}: " * bool(dataset) + means
            for place, result in enumerate(results):
                found = result.evaluation.model_dump()
                behind = f"  against the best: {with_interval(found, 'behind_best')}" * bool(place)
                behind += f" on its {found['rows']:,} rows" * result.is_partial
                yield "", f"{result.candidate:<{width}}  {with_interval(found, metric)}{behind}"
                if found["alerts"]:
                    yield "", f"{'':<{width}}  {alerts_in_words(found['alerts'])}"
        for cohort in (cohort for cohort in record.datasets if cohort.shortcuts):
            words = shortcuts_in_words(cohort.model_dump(include={"shortcuts"})["shortcuts"])
            yield "alone", f"{cohort.name}: {words}" if cohort.name else words
        yield from _test_lines(self.tests())
        yield from (("warning", warning) for warning in self.warnings())

    def _anova(self, long: pl.DataFrame, overlap: float) -> pl.DataFrame | None:
        levels = pl.DataFrame(
            [{"candidate": r.candidate, **r.levels} for r in self.record.results if r.levels]
        )
        factors = [name for name in self.record.factors if levels[name].n_unique() > 1]
        table = long.join(levels.unique(), on="candidate") if factors else long.clear()
        if not factors or table["candidate"].n_unique() < levels["candidate"].n_unique():
            return None
        return statistics.repeated_measures(table, factors, overlap)


def p_in_words(p: float | None) -> str:
    return "p undefined" if p is None else "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def _test_lines(tests: Tests) -> Iterator[tuple[str, str]]:
    if not tests.test:
        return
    yield "tests", f"{tests.test} over {tests.blocks} {tests.over}: {p_in_words(tests.p)}"
    if tests.correction:
        yield "", "mean ranks: " + "; ".join(f"{n} {rank:.2f}" for n, rank in tests.ranks.items())
        best, *others = tests.ranks
        worse = "; ".join(name for name in others if tests.differ(best, name)) or "none"
        yield "", f"worse than {best} at 0.05, by {tests.correction}: {worse}"
    for effect, f, df, error_df, p in (
        [] if tests.anova is None else tests.anova.drop_nulls().rows()
    ):
        yield "", f"ANOVA, {effect}: F({df}, {error_df}) = {f:.2f}, {p_in_words(p)}"
