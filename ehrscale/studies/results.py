"""A stored study: its table, its folds and its tests, as data and in words."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from ehrscale.core.errors import SpecError, StoreError, unknown_name_message
from ehrscale.evaluation.metrics import as_higher_is_better
from ehrscale.evaluation.titles import TITLES
from ehrscale.pipeline.summary import alerts_in_words, as_text, shortcuts_in_words, with_interval
from ehrscale.query.zones import mark_utc
from ehrscale.store.manifest import AnyManifest, StudyManifest
from ehrscale.store.parts import Parts
from ehrscale.store.results import Dataset, StudyResult
from ehrscale.studies.significance import Tests, run_tests


class StudyResults:
    """The results of a study, from `ehrscale.compare` or `Store.study`. Print it for a summary.

    Attributes:
        manifest: The study's version.
        record: Its design, data sets and results, as they are stored.
    """

    def __init__(self, parts: Parts, manifest: AnyManifest) -> None:
        if not isinstance(manifest, StudyManifest):
            raise StoreError(f"{manifest.reference} is no study. `ehrscale compare` makes one.")
        self.manifest = manifest
        self.record = manifest.study
        self._parts = parts

    def __repr__(self) -> str:
        return as_text([("version", self.manifest.reference), *self.lines()])

    def table(self) -> pl.DataFrame:
        """Tabulate each candidate's means over the folds.

        Returns:
            A row for each `dataset` and `candidate`, comparators included. It has the level of
            each factor, each metric with the ends of its 95% interval (`auroc`, `auroc_low`,
            `auroc_high`), `behind_best` (its difference from the best candidate) likewise, and
            facts such as the number of `columns`.
        """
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
        """Read each fold's metrics.

        Returns:
            A row for each `dataset`, `candidate`, `repeat` and `fold`, with its number of `rows`
            and a column for each metric, which is null where it is undefined.
        """
        return self._parts.read_frame(self.record.scores)

    def predictions(self, candidate: str, dataset: str = "") -> pl.DataFrame:
        """Read each row's score from the fold that held it out.

        Args:
            candidate: As `table` names it.
            dataset: As `table` names it. Leave it out if the study has no `across`.

        Returns:
            Each row once for each `repeat`, with its `label`, `score` and `fold`, and the
            `threshold` of that fold's model. For class labels, a score has a value for each class.

        Raises:
            SpecError: If the study has no such candidate or data set.
        """
        datasets = self._dataset_names()
        if dataset not in datasets:
            raise SpecError(unknown_name_message("dataset", dataset, datasets))
        results = {
            result.candidate: result for result in self.record.results if result.dataset == dataset
        }
        if candidate not in results:
            raise SpecError(unknown_name_message("candidate", candidate, results))
        tables = []
        for position, part in enumerate(results[candidate].predictions):
            repeat, fold = divmod(position, self.record.folds)
            rows = self._parts.read_frame(part).drop("is_risk")
            tables.append(rows.with_columns(repeat=repeat, fold=fold))
        return mark_utc(pl.concat(tables), self.manifest.as_pipeline())

    def tests(self, metric: str | None = None) -> Tests:
        """Test whether the candidates differ.

        Args:
            metric: Any metric of `folds`. By default it is the study's own.

        Returns:
            The ranks, the overall test, each pair's p and the ANOVA.

        Raises:
            SpecError: If the study's labels have no such metric.
        """
        metric = metric or self.record.metric
        folds = self.folds()
        metrics = [name for name in TITLES if name in folds]
        if metric not in metrics:
            raise SpecError(unknown_name_message("metric", metric, metrics))
        return run_tests(self.record, folds, metric)

    def summary(self) -> dict[str, Any]:
        """Gather the results as plain data, as `ehrscale compare --json` prints them.

        Returns:
            `name`, `version`, `warnings`, `shortcuts`, `results` (the rows of `table`) and `tests`.
        """
        tests = self.tests()
        pairs = [{"a": a, "b": b, "p": p} for (a, b), p in tests.pairs.items()]
        anova = None if tests.anova is None else tests.anova.to_dicts()
        return {
            "name": self.manifest.name,
            "version": self.manifest.version,
            "warnings": list(self.warnings()),
            "shortcuts": {dataset.name: _shortcuts(dataset) for dataset in self.record.datasets},
            "results": self.table().to_dicts(),
            "tests": vars(tests) | {"pairs": pairs, "anova": anova},
        }

    def ranked(self) -> dict[str, list[StudyResult]]:
        """Order the results by the study's metric.

        Returns:
            By data set, best first. Comparators that some rows lack come last.
        """
        metric = self.record.metric
        means = self.table()[metric].cast(pl.Float64).to_numpy()
        quality = pl.Series(as_higher_is_better(metric, means)).fill_nan(None)
        order = quality.arg_sort(descending=True, nulls_last=True)
        results = [self.record.results[i] for i in order]
        results.sort(key=lambda result: result.is_partial)
        return {
            dataset: [result for result in results if result.dataset == dataset]
            for dataset in self._dataset_names()
        }

    def leaking_columns(self) -> dict[str, float]:
        """List the columns that nearly decide the label in the first fold's training rows.

        Returns:
            The AUROC that each has alone, by name.
        """
        areas: dict[str, float] = {}
        for result in self.record.results:
            areas |= result.evaluation.giveaways
        return areas

    def warnings(self, *, name_columns: bool = True) -> Iterator[str]:
        """Say what a reader must know before they trust the comparison.

        Args:
            name_columns: Name the columns that may leak. Turn it off for a page that must not
                show rare codes.

        Yields:
            Whole sentences: on leakage, unlike cohorts, undefined folds and partial comparators.
        """
        for name, area in self.leaking_columns().items():
            what = name if name_columns else "A feature"
            yield f"{what} alone gives an AUROC of {area:.3f}. Was it known in time?"
        grid_varies_cohort = len(self.record.datasets) > len(self._dataset_names())
        if grid_varies_cohort:
            yield (
                "The candidates have different cohorts, so a difference may lie in who was tested, "
                "and one may learn from another's held-out subjects. Put cohorts under `across`."
            )
        yield from self._undefined_fold_warnings()
        partial = [result.candidate for result in self.record.results if result.is_partial]
        for name in dict.fromkeys(partial):
            yield (
                f"Only some rows have {name}, so it takes no rank. Its difference is from the best "
                "candidate on those same rows."
            )

    def lines(self) -> Iterator[tuple[str, str]]:
        """Put the results into words.

        Yields:
            A heading and its text. An empty heading continues the one above.
        """
        yield from self._design_lines()
        yield from self._result_lines()
        for dataset in self.record.datasets:
            if dataset.shortcuts:
                words = shortcuts_in_words(_shortcuts(dataset))
                yield "alone", _after_name(dataset.name, words)
        yield from _test_lines(self.tests())
        for warning in self.warnings():
            yield "warning", warning

    def _dataset_names(self) -> list[str]:
        """The combinations of `across`. If `grid` varies the cohort, each has several cohorts."""
        return list(dict.fromkeys(result.dataset for result in self.record.results))

    def _undefined_fold_warnings(self) -> Iterator[str]:
        metric = self.record.metric
        total = self.record.folds * self.record.repeats
        counts = (
            self.folds()
            .group_by("dataset", "candidate", maintain_order=True)
            .agg(undefined=pl.col(metric).null_count())
        )
        for dataset, candidate, undefined in counts.filter(pl.col("undefined") > 0).rows():
            name = ", ".join(filter(None, [dataset, candidate]))
            yield (
                f"{TITLES[metric]} is undefined in {undefined} of the {total} folds of {name}, as "
                "when a fold has one outcome. The mean leaves them out. Use fewer folds."
            )

    def _design_lines(self) -> Iterator[tuple[str, str]]:
        record = self.record
        folds = f"{record.folds} stratified folds"
        if record.repeats > 1:
            folds += f", {record.repeats} times"
        size = f"{sum(dataset.rows for dataset in record.datasets):,} rows"
        if len(record.datasets) > 1:
            size += f" in {len(record.datasets)} cohorts"
        yield "study", f"{folds}, grouped by {record.group_by or 'subject'}, over {size}"
        left_out = sum(dataset.left_out for dataset in record.datasets)
        if left_out:
            yield "", f"{left_out:,} rows are left out, whose subject or group is in another fold"

    def _result_lines(self) -> Iterator[tuple[str, str]]:
        metric = self.record.metric
        width = max(len(result.candidate) for result in self.record.results)
        for dataset, results in self.ranked().items():
            heading = f"{TITLES[metric]}, mean over folds (95% interval)"
            yield "results", _after_name(dataset, heading)
            for place, result in enumerate(results):
                evaluation = result.evaluation.model_dump()
                text = with_interval(evaluation, metric)
                if place > 0:
                    text += f"  against the best: {with_interval(evaluation, 'behind_best')}"
                if result.is_partial:
                    text += f" on its {result.evaluation.rows:,} rows"
                yield "", f"{result.candidate:<{width}}  {text}"
                if evaluation["alerts"]:
                    yield "", f"{'':<{width}}  {alerts_in_words(evaluation['alerts'])}"


def p_in_words(p: float) -> str:
    """Write a p value as a paper would.

    Args:
        p: From 0 to 1.

    Returns:
        Text such as `p = 0.021` or `p < 0.001`.
    """
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def _shortcuts(dataset: Dataset) -> dict[str, Any]:
    return {name: evaluation.model_dump() for name, evaluation in dataset.shortcuts.items()}


def _after_name(dataset: str, text: str) -> str:
    return f"{dataset}: {text}" if dataset else text


def _test_lines(tests: Tests) -> Iterator[tuple[str, str]]:
    if tests.p is None:
        return
    yield "tests", f"{tests.test} over {tests.blocks} {tests.over}: {p_in_words(tests.p)}"
    if tests.correction:  # Only three or more candidates are ranked, and compared in pairs.
        ranks = "; ".join(f"{name} {rank:.2f}" for name, rank in tests.ranks.items())
        yield "", f"mean ranks: {ranks}"
        best, *others = tests.ranks
        worse = "; ".join(name for name in others if tests.differ(best, name)) or "none"
        yield "", f"worse than {best} at 0.05, by {tests.correction}: {worse}"
    if tests.anova is not None:
        for effect, f, df, error_df, p in tests.anova.drop_nulls().rows():
            yield "", f"ANOVA, {effect}: F({df}, {error_df}) = {f:.2f}, {p_in_words(p)}"
