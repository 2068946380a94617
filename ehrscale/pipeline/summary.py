"""A version in a few lines for people, and as plain data for programs. No patient data."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ehrscale.cohorts.attrition import attrition_lines
from ehrscale.core.errors import printable
from ehrscale.core.spec import fingerprint
from ehrscale.evaluation.doubts import doubts
from ehrscale.evaluation.metrics import OF_RISKS, TITLES
from ehrscale.sources.mapping.units import mixed_units
from ehrscale.store.manifest import (
    CohortRecord,
    Evaluation,
    EventsRecord,
    Manifest,
    Reading,
    SourceFile,
    content_of,
)

Summary = dict[str, Any]

_STOPPED_ON = {
    "tuning": "stopped on the tuning split",
    "drawn": "stopped on subjects drawn from training",
    None: "no early stopping",
}


def summarise(manifest: Manifest) -> Summary:
    model, held_out = manifest.model, manifest.held_out
    return {
        "name": manifest.name,
        "version": manifest.version,
        "created": manifest.created.isoformat(timespec="seconds"),
        "events": _events(manifest.events) | {"format": manifest.spec["events"]["format"]},
        "cohort": manifest.cohort and _cohort(manifest.cohort),
        "features": {
            name: {
                "kind": block.spec["kind"],
                "columns": block.columns.rows,
                "codes": block.codes,
                "facts": block.facts,
                "absent_codes": block.absent_codes,
                "unfilled_columns": block.unfilled_columns,
            }
            for name, block in manifest.features.items()
        },
        "fitted": manifest.origin and manifest.origin.reference,
        "model": model
        and {
            "kind": model.spec["kind"],
            "columns": model.columns.rows,
            "rounds": model.rounds,
            "stopped_on": model.stopped_on,
            "threshold": model.threshold,
            "calibrated": model.calibration is not None,
            "tuned": model.tuned,
            "rules": [rule.model_dump() for rule in model.rules],
        },
        "is_study": manifest.study is not None,
        "held_out": held_out and held_out.model_dump(),
    }


def summary_lines(summary: Summary) -> Iterator[tuple[str, str]]:
    """Headings and their texts. An empty heading continues the one above."""
    yield from _event_lines(summary["events"])
    if summary["cohort"]:
        yield from _cohort_lines(summary["cohort"])
    if blocks := summary["features"]:
        total = sum(block["columns"] for block in blocks.values())
        each = ", ".join(f"{name} {block['columns']:,}" for name, block in blocks.items())
        yield "features", f"{counted(total, 'column')}: {each}"
        yield from (
            ("", f"{n}: {facts_in_words(b['facts'])}") for n, b in blocks.items() if b["facts"]
        )
        for name in (name for name, block in blocks.items() if not block["columns"]):
            why = "no training row sees anything for it"
            if "frequent_patterns" in blocks[name]["facts"]:
                why = "no pattern was kept. Lower `support`, or for `patterns` ease `selection`"
            yield "", f"'{name}' has no columns, because {why}"
    if summary["fitted"]:
        yield from _fitted_lines(summary)
    if model := summary["model"]:
        yield from _model_lines(model)
    if held_out := summary["held_out"]:
        yield from _held_out_lines(held_out, summary["model"]["threshold"])


def _model_lines(model: Summary) -> Iterator[tuple[str, str]]:
    rounds = f", {model['rounds']:,} rounds, {_STOPPED_ON[model['stopped_on']]}" * bool(
        model["rounds"]
    )
    calibration = ", calibrated" * model["calibrated"]
    yield "model", f"{model['kind']} on {counted(model['columns'], 'column')}{rounds}{calibration}"
    for rule in model["rules"]:
        test = f"if {' and '.join(rule['conditions'])}" if rule["conditions"] else "otherwise"
        yield "", f"{test}: risk {rule['cases'] / rule['rows']:.0%} in {rule['rows']:,} rows"
    if tuned := model["tuned"]:
        each = (f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in tuned.items())
        yield "", f"tuned: {', '.join(each)}"


def _held_out_lines(found: Summary, threshold: float) -> Iterator[tuple[str, str]]:
    def listed(evaluation: Summary, names: Sequence[str]) -> str:
        return ", ".join(f"{TITLES[name]} {with_interval(evaluation, name)}" for name in names)

    def brief(names: Sequence[str]) -> str:
        return listed(found | {"intervals": {}}, names)

    names, counts = list(found["metrics"]), list(found["class_counts"].items())[:10]
    sizes = f"{found['rows']:,} rows" + "".join(f", {n:,} {name}" for name, n in counts)
    yield "held out", f"{listed(found, names[:2] if len(names) > 3 else names)}; {sizes}"
    if "brier" in names:
        yield "", f"at a risk of {threshold:.3g}: {brief(names[2:8])}"
        yield "", brief(OF_RISKS)
    if found["facts"]:
        yield "", facts_in_words(found["facts"])
    if found["alerts"]:
        yield "", alerts_in_words(found["alerts"])
    for name, other in found["comparators"].items():
        gain = f"the model gains {with_interval(other, 'auroc_gain')} in {other['rows']:,} rows"
        yield "against", f"{name}: {listed(other, ['auroc'])}; {gain}"
        if other["alerts"]:
            yield "", alerts_in_words(other["alerts"])
    if found["shortcuts"]:
        yield "alone", shortcuts_in_words(found["shortcuts"])
    yield from (("warning", text) for text in doubts(Evaluation.model_validate(found)))
    for name, area in found["giveaways"].items():
        yield "warning", f"{name} alone gives an AUROC of {area:.3f}. Was it known in time?"


def shortcuts_in_words(shortcuts: Summary) -> str:
    metric = next(iter(next(iter(shortcuts.values()))["metrics"]))
    each = (f"{name} {with_interval(own, metric)}" for name, own in shortcuts.items())
    return f"{TITLES[metric]} of {', '.join(each)}"


def with_interval(evaluation: Summary, metric: str) -> str:
    value, ends = evaluation["metrics"].get(metric), evaluation["intervals"].get(metric)
    if value is None:
        return "undefined"
    return f"{value:.3f}" + (f" ({ends[0]:.3f} to {ends[1]:.3f})" if ends else "")


def facts_in_words(facts: dict[str, float]) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} {round(value, 3):,g}" for name, value in facts.items()
    )


def alerts_in_words(alerts: Summary) -> str:
    lead, false = alerts["median_lead_hours"], alerts["false_per_patient_day"]
    ahead = "" if lead is None else f", a median of {lead:.1f} h ahead"
    cost = "" if false is None else f", with {false:.2f} false alerts per patient-day"
    events = f"{alerts['caught']:,} of {counted(alerts['events'], 'event')}"
    if not alerts["has_onsets"]:
        return f"{events} had an alert on a positive row{cost}; `cohort.onset` would show how early"
    return f"{events} caught{ahead}{cost}"


def _accounts(sources: Sequence[SourceFile]) -> Summary:
    return {
        "source_rows": sum(source.rows for source in sources),
        "extra_events": sum(source.extra for source in sources),
        "set_aside": sum(source.set_aside for source in sources),
        "left_out": dict(sum((Counter(source.left_out) for source in sources), Counter())),
    }


def _events(events: EventsRecord) -> Summary:
    accounts = _accounts(events.sources)
    if events.drops_repeats and events.repeats:
        accounts["left_out"]["repeat of another file's row"] = events.repeats
    return accounts | {
        "stored": events.rows,
        "numeric_values": sum(s.filled.get("numeric_value", 0) for s in events.sources),
        "text_values": sum(s.filled.get("text_value", 0) for s in events.sources),
        "subjects": events.subjects,
        "codes": events.codes.rows,
        "partitions": len(events.partitions),
        "repeats_kept": 0 if events.drops_repeats else events.repeats,
        "before_birth": sum(partition.before_birth for partition in events.partitions),
        "codes_with_mixed_units": len(mixed_units(events.sources)),
        "encodings": sorted({name for source in events.sources for name in source.encodings}),
        "date_columns": _date_columns(events),
        "codes_with_partial_dates": len(events.partial_codes),
        **_spellings(events.readings),
        **events.omissions.model_dump(),
    }


def _date_columns(events: EventsRecord) -> list[str]:
    """The time columns that held only dates in some file."""
    of_tables = [(t, r.holds_dates) for t, r in events.readings.items()]
    of_files = [
        (s.table, {c: "date" in p for c, p in s.precisions.items()}) for s in events.sources
    ]
    names = (f"{table}.{c}" for table, own in of_tables + of_files for c in own if own[c])
    return list(dict.fromkeys(names))


def _spellings(readings: dict[str, Reading]) -> Summary:
    """By table, the order of day and month and the decimal mark, where its text needed one."""
    return {
        "day_first": {t: r.day_first for t, r in readings.items() if r.day_first is not None},
        "decimal": {table: r.decimal for table, r in readings.items() if r.decimal},
    }


def _spelling_lines(found: Summary) -> Iterator[tuple[str, str]]:
    words = {
        True: "dates with the day first",
        False: "dates with the month first",
        ".": "numbers with a decimal point",
        ",": "numbers with a decimal comma",
    }
    ways = [*found["day_first"].items(), *found["decimal"].items()]
    for way in dict.fromkeys(way for _, way in ways):
        yield "", f"read as {words[way]}: {_some([table for table, own in ways if own == way])}"


def _some(names: Sequence[str]) -> str:
    more = f", and {len(names) - 20:,} more (--json lists all)" if len(names) > 20 else ""
    return ", ".join(names[:20]) + more


def _cohort(cohort: CohortRecord) -> Summary:
    return {
        "rows": cohort.rows,
        "subjects": sum(counts.subjects for counts in cohort.splits.values()),
        "label_type": cohort.label_type,
        "group_by": cohort.group_by,
        "splits": {split: counts.model_dump() for split, counts in cohort.splits.items()},
        "attrition": [step.model_dump() for step in cohort.attrition],
        "rows_without_events": cohort.rows_without_events,
        "subjects_without_rows": cohort.subjects_without_rows,
        "rows_with_drawn_splits": cohort.rows_with_drawn_splits,
        "left_out": _accounts(cohort.sources)["left_out"],
        **_spellings(cohort.readings),
    }


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _by_rule(left_out: dict[str, int]) -> str:
    return ", ".join(f"{rule}: {count:,}" for rule, count in sorted(left_out.items()))


def _event_lines(events: Summary) -> Iterator[tuple[str, str]]:
    rows = "synthetic rows" if events["format"] == "synthetic" else "rows"
    left_out = events["left_out"]
    fates = f"{events['stored']:,} stored + {events['set_aside']:,} set aside"
    fates += f" + {sum(left_out.values()):,} left out"
    extra = f" + {events['extra_events']:,} further events in them" * bool(events["extra_events"])
    yield "events", f"{events['source_rows']:,} {rows} in{extra} = {fates}"
    yield (
        "",
        ", ".join(
            counted(events[f"{what}s"], what)
            for what in ("subject", "code", "numeric_value", "text_value", "partition")
        ).replace("_", " "),
    )
    if left_out:
        yield "", f"left out by rule: {_by_rule(left_out)}"
    if dates := events["date_columns"]:
        yield "", f"read as dates, which count from the day's end: {', '.join(dates)}"
    if partial := events["codes_with_partial_dates"]:
        yield (
            "",
            f"codes with a month or a year for a time, which count from its end: {partial:,}",
        )
    yield from _spelling_lines(events)
    if absent := events["absent_tables"]:
        yield "", f"tables not found: {', '.join(absent)}"
    if unused := events["unused_files"]:
        yield "", f"files not used: {_some(unused)}"
    if encodings := events["encodings"]:
        yield "", f"not UTF-8, so read as {', '.join(encodings)}; `encoding` names another"
    if repeats := events["repeats_kept"]:
        yield "", f"{repeats:,} rows are in more than one file, and are kept"
    if unborn := events["before_birth"]:
        yield "", f"events long before their subject's birth, which no row sees: {unborn:,}"
    if mixed := events["codes_with_mixed_units"]:
        yield "", f"codes in several units, whose values are refused: {mixed:,}; see `unit`"


def _cohort_lines(cohort: Summary) -> Iterator[tuple[str, str]]:
    splits = cohort["splits"].values()
    labelled, positives = (sum(s[what] for s in splits) for what in ("labelled", "positives"))
    labels = f"{cohort['label_type'] or 'no'} labels"
    if cohort["label_type"] == "boolean":
        labels = f"{positives:,} positive ({positives / max(labelled, 1):.1%})"
    yield "cohort", f"{cohort['rows']:,} rows of {cohort['subjects']:,} subjects, {labels}"
    if len(steps := attrition_lines(cohort["attrition"]) if cohort["attrition"] else []) > 1:
        yield from (("", line) for line in steps)
    sizes = ", ".join(f"{split} {counts['rows']:,}" for split, counts in cohort["splits"].items())
    drawn = cohort["rows_with_drawn_splits"]
    origins = {0: "as given", cohort["rows"]: f"drawn by {cohort['group_by'] or 'subject'}"}
    yield "", f"{sizes} ({origins.get(drawn, f'as given, but drawn for {drawn:,} rows')})"
    if 0 < labelled < cohort["rows"]:
        yield "", f"rows with no label, which are not learned from: {cohort['rows'] - labelled:,}"
    if cohort["rows_without_events"]:
        yield "", f"rows of subjects with no events: {cohort['rows_without_events']:,}"
    if cohort["subjects_without_rows"]:
        yield "", f"subjects with events but no row: {cohort['subjects_without_rows']:,}"
    if cohort["left_out"]:
        yield "", f"left out by rule: {_by_rule(cohort['left_out'])}"
    yield from _spelling_lines(cohort)


def _fitted_lines(summary: Summary) -> Iterator[tuple[str, str]]:
    yield "fitted", f"by {summary['fitted']}, and applied with nothing refitted"
    for name, block in summary["features"].items():
        if absent := block["absent_codes"]:
            some = ", ".join(absent[:5]) + (", ... (--json lists all)" if len(absent) > 5 else "")
            yield (
                "",
                f"{len(absent):,} of the {block['codes']:,} codes of '{name}' are absent: {some}",
            )
        if unfilled := block["unfilled_columns"]:
            yield (
                "",
                f"columns of '{name}' that training rows filled and no row here does: {unfilled:,}",
            )
    splits = summary["cohort"]["splits"]
    if learned := splits["train"]["rows"] + splits["tuning"]["rows"]:
        yield "", f"{learned:,} rows have the id of a subject that it learned, so are not held out"
        yield "", "if those are other people, set `fitted: {version: ..., other_subjects: true}`"


def lineage(manifest: Manifest) -> Summary:
    """From the model back to the source files, with what identifies each step."""

    def files(sources: Sequence[SourceFile]) -> list[Summary]:
        shown = {"url", "table", "size", "checksum", "rows"}
        return [source.model_dump(include=shown) for source in sources if source.size]

    def identity(record: object) -> str:
        return fingerprint(content_of(record))[:16]

    model, cohort, events, origin = (
        manifest.model,
        manifest.cohort,
        manifest.events,
        manifest.origin,
    )
    return {
        "model": model and {"content": identity(model.weights), "settings": model.spec},
        "features": {
            name: {"content": identity(b.parts), "kernels": b.kernels[:16], "settings": b.spec}
            for name, b in manifest.features.items()
        },
        "cohort": cohort
        and {
            "content": identity(cohort.parts),
            "files": files(manifest.source_files[len(events.sources) :]),
        },
        "events": {"content": identity(events.partitions), "files": files(events.sources)},
        "fitted": origin
        and {"version": origin.reference, "files": files(origin.sources), "spec": origin.spec},
    }


def as_text(lines: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{heading:<10}{printable(text)}" for heading, text in lines)
