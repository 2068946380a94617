"""A summary as lines for a terminal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ehrscale.core.attrition_table import attrition_lines
from ehrscale.core.errors import printable
from ehrscale.core.terms import has_risk_labels
from ehrscale.evaluation.doubts import doubts
from ehrscale.evaluation.titles import RISK_METRICS, THRESHOLD_METRICS, TITLES
from ehrscale.pipeline.summary.data import Summary
from ehrscale.pipeline.summary.phrases import (
    alerts_in_words,
    counted,
    facts_in_words,
    shortcuts_in_words,
    with_interval,
)
from ehrscale.store.results import Evaluation

# A heading and its text. An empty heading continues the one above.
Line = tuple[str, str]

_MAX_NAMES = 20
_MAX_ABSENT_CODES = 5
_MAX_CLASSES = 10
_STOPPED_ON = {
    "tuning": "stopped on the tuning split",
    "drawn": "stopped on subjects drawn from training",
    None: "no early stopping",
}
# By a table's `day_first` or its `decimal`.
_TEXT_FORMATS = {
    True: "dates with the day first",
    False: "dates with the month first",
    ".": "numbers with a decimal point",
    ",": "numbers with a decimal comma",
}


def summary_lines(summary: Summary) -> Iterator[Line]:
    """Word a summary, step by step.

    Args:
        summary: What `summarise` returns.

    Yields:
        Lines for `as_text`, from the events to the held-out metrics.
    """
    yield from _event_lines(summary["events"])
    if summary["cohort"]:
        yield from _cohort_lines(summary["cohort"])
    if summary["features"]:
        yield from _feature_lines(summary["features"])
    if summary["fitted"]:
        yield from _fitted_lines(summary)
    if summary["model"]:
        yield from _model_lines(summary["model"])
    if summary["held_out"]:
        yield from _held_out_lines(summary["held_out"], summary["model"]["threshold"])


def as_text(lines: Iterable[Line]) -> str:
    """Lay out lines in two columns.

    Args:
        lines: Their headings must have under ten characters.

    Returns:
        Text that is safe for a terminal, with no line end after the last line.
    """
    return "\n".join(f"{heading:<10}{printable(text)}" for heading, text in lines)


def _event_lines(events: Summary) -> Iterator[Line]:
    yield "events", _row_balance(events)
    sizes = [
        counted(events["subjects"], "subject"),
        counted(events["codes"], "code"),
        counted(events["numeric_values"], "numeric value"),
        counted(events["text_values"], "text value"),
        counted(events["partitions"], "partition"),
    ]
    yield "", ", ".join(sizes)
    yield from _left_out_lines(events["left_out"])
    if dates := events["date_columns"]:
        yield (
            "",
            f"read as dates, which count from the day's end (births aside): {', '.join(dates)}",
        )
    if count := events["codes_with_partial_dates"]:
        yield "", f"codes with a month or a year for a time, which count from its end: {count:,}"
    yield from _text_format_lines(events)
    if absent := events["absent_tables"]:
        yield "", f"tables not found: {', '.join(absent)}"
    if unused := events["unused_files"]:
        yield "", f"files not used: {_first_names(unused)}"
    if encodings := events["encodings"]:
        yield "", f"not UTF-8, so read as {', '.join(encodings)}; `encoding` names another"
    if count := events["repeats_kept"]:
        yield "", f"{count:,} rows are in more than one file, and are kept"
    if count := events["before_birth"]:
        yield "", f"events long before their subject's birth, which no row sees: {count:,}"
    if count := events["idle_deletions"]:
        yield "", f"deletions whose key matches no earlier event: {count:,}; see `key`"
    if count := events["codes_with_mixed_units"]:
        yield "", f"codes in several units, whose values are refused: {count:,}; see `unit`"


def _row_balance(events: Summary) -> str:
    """Account for every row of the source files, as an equation."""
    noun = "synthetic rows" if events["format"] == "synthetic" else "rows"
    read = f"{events['source_rows']:,} {noun} in"
    if events["extra_events"]:
        read += f" + {events['extra_events']:,} further events in them"
    left_out = sum(events["left_out"].values())
    return (
        f"{read} = {events['stored']:,} stored + {events['set_aside']:,} set aside"
        f" + {left_out:,} left out"
    )


def _left_out_lines(left_out: Mapping[str, int]) -> Iterator[Line]:
    if left_out:
        by_rule = ", ".join(f"{rule}: {count:,}" for rule, count in sorted(left_out.items()))
        yield "", f"left out by rule: {by_rule}"


def _text_format_lines(step: Summary) -> Iterator[Line]:
    """Say how dates and numbers were read, for the events or for the cohort."""
    tables_by_format: dict[bool | str, list[str]] = {}
    for table, text_format in [*step["day_first"].items(), *step["decimal"].items()]:
        tables_by_format.setdefault(text_format, []).append(table)
    for text_format, tables in tables_by_format.items():
        yield "", f"read as {_TEXT_FORMATS[text_format]}: {_first_names(tables)}"


def _first_names(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MAX_NAMES])
    if len(names) > _MAX_NAMES:
        text += f", and {len(names) - _MAX_NAMES:,} more (--json lists all)"
    return text


def _cohort_lines(cohort: Summary) -> Iterator[Line]:
    splits = cohort["splits"]
    labelled = sum(counts["labelled"] for counts in splits.values())
    if has_risk_labels(cohort["label_type"]):
        positives = sum(counts["positives"] for counts in splits.values())
        labels = f"{positives:,} positive ({positives / max(labelled, 1):.1%})"
    else:
        labels = f"{cohort['label_type'] or 'no'} labels"
    yield "cohort", f"{cohort['rows']:,} rows of {cohort['subjects']:,} subjects, {labels}"

    steps = attrition_lines(cohort["attrition"]) if cohort["attrition"] else []
    if len(steps) > 1:
        for step in steps:
            yield "", step
    sizes = ", ".join(f"{split} {counts['rows']:,}" for split, counts in splits.items())
    yield "", f"{sizes} ({_origin_of_splits(cohort)})"
    if 0 < labelled < cohort["rows"]:
        yield "", f"rows with no label, which are not learned from: {cohort['rows'] - labelled:,}"
    if count := cohort["rows_without_events"]:
        yield "", f"rows of subjects with no events: {count:,}"
    if count := cohort["subjects_without_rows"]:
        yield "", f"subjects with events but no row: {count:,}"
    yield from _left_out_lines(cohort["left_out"])
    yield from _text_format_lines(cohort)


def _origin_of_splits(cohort: Summary) -> str:
    drawn = cohort["rows_with_drawn_splits"]
    if drawn == cohort["rows"]:
        return f"drawn by {cohort['group_by'] or 'subject'}"
    if drawn:
        return f"as given, but drawn for {drawn:,} rows"
    return "as given"


def _feature_lines(blocks: Mapping[str, Summary]) -> Iterator[Line]:
    total = sum(block["columns"] for block in blocks.values())
    widths = ", ".join(f"{name} {block['columns']:,}" for name, block in blocks.items())
    yield "features", f"{counted(total, 'column')}: {widths}"
    for name, block in blocks.items():
        if block["facts"]:
            yield "", f"{name}: {facts_in_words(block['facts'])}"
    for name, block in blocks.items():
        if not block["columns"]:
            yield "", f"'{name}' has no columns, because {_why_no_columns(block)}"


def _why_no_columns(block: Summary) -> str:
    if "frequent_patterns" in block["facts"]:
        return "no pattern was kept. Lower `support`, or for `patterns` ease `selection`"
    return "no training row sees anything for it"


def _fitted_lines(summary: Summary) -> Iterator[Line]:
    """Say how well another version's fit suits these events."""
    yield "fitted", f"by {summary['fitted']}, and applied with nothing refitted"
    for name, block in summary["features"].items():
        if absent := block["absent_codes"]:
            codes = ", ".join(absent[:_MAX_ABSENT_CODES])
            if len(absent) > _MAX_ABSENT_CODES:
                codes += ", ... (--json lists all)"
            share = f"{len(absent):,} of the {block['codes']:,}"
            yield "", f"{share} codes of '{name}' are absent: {codes}"
        if count := block["unfilled_columns"]:
            columns = f"columns of '{name}' that training rows filled and no row here does"
            yield "", f"{columns}: {count:,}"
    splits = summary["cohort"]["splits"]
    if learned := splits["train"]["rows"] + splits["tuning"]["rows"]:
        yield "", f"{learned:,} rows have the id of a subject that it learned, so are not held out"
        yield "", "if those are other people, set `fitted: {version: ..., other_subjects: true}`"


