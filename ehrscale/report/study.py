"""The page of a study."""

from collections.abc import Iterator

import polars as pl

from ehrscale.evaluation.metrics import AT_A_THRESHOLD, TITLES, title
from ehrscale.pipeline.summary import Summary, with_interval
from ehrscale.report import figures, population
from ehrscale.report.content import Bar, Card, Item, Page, ReportTable
from ehrscale.report.disclosure import HIDDEN, Disclosure
from ehrscale.report.headline import outcome_in_words
from ehrscale.report.performance import (
    alerts,
    rests_on_small_cell,
    shortcuts,
    without_counted_metrics,
)
from ehrscale.store.manifest import StudyResult
from ehrscale.store.parts import Parts
from ehrscale.studies.results import StudyResults, Tests, p_in_words

_CURVES, _PAIRS = 5, 45
_BESIDE = ("auroc", "auprc", "brier", "accuracy", "mae", "r2")


def study_page(parts: Parts, study: StudyResults, rules: Disclosure) -> Page:
    page, record, ranked = Page(), study.record, study.ranked()
    repeats = f", repeated {record.repeats} times" * (record.repeats > 1)
    if not record.spec.get("across") and len(record.datasets) == 1:
        page.lead = f"The outcome is {outcome_in_words(parts, study.manifest)}. "
    page.lead += (
        f"Each candidate was tested in {record.folds} folds{repeats}, and learned everything anew "
        f"in each. Folds were grouped by {record.group_by or 'subject'}, so none was on both sides."
    )
    # With repeated rows, a code of two subjects can decide the label.
    counts = [own for dataset in record.datasets for own in dataset.cohort.splits.values()]
    page.warnings = list(study.warnings(name_columns=all(n.rows == n.subjects for n in counts)))
    if all(rules.has_enough(study.predictions(r[0].candidate, n)) for n, r in ranked.items()):
        _add_results(page, study, rules)
    else:
        page.lead += " The subjects, or those with one of the outcomes, are too few to show more."
    page.sections["Who was studied"] = []
    cohorts = [dataset.cohort for dataset in record.datasets]
    for dataset in record.datasets:
        name = "Selection" + f": {dataset.name}" * bool(dataset.name)
        selection = population.attrition(dataset.cohort, rules, name, cohorts)
        page.sections["Who was studied"].append(selection)
        if dataset.rows < dataset.cohort.rows:
            used = rules.beside(dataset.rows, [own.rows for own in cohorts])
            text = (
                f"Of these predictions, {used} were in the folds. The others are held out, or have "
                "no label, or would have put a group on both sides."
            )
            page.sections["Who was studied"].append(Item(text=text))
    events, cohort = record.datasets[0].events, record.datasets[0].cohort
    if len(record.datasets) == 1:
        rows = population.described_rows(parts, events, cohort)
        traits = population.traits(rows, cohort, [r.candidate for r in record.results], rules)
        page.sections["Who was studied"] += population.baseline(rows, traits, rules)
    return page


def _add_results(page: Page, study: StudyResults, rules: Disclosure) -> None:
    metric, ranked, tests = study.record.metric, study.ranked(), study.tests()
    if tests.test:
        best, *others = tests.ranks
        worse = sum(tests.differ(best, other) for other in others)
        page.lead += (
            f" “{best}” has the best mean rank by {TITLES[metric]} "
            f"over {tests.blocks} {tests.over}. "
        )
        page.lead += (
            f"At the 5% level it beats {worse} of the other candidates."
            if worse
            else "At the 5% level it cannot be told apart from any other ranked candidate."
        )
    for result in (r for r in study.record.results if r.is_partial):
        rows = study.predictions(result.candidate, result.dataset)
        if metric not in AT_A_THRESHOLD and rules.has_enough(rows):
            difference = with_interval(result.evaluation.model_dump(), "behind_best")
            page.lead += (
                f" “{result.candidate}” covers only some rows, and takes no rank. In those, its "
                f"{TITLES[metric]} less that of the best is {difference}."
            )
    whole = [result for results in ranked.values() for result in results if not result.is_partial]
    for result in whole[:3] if len(ranked) == 1 else ():
        value, _, ends = _in_words(_shown(study, result, rules), metric).partition(" ")
        page.cards.append(Card(value, result.candidate, f"{TITLES[metric]} {ends}"))
    page.sections = {
        "Which predicts best": [i for n, r in ranked.items() for i in _results(study, n, r, rules)],
        "What else predicts": [
            shortcuts(dataset.shortcuts, f"Means over the folds. {dataset.name}")
            for dataset in study.record.datasets
            if dataset.shortcuts
        ],
        "Is the difference real": list(_tests(tests)),
    }


