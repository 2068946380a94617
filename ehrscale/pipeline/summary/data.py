"""A version as plain data. `--json` prints it, so other programs rely on its keys."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ehrscale.store.manifest import AnyManifest, StudyManifest
from ehrscale.store.records import BlockRecord, CohortRecord, EventsRecord, Reading, SourceFile
from ehrscale.store.results import ModelRecord
from ehrscale.store.units import mixed_units
lazy from ehrscale.store.events import partitions_for

Summary = dict[str, Any]


def summarise(manifest: AnyManifest) -> Summary:
    """Describe a version by its counts, settings and metrics.

    Args:
        manifest: The version. None of its parts is read. Of a study, this describes the events
            and the cohort of its first data set.

    Returns:
        Data that JSON can hold. `cohort`, `fitted`, `model` and `held_out` are None for a
        version that has no such step.
    """
    is_study = isinstance(manifest, StudyManifest)
    manifest = manifest.as_pipeline()
    partitions = (
        len(manifest.cohort.parts) if manifest.cohort else partitions_for(manifest.events.rows)
    )
    return {
        "name": manifest.name,
        "version": manifest.version,
        "created": manifest.created.isoformat(timespec="seconds"),
        "events": _events(manifest.events)
        | {"format": manifest.spec["events"]["format"], "partitions": partitions},
        "built_on": manifest.built_on,
        "cohort": _cohort(manifest.cohort) if manifest.cohort else None,
        "features": {name: _block(block) for name, block in manifest.features.items()},
        "fitted": manifest.origin.reference if manifest.origin else None,
        "model": _model(manifest.model) if manifest.model else None,
        "is_study": is_study,
        "held_out": manifest.held_out.model_dump() if manifest.held_out else None,
    }


def _events(events: EventsRecord) -> Summary:
    sources = events.sources
    left_out = _left_out_by_rule(sources)
    if events.drops_repeats and events.repeats:
        left_out["repeat of another file's row"] = events.repeats
    return {
        "source_rows": sum(source.rows for source in sources),
        "extra_events": sum(source.extra for source in sources),
        "set_aside": sum(source.set_aside for source in sources),
        "left_out": left_out,
        "stored": events.rows,
        "numeric_values": sum(source.filled.get("numeric_value", 0) for source in sources),
        "text_values": sum(source.filled.get("text_value", 0) for source in sources),
        "subjects": events.subjects,
        "codes": events.codes.rows,
        "segments": len(events.segments),
        "repeats_kept": 0 if events.drops_repeats else events.repeats,
        "before_birth": events.before_birth,
        "idle_deletions": events.idle_deletions,
        "codes_with_mixed_units": len(mixed_units(sources)),
        "encodings": sorted({name for source in sources for name in source.encodings}),
        "date_columns": _date_columns(events),
        "codes_with_partial_dates": len(events.partial_codes),
        **_text_formats(events.readings),
        **events.omissions.model_dump(),
    }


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
        "left_out": _left_out_by_rule(cohort.sources),
        **_text_formats(cohort.readings),
    }


def _block(block: BlockRecord) -> Summary:
    return {
        "kind": block.spec["kind"],
        "columns": block.columns.rows,
        "codes": block.codes,
        "facts": block.facts,
        "absent_codes": block.absent_codes,
        "unfilled_columns": block.unfilled_columns,
    }


def _model(model: ModelRecord) -> Summary:
    return {
        "kind": model.spec["kind"],
        "columns": model.columns.rows,
        "rounds": model.rounds,
        "stopped_on": model.stopped_on,
        "threshold": model.threshold,
        "calibrated": model.calibration is not None,
        "tuned": model.tuned,
        "rules": [rule.model_dump() for rule in model.rules],
    }


def _left_out_by_rule(sources: Sequence[SourceFile]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for source in sources:
        total += Counter(source.left_out)
    return dict(total)


def _date_columns(events: EventsRecord) -> list[str]:
    """Name, as `table.column`, the time columns that held only dates in some file."""
    of_tables = [
        f"{table}.{column}"
        for table, reading in events.readings.items()
        for column, holds_dates in reading.holds_dates.items()
        if holds_dates
    ]
    of_files = [
        f"{source.table}.{column}"
        for source in events.sources
        for column, precisions in source.precisions.items()
        if "date" in precisions
    ]
    return list(dict.fromkeys(of_tables + of_files))


def _text_formats(readings: Mapping[str, Reading]) -> Summary:
    """By table, the order of day and month and the decimal mark, where its text needed one."""
    return {
        "day_first": {
            table: reading.day_first
            for table, reading in readings.items()
            if reading.day_first is not None
        },
        "decimal": {
            table: reading.decimal for table, reading in readings.items() if reading.decimal
        },
    }
