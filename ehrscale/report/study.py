"""The page of a study."""

from collections.abc import Iterator

from ehrscale.evaluation.metrics import TITLES
from ehrscale.pipeline.summary import with_interval
from ehrscale.report import figures, population
from ehrscale.report.content import Bar, Card, Item, Page, Table
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.performance import alerts, title
from ehrscale.store.manifest import StudyResult
from ehrscale.store.parts import Parts
from ehrscale.studies.results import StudyResults, Tests, p_in_words

_CURVES, _PAIRS = 5, 45
_BESIDE = ("auroc", "auprc", "brier", "accuracy", "mae", "r2")


def study_page(parts: Parts, study: StudyResults, rules: Disclosure) -> Page:
    page, record, ranked = Page(), study.record, study.ranked()
    repeats = f", repeated {record.repeats} times" * (record.repeats > 1)
    page.lead = (
        f"Each candidate was tested in {record.folds} folds{repeats}, and learned everything anew "
        f"in each. No {record.group_by or 'subject'} was on both sides of a fold."
    )
    # With repeated rows, a code of two subjects can decide the label.
    counts = [own for dataset in record.datasets for own in dataset.cohort.splits.values()]
    page.warnings = list(study.warnings(name_columns=all(n.rows == n.subjects for n in counts)))
    if all(rules.has_enough(study.predictions(r[0].candidate, n)) for n, r in ranked.items()):
        _add_results(page, study, rules)
    else:
        page.lead += " The subjects, or those with one of the outcomes, are too few to show more."
    page.sections["Who was studied"] = []
    for dataset in record.datasets:
        name = "Selection" + f": {dataset.name}" * bool(dataset.name)
        page.sections["Who was studied"].append(population.attrition(dataset.cohort, rules, name))
    events, cohort = record.datasets[0].events, record.datasets[0].cohort
    if len(record.datasets) == 1:
        rows = population.described_rows(parts, events, cohort)
        traits = population.traits(rows, cohort, rules)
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
            else "At the 5% level it cannot be told apart from any other candidate."
        )
    whole = [result for results in ranked.values() for result in results if not result.is_partial]
    for result in whole[:3] if len(ranked) == 1 else ():
        value, _, ends = with_interval(result.evaluation.model_dump(), metric).partition(" ")
        page.cards.append(Card(value, result.candidate, f"{TITLES[metric]} {ends}"))
    page.sections = {
        "Which predicts best": [i for n, r in ranked.items() for i in _results(study, n, r, rules)],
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
    for place, result in enumerate(results):
        found = result.evaluation.model_dump()
        behind = with_interval(found, "behind_best") if place else ""
        plain = [with_interval(found | {"intervals": {}}, name) for name in others[:2]]
        rows.append([result.candidate, with_interval(found, metric), behind, *plain])
    header = ["Candidate", title(metric), "Against the best", *map(title, others[:2])]
    ends = {
        result.candidate: (value, *result.evaluation.intervals.get(metric, (value, value)))
        for result in results
        if (value := result.evaluation.metrics[metric]) is not None
    }
    text = "Means over the folds, with 95% intervals from resampling subjects."
    yield Item(
        dataset,
        text,
        Table(header, rows),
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
            curves[result.candidate] = own["label"].to_numpy(), own["score"].to_numpy(), are_risks
    if curves and len(study.ranked()) == 1:
        text = "The leading candidates, with the folds of the first repeat pooled."
        yield Item("Curves", text, figures=figures.performance(curves, rules.least))


def _tests(tests: Tests) -> Iterator[Item]:
    if not tests.test:
        return
    text = f"{tests.test} test over {tests.blocks} {tests.over}: {p_in_words(tests.p)}. "
    text += "Rank 1 is best, and a bar joins candidates that cannot be told apart at the 5% level."
    text += " Folds share training rows, so these p-values are optimistic." * (
        tests.over == "folds"
    )
    yield Item("Mean ranks", text, figures=(figures.rank_diagram(tests),))
    if tests.correction:
        pairs = sorted(tests.pairs.items(), key=lambda item: item[1])[:_PAIRS]
        rows: list[list[str | Bar]] = [
            [*sorted(pair, key=tests.ranks.__getitem__), p_in_words(p)] for pair, p in pairs
        ]
        text = f"Corrected for the number of pairs by the method of {tests.correction}."
        yield Item("Pairs", text, Table(["Ranks higher", "Ranks lower", ""], rows, (0, 1)))
    if tests.anova is not None:
        rows = [
            [effect, f"F({df}, {error_df}) = {f:.2f}", p_in_words(p)]
            for effect, f, df, error_df, p in tests.anova.drop_nulls().rows()
        ]
        yield Item("Repeated-measures ANOVA", table=Table(["Factor", "", ""], rows))
