"""The page of a study."""

from collections.abc import Iterator

from ehrscale.evaluation.titles import THRESHOLD_METRICS, TITLES
from ehrscale.pipeline.summary import with_interval
from ehrscale.report import population
from ehrscale.report.candidates import candidate_cards, candidate_items
from ehrscale.report.content import Item, Page
from ehrscale.report.disclosure import Disclosure
from ehrscale.report.headline import outcome_in_words
from ehrscale.report.performance import shortcuts_item
from ehrscale.report.sample import sample_rows
from ehrscale.report.significance import significance_items
from ehrscale.report.traits import traits_of
from ehrscale.store.parts import Parts
from ehrscale.store.results import StudyRecord
from ehrscale.studies.results import StudyResults
from ehrscale.studies.significance import Tests


def study_page(parts: Parts, study: StudyResults, disclosure: Disclosure) -> Page:
    """Describe a study: which candidate predicts best, whether that is chance, and in whom.

    Args:
        parts: Reads the study's data.
        study: Its stored results.
        disclosure: What the page may show.

    Returns:
        The page, but for its last section on how it was made.
    """
    # Where subjects have several rows, a code that only two of them have can decide the label.
    # A warning must not name such a code.
    has_one_row_each = all(
        counts.rows == counts.subjects
        for dataset in study.record.datasets
        for counts in dataset.cohort.splits.values()
    )
    page = Page(
        lead=_design_in_words(parts, study),
        warnings=list(study.warnings(name_columns=has_one_row_each)),
    )
    if _has_enough_subjects(study, disclosure):
        tests = study.tests()
        page.lead += _winner_in_words(tests)
        page.lead += _partial_comparators_in_words(study, disclosure)
        page.cards = candidate_cards(study, disclosure)
        page.sections = {
            "Which predicts best": list(candidate_items(study, disclosure)),
            "What else predicts": [
                shortcuts_item(dataset.shortcuts, f"Means over the folds. {dataset.name}")
                for dataset in study.record.datasets
                if dataset.shortcuts
            ],
            "Is the difference real": list(significance_items(tests)),
        }
    else:
        page.lead += " The subjects, or those with one of the outcomes, are too few to show more."
    page.sections["Who was studied"] = list(_population_items(parts, study.record, disclosure))
    return page


def _has_enough_subjects(study: StudyResults, disclosure: Disclosure) -> bool:
    return all(
        disclosure.has_enough(study.predictions(results[0].candidate, dataset))
        for dataset, results in study.ranked().items()
    )


def _design_in_words(parts: Parts, study: StudyResults) -> str:
    record = study.record
    text = ""
    if not record.spec.get("across") and len(record.datasets) == 1:
        text = f"The outcome is {outcome_in_words(parts, study.manifest.as_pipeline())}. "
    repeats = f", repeated {record.repeats} times" if record.repeats > 1 else ""
    return text + (
        f"Each candidate was tested in {record.folds} folds{repeats}, and learned everything anew "
        f"in each. Folds were grouped by {record.group_by or 'subject'}, so none was on both sides."
    )


def _winner_in_words(tests: Tests) -> str:
    if not tests.test:
        return ""
    best, *others = tests.ranks
    beaten = sum(tests.differ(best, other) for other in others)
    if beaten:
        verdict = f"it beats {beaten} of the other candidates"
    else:
        verdict = "it cannot be told apart from any other ranked candidate"
    return (
        f" “{best}” has the best mean rank by {TITLES[tests.metric]} "
        f"over {tests.blocks} {tests.over}. At the 5% level {verdict}."
    )


def _partial_comparators_in_words(study: StudyResults, disclosure: Disclosure) -> str:
    """Set each comparator that only some rows have against the best candidate, in those rows."""
    metric = study.record.metric
    if metric in THRESHOLD_METRICS:
        return ""  # The difference could reveal a metric that the table hides.
    text = ""
    for result in study.record.results:
        if not result.is_partial:
            continue
        if disclosure.has_enough(study.predictions(result.candidate, result.dataset)):
            difference = with_interval(result.evaluation.model_dump(), "behind_best")
            text += (
                f" “{result.candidate}” covers only some rows, and takes no rank. In those, its "
                f"{TITLES[metric]} less that of the best is {difference}."
            )
    return text


def _population_items(parts: Parts, record: StudyRecord, disclosure: Disclosure) -> Iterator[Item]:
    cohorts = [dataset.cohort for dataset in record.datasets]
    for dataset in record.datasets:
        title = f"Selection: {dataset.name}" if dataset.name else "Selection"
        yield population.attrition_item(dataset.cohort, disclosure, title, cohorts)
        if dataset.rows < dataset.cohort.rows:
            in_folds = disclosure.count_beside(dataset.rows, [cohort.rows for cohort in cohorts])
            text = (
                f"Of these predictions, {in_folds} were in the folds. The others are held out, or "
                "have no label, or would have put a group on both sides."
            )
            yield Item(text=text)
    if len(record.datasets) == 1:
        (dataset,) = record.datasets
        sample = sample_rows(parts, dataset.events, dataset.cohort)
        # A study's comparators are among its candidates.
        candidates = [result.candidate for result in record.results]
        traits = traits_of(sample, dataset.cohort, candidates, disclosure)
        yield from population.baseline_items(sample, traits, disclosure)
