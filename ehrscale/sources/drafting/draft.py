"""The text of a drafted pipeline. It names columns, and quotes no cell."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.locations import absolute
from ehrscale.core.yaml_text import dump_yaml
from ehrscale.sources.drafting.guesses import Guess
from ehrscale.sources.drafting.settings import event_settings, label_settings
from ehrscale.sources.drafting.yaml_lines import Commented, inline, relative_path, setting_lines
from ehrscale.sources.endings import PARQUET, TABLES, stem
from ehrscale.sources.formats.schemas import Mimic, Omop, tables_in
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.readers.files import exists
from ehrscale.sources.readers.headers import plain_name
from ehrscale.sources.readers.listing import find_files, list_files

_MOST_TABLES = 60
_MOST_FILES_NAMED = 20
_HEADERS_COMPARED = 5
_HEADING = "# A draft, guessed from the files. Read it through, and look at each line marked CHECK."
_COHORTS = {
    "mimic": [
        "  kind: outcome                    # Death in hospital, predicted after the first day.",
        '  index: "HOSPITAL_ADMISSION//*"',
        "  offset: 24h",
        "  outcome: HOSPITAL_DEATH",
        '  until: "HOSPITAL_DISCHARGE//*"',
    ],
    "physionet2012": [
        "  kind: labels                     # Death in hospital, as the sets give it."
    ],
}
_NO_COHORT = [
    "# Say who is predicted when, and then remove the marks before the features and the model.",
    "# `ehrscale run` this file as it is, and `ehrscale describe NAME --codes` lists your codes.",
    "# cohort: {kind: labels, path: labels.csv}    # subject_id, prediction_time, boolean_value",
    "# cohort: {kind: outcome, index: CODE, outcome: CODE, horizon: 30d, follow_up: 2024-12-31}",
]
_MODELLING = [
    "features:",
    "  who: {kind: demographics}",
    "  history:",
    "    kind: windowed",
    "    windows: [1d, 30d, 365d, all]",
    "    aggregations: [count, mean, min, max, last]",
    "    min_prevalence: 0.01           # Codes that fewer training rows see get no columns.",
    "model: {kind: xgboost}",
]


@dataclass(frozen=True)
class _Sections:
    events: list[str]  # The lines from `events:` on.
    cohort: list[str]  # The lines below `cohort:`. There are none if the files suggest no cohort.


@dataclass(frozen=True)
class _FoundTable:
    path: str  # A file, or a folder or glob of files with one header.
    first_file: str


def draft(locations: Sequence[str | os.PathLike[str]], folder: str, *, expand: bool = False) -> str:
    """Draft a pipeline from a user's files.

    Args:
        locations: Files, folders or globs. A single one may be a data set of a known format.
        folder: Where the pipeline is to lie. Its paths are written from there.
        expand: Whether to write out the built-in table maps of MIMIC or OMOP, so that they can be
            edited.

    Returns:
        YAML, with a comment marked CHECK wherever a guess is doubtful.

    Raises:
        SpecError: If no file is named, or a folder holds too many tables.
        DataError: If no file looks like a table of events.
    """
    paths = [absolute(location) for location in locations]
    if not paths:
        raise SpecError("Name at least one file or folder.")
    known_format = _known_format(paths[0]) if len(paths) == 1 else None
    if known_format:
        name = re.sub(r"[^a-z0-9]+", "_", stem(paths[0]).lower()).strip("_")[:60]
        events = _known_source(known_format, paths[0], folder, expand=expand)
        sections = _Sections(events, _COHORTS.get(known_format, []))
    else:
        name = ""
        sections = _from_tables(paths, folder)

    lines = [_HEADING, f"name: {name or 'my_study'}", *sections.events]
    if sections.cohort:
        lines += ["cohort:", *sections.cohort, *_MODELLING]
    else:
        lines += [*_NO_COHORT, *(f"# {line}" for line in _MODELLING)]
    return "\n".join(lines) + "\n"


def _known_format(path: str) -> str | None:
    if exists(f"{path}/metadata/dataset.json") or exists(f"{path}/metadata/codes.parquet"):
        return "meds"
    if re.search(r"/set-[abc](\.\w+)*$", path) or exists(f"{path}/Outcomes-a.txt"):
        return "physionet2012"
    names = tables_in(path)
    if {"patients", "admissions"} <= names and names & {"d_labitems", "d_items", "diagnoses_icd"}:
        return "mimic"
    if "person" in names and names & {"observation_period", "concept"}:
        return "omop"
    return None


def _known_source(known_format: str, path: str, folder: str, *, expand: bool) -> list[str]:
    if expand and known_format in ("mimic", "omop"):
        schema = Mimic(path=path) if known_format == "mimic" else Omop(path=path)
        return dump_yaml({"events": _with_relative_paths(schema.as_tables(), folder)}).splitlines()
    settings: dict[str, Any] = {"format": known_format, "path": relative_path(path, folder)}
    if known_format == "meds" and _has_units(path):
        settings["unit"] = Commented("unit", "Values in different units get different codes.")
    return ["events:", *setting_lines(settings)]


def _has_units(meds_path: str) -> bool:
    shard = find_files(f"{meds_path}/data", PARQUET, "init")[0]
    return "unit" in Layout({}).header(shard)


def _with_relative_paths(settings: Any, folder: str) -> Any:
    if isinstance(settings, list):
        return [_with_relative_paths(item, folder) for item in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        key: relative_path(item, folder) if key == "path" else _with_relative_paths(item, folder)
        for key, item in settings.items()
    }


def _from_tables(paths: Sequence[str], folder: str) -> _Sections:
    """Draft `format: table`. The first table that looks like labels gives the cohort."""
    lines: list[str] = []
    cohort: list[str] = []
    for table in (table for path in paths for table in _tables_under(path)):
        guess = Guess.of(table.first_file)
        path = relative_path(table.path, folder)
        if guess.cells.is_empty():
            lines.append(f"# {inline(path)} has no rows.")
            continue
        if "subject" not in guess.roles and table.path == table.first_file:
            lines.append(f"# CHECK: {inline(path)} has no column that looks like a subject's id.")
            continue
        # Many files with no column for the subject are each one subject's.
        common = {"path": path, "subject": guess.roles.get("subject", "{file}")}
        if "label" in guess.roles and "code" not in guess.roles and not cohort:
            cohort = setting_lines({"kind": "labels", **common, **label_settings(guess)})
            is_label_file = "prediction_time" in map(plain_name, guess.cells.columns)
            if is_label_file or not guess.spare_columns:
                continue
        lines += _table_lines(guess, stem(table.path).strip("*"), common)

    if unread := _other_files(paths, folder)[:_MOST_FILES_NAMED]:
        lines.append(f"# CHECK: not read, since they have no ending of a table: {inline(unread)}")
    if all(line.startswith("# ") for line in lines):
        notes = [line.removeprefix("# ") for line in lines]
        raise DataError("\n".join(["None of these files looks like a table of events.", *notes]))
    events = ["events:", "  format: table", "  tables:", *(f"    {line}" for line in lines)]
    return _Sections(events, cohort)


def _table_lines(guess: Guess, name: str, common: dict[str, str]) -> list[str]:
    """One table's items of the list `tables`, each with the `common` settings."""
    lines = []
    for settings in event_settings(guess, name):
        first, *rest = setting_lines(common | settings)
        lines += [f"- {first.lstrip()}", *rest]
    if unread := [column for column in guess.spare_columns if guess.may_be_later(column)]:
        lines.append(
            f"# CHECK: not read, since they may need a time of their own: {inline(unread)}"
        )
    return lines


def _tables_under(path: str) -> list[_FoundTable]:
    """Each file is a table, unless the path holds only files that seem to have one header."""
    every_file = list_files(path, "init")
    urls = [url for url in every_file if url.lower().endswith(TABLES)]
    if not urls:  # This takes a file that is named outright, and explains why others go unread.
        urls = find_files(path, TABLES, "init")
    if urls == every_file and len(urls) > 1:
        headers = {tuple(Guess.of(url).cells.columns) for url in urls[:_HEADERS_COMPARED]}
        if len(headers) == 1:
            return [_FoundTable(path, urls[0])]
    if len(urls) > _MOST_TABLES:
        raise SpecError(f"{path} holds {len(urls):,} files of several kinds. Name those to read.")
    return [_FoundTable(url, url) for url in urls]


def _other_files(paths: Sequence[str], folder: str) -> list[str]:
    """The files in the given folders that are no tables."""
    return [
        relative_path(url, folder)
        for path in paths
        for url in list_files(path, "init")
        if url != path and not url.lower().endswith(TABLES)
    ]