def _model_lines(model: Summary) -> Iterator[Line]:
    text = f"{model['kind']} on {counted(model['columns'], 'column')}"
    if model["rounds"]:
        text += f", {model['rounds']:,} rounds, {_STOPPED_ON[model['stopped_on']]}"
    if model["calibrated"]:
        text += ", calibrated"
    yield "model", text
    for rule in model["rules"]:
        test = f"if {' and '.join(rule['conditions'])}" if rule["conditions"] else "otherwise"
        yield "", f"{test}: risk {rule['cases'] / rule['rows']:.0%} in {rule['rows']:,} rows"
    if model["tuned"]:
        settings = [
            f"{name} {value:.3g}" if isinstance(value, float) else f"{name} {value}"
            for name, value in model["tuned"].items()
        ]
        yield "", f"tuned: {', '.join(settings)}"


def _held_out_lines(held_out: Summary, threshold: float) -> Iterator[Line]:
    sizes = f"{held_out['rows']:,} rows"
    for name, count in list(held_out["class_counts"].items())[:_MAX_CLASSES]:
        sizes += f", {count:,} {name}"
    if "brier" in held_out["metrics"]:
        # Risks have too many metrics for one line.
        yield "held out", f"{_metrics_in_words(held_out, ['auroc', 'auprc'])}; {sizes}"
        without_intervals: Summary = held_out | {"intervals": {}}
        at_threshold = _metrics_in_words(without_intervals, THRESHOLD_METRICS)
        yield "", f"at a risk of {threshold:.3g}: {at_threshold}"
        yield "", _metrics_in_words(without_intervals, RISK_METRICS)
    else:
        yield "held out", f"{_metrics_in_words(held_out, held_out['metrics'])}; {sizes}"
    if held_out["facts"]:
        yield "", facts_in_words(held_out["facts"])
    if held_out["alerts"]:
        yield "", alerts_in_words(held_out["alerts"])
    for name, comparator in held_out["comparators"].items():
        yield from _comparator_lines(name, comparator)
    if held_out["shortcuts"]:
        yield "alone", shortcuts_in_words(held_out["shortcuts"])
    for doubt in doubts(Evaluation.model_validate(held_out)):
        yield "warning", doubt
    for name, auroc in held_out["giveaways"].items():
        yield "warning", f"{name} alone gives an AUROC of {auroc:.3f}. Was it known in time?"


def _comparator_lines(name: str, comparator: Summary) -> Iterator[Line]:
    auroc = _metrics_in_words(comparator, ["auroc"])
    gain = with_interval(comparator, "auroc_gain")
    yield "against", f"{name}: {auroc}; the model gains {gain} in {comparator['rows']:,} rows"
    if comparator["alerts"]:
        yield "", alerts_in_words(comparator["alerts"])


def _metrics_in_words(evaluation: Summary, metrics: Iterable[str]) -> str:
    return ", ".join(f"{TITLES[name]} {with_interval(evaluation, name)}" for name in metrics)