def _results(
    study: StudyResults, dataset: str, results: list[StudyResult], rules: Disclosure
) -> Iterator[Item]:
    metric = study.record.metric
    results = [
        r
        for r in results
        if not r.is_partial or rules.has_enough(study.predictions(r.candidate, dataset))
    ]
    others = [name for name in _BESIDE if name != metric and name in results[0].evaluation.metrics]
    rows: list[list[str | Bar]] = []
    shown = {result.candidate: _shown(study, result, rules) for result in results}
    # A difference from the best would give a hidden value back.
    has_hidden = any(metric not in found["metrics"] for found in shown.values())
    for place, (candidate, found) in enumerate(shown.items()):
        behind = HIDDEN if has_hidden else with_interval(found, "behind_best")
        plain = [_in_words(found | {"intervals": {}}, name) for name in others[:2]]
        rows.append([candidate, _in_words(found, metric), behind if place else "", *plain])
    header = ["Candidate", title(metric), "Against the best", *map(title, others[:2])]
    ends = {
        result.candidate: (value, *result.evaluation.intervals.get(metric, (value, value)))
        for result in results
        if (value := shown[result.candidate]["metrics"].get(metric)) is not None
    }
    text = "Means over the folds, with 95% intervals from resampling subjects."
    yield Item(
        dataset,
        text,
        ReportTable(header, rows),
        (figures.intervals(ends, title(metric)),) if ends else (),
    )
    if counts := {r.candidate: r.evaluation.alerts for r in results if r.evaluation.alerts}:
        first = next(r.candidate for r in study.record.results if r.dataset == dataset)
        yield alerts(counts, rules, f"“{first}”")
    curves = {}
    for result in results[:_CURVES] if "brier" in results[0].evaluation.metrics else ():
        own = study.predictions(result.candidate, dataset).filter(repeat=0)
        if rules.has_enough(own):
            are_risks = result.evaluation.metrics["brier"] is not None
            curves[result.candidate] = figures.Curve.of(own, own["score"].to_numpy(), are_risks)
    if curves and len(study.ranked()) == 1:
        text = "The leading candidates, with the folds of the first repeat pooled."
        yield Item("Curves", text, figures=figures.performance(curves, rules.least))


def _shown(study: StudyResults, result: StudyResult, rules: Disclosure) -> Summary:
    """Its evaluation, less the metrics from which a small count could be worked out."""
    found = result.evaluation.model_dump()
    rows = study.predictions(result.candidate, result.dataset).filter(repeat=0)
    classes = rows["label"].unique().sort().to_list() if rows["label"].dtype == pl.String else []
    if classes and rows["score"].dtype != pl.Array(pl.Float32, len(classes)):
        is_small = True  # Some fold never saw a class, which is therefore rare.
    else:
        scores, thresholds = rows["score"].to_numpy(), rows["threshold"].to_numpy()
        is_small = rests_on_small_cell(rows, scores, thresholds, classes, rules)
    return without_counted_metrics(found) if is_small else found


def _in_words(shown: Summary, metric: str) -> str:
    return with_interval(shown, metric) if metric in shown["metrics"] else HIDDEN


def _tests(tests: Tests) -> Iterator[Item]:
    if not tests.test:
        return
    text = f"{tests.test} test over {tests.blocks} {tests.over}: {p_in_words(tests.p)}. "
    text += "Rank 1 is best, and a bar joins candidates that cannot be told apart at the 5% level."
    if tests.over == "folds":
        text += " The test allows for the training rows that folds share."
    yield Item("Mean ranks", text, figures=(figures.rank_diagram(tests),))
    if tests.correction:
        pairs = sorted(tests.pairs.items(), key=lambda item: item[1])[:_PAIRS]
        rows: list[list[str | Bar]] = [
            [*sorted(pair, key=tests.ranks.__getitem__), p_in_words(p)] for pair, p in pairs
        ]
        text = f"Corrected for the number of pairs by the method of {tests.correction}."
        yield Item("Pairs", text, ReportTable(["Ranks higher", "Ranks lower", ""], rows, (0, 1)))
    if tests.anova is not None:
        rows = [
            [effect, f"F({df}, {error_df}) = {f:.2f}", p_in_words(p)]
            for effect, f, df, error_df, p in tests.anova.drop_nulls().rows()
        ]
        yield Item("Repeated-measures ANOVA", table=ReportTable(["Factor", "", ""], rows))
