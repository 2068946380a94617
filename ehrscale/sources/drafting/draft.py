"""The text of a drafted pipeline. It names columns, and quotes no cell."""

import os
import re
from collections.abc import Sequence
from typing import Any

from ehrscale.core.errors import DataError, SpecError
from ehrscale.core.locations import absolute
from ehrscale.core.yaml_text import dump_yaml
from ehrscale.sources import Mimic, Omop
from ehrscale.sources.drafting.guesses import Guess, is_unchanging, tells_of_the_end
from ehrscale.sources.endings import PARQUET, TABLES, stem
from ehrscale.sources.formats.schemas import tables_in
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.readers.files import exists
from ehrscale.sources.readers.headers import plain
from ehrscale.sources.readers.listing import find_files, list_files

_MOST_TABLES = 60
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
_TO_CHOOSE = [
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


def draft(locations: Sequence[str | os.PathLike[str]], folder: str, *, expand: bool = False) -> str:
    """Paths are written relative to `folder`, where the pipeline is to lie."""
    paths = [absolute(location) for location in locations]
    if not paths:
        raise SpecError("Name at least one file or folder.")
    known = _known_format(paths[0]) if len(paths) == 1 else None
    if known and expand and known in ("mimic", "omop"):
        written = _relative(
            (Mimic if known == "mimic" else Omop)(path=paths[0]).as_tables(), folder
        )
        dumped = dump_yaml({"events": written})
        events, cohort = dumped.splitlines(), _COHORTS.get(known, [])
    elif known:
        events = [
            "events:",
            f"  format: {known}",
            *_entry({"path": _relative_path(paths[0], folder)}),
        ]
        if known == "meds" and _has_units(paths[0]):
            events += _entry({"unit": ("unit", "Values in different units get different codes.")})
        cohort = _COHORTS.get(known, [])
    else:
        events, cohort = _from_tables(paths, folder)
    name = re.sub(r"[^a-z0-9]+", "_", stem(paths[0]).lower()).strip("_")[:60] if known else ""
    rest = ["cohort:", *cohort, *_MODELLING]
    if not cohort:
        rest = [*_TO_CHOOSE, *(f"# {line}" for line in _MODELLING)]
    start = (
        "# A draft, guessed from the files. Read it through, and look at each line marked CHECK."
    )
    return "\n".join([start, f"name: {name or 'my_study'}", *events, *rest, ""])


def _known_format(path: str) -> str | None:
    if exists(f"{path}/metadata/dataset.json") or exists(f"{path}/metadata/codes.parquet"):
        return "meds"
    if re.search(r"/set-[abc](\.\w+)*$", path) or exists(f"{path}/Outcomes-a.txt"):
        return "physionet2012"
    names = tables_in(path)
    if {"patients", "admissions"} <= names and names & {"d_labitems", "d_items", "diagnoses_icd"}:
        return "mimic"
    return "omop" if "person" in names and names & {"observation_period", "concept"} else None


def _from_tables(paths: Sequence[str], folder: str) -> tuple[list[str], list[str]]:
    events, cohort = ["events:", "  format: table", "  tables:"], list[str]()
    for path, first in (table for given in paths for table in _tables_in(given)):
        guess, shown = Guess.of(first), _relative_path(path, folder)
        if guess.cells.is_empty():
            events.append(f"    # {_text(shown)} has no rows.")
            continue
        common = {"path": shown, "subject": guess.roles.get("subject", "{file}")}
        if "subject" not in guess.roles and path == first:
            events.append(
                f"    # CHECK: {_text(shown)} has no column that looks like a subject's id."
            )
            continue
        if "label" in guess.roles and "code" not in guess.roles and not cohort:
            cohort = _entry({"kind": "labels", **common, **_labels(guess)})
            if not guess.rest or "prediction_time" in map(plain, guess.cells.columns):
                continue
        for table in _maps(guess, stem(path).strip("*")):
            lines = _entry(common | table | _unread_recording_times(guess, table), "      ")
            events += [f"    - {lines[0].lstrip()}", *lines[1:]]
        if unread := [c for c in guess.rest if guess.holds_times(c) or tells_of_the_end(c)]:
            events.append(
                f"    # CHECK: not read, since they may need a time of their own: {_text(unread)}"
            )
    unread = [url for path in paths for url in list_files(path, "init") if url != path]
    if unread := [_relative_path(u, folder) for u in unread if not u.lower().endswith(TABLES)]:
        events.append(
            f"    # CHECK: not read, since they have no ending of a table: {_text(unread[:20])}"
        )
    if not any(line.startswith("    - ") for line in events):
        notes = [line.strip().removeprefix("# ") for line in events[3:]]
        raise DataError("\n".join(["None of these files looks like a table of events.", *notes]))
    return events, cohort


def _unread_recording_times(guess: Guess, table: dict[str, Any]) -> dict[str, Any]:
    """A run would stop at these, so the draft decides, and says so."""
    unread = [
        name
        for name in guess.cells.columns
        if LOOKALIKES["known_time"].fullmatch(plain(name)) and name != table.get("time")
    ]
    if not unread or "known_time" in table or table.get("event") == "MEDS_BIRTH":
        return {}
    return {"known_time": (None, f"CHECK: does one say when a row was recorded? {_text(unread)}")}


def _has_units(path: str) -> bool:
    shard = find_files(f"{path}/data", PARQUET, "init")[0]
    return "unit" in Layout({}).header(shard)


def _tables_in(path: str) -> list[tuple[str, str]]:
    """Each table, with a file of it. Many files with one header are one table."""
    found = list_files(path, "init")
    urls = [url for url in found if url.lower().endswith(TABLES)] or find_files(
        path, TABLES, "init"
    )
    if (
        urls == found
        and len(urls) > 1
        and len({tuple(Guess.of(url).cells.columns) for url in urls[:5]}) == 1
    ):
        return [(path, urls[0])]
    if len(urls) > _MOST_TABLES:
        raise SpecError(f"{path} holds {len(urls):,} files of several kinds. Name those to read.")
    return [(url, url) for url in urls]


def _timing(guess: Guess) -> dict[str, Any]:
    roles = guess.roles
    if name := roles.get("elapsed"):
        units = {"hour|los": "h", "day": "d"}
        unit = next((u for hint, u in units.items() if re.search(hint, plain(name))), "min")
        unit = "hh:mm" if guess.cells[name].str.contains(":").any() else unit
        known = {"known_time": roles["known_time"]} if "known_time" in roles else {}
        return {"time": name, **known, "elapsed": (unit, "CHECK the unit: s, min, h, d or hh:mm.")}
    found = {role: roles[role] for role in ("time", "known_time") if role in roles}
    if "clock" in roles:
        found["time"] = f"{{{roles['time']}}} {{{roles['clock']}|}}"
    return found | _order(guess, roles.get("time"))


def _order(guess: Guess, name: str | None) -> dict[str, Any]:
    if name and guess.needs_order(name):
        return {"day_first": (None, "CHECK: true if 01/02/2024 is in February, else false.")}
    return {}


def _labels(guess: Guess) -> dict[str, Any]:
    label, timing = guess.roles["label"], _timing(guess)
    timing.pop("known_time", None)
    if "time" not in timing:
        timing = {
            "time": ("prediction_time", "CHECK: the file has no times. Add them, or use `at`.")
        }
    entry: dict[str, Any] = {**timing, "label": (label, "CHECK that this is what to predict.")}
    if not guess.holds_booleans(label):
        entry["label_type"] = ("class", "Or map its values, as in `values: {died: true, ...}`.")
    return entry | ({"split": guess.roles["split"]} if "split" in guess.roles else {})


def _maps(guess: Guess, name: str) -> list[dict[str, Any]]:
    roles, timing, maps = guess.roles, _timing(guess), list[dict[str, Any]]()
    for role, code in (("birth", "MEDS_BIRTH"), ("death", "MEDS_DEATH")):
        if role in roles:
            when = {"time": roles[role], **_order(guess, roles[role])}
            maps.append({"event": code, **when, "skip_empty": True})
    rest = [c for c in guess.rest if not (guess.holds_times(c) or tells_of_the_end(c))]
    is_by_subject = "birth" in roles or not timing
    if is_by_subject:
        facts, later = [*filter(is_unchanging, rest)], [c for c in rest if not is_unchanging(c)]
        note = f"CHECK: add any that were known before every prediction: {_text(later)}."
        static = {"static": True, "columns": (facts, note) if later else facts}
        return maps + ([static] if facts else [])
    prefix = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_") or "EVENT"
    if "code" in roles:
        is_coded = plain(roles["code"]) == "code"
        code = roles["code"] if is_coded else f"{prefix}//{{{roles['code']}}}"
        value: Any = roles.get("value")
        if not value and (numbers := [c for c in rest if guess.holds_numbers(c)]):
            value = (None, f"CHECK: is one of these its value? {_text(numbers)}")
        mark = guess.separator_in(roles["code"])
        found = {"value": value, "unit": roles.get("unit"), "split": mark and {roles["code"]: mark}}
        return [*maps, {**timing, "code": code, **{k: v for k, v in found.items() if v}}]
    rest += [roles["value"]] if "value" in roles else []
    if not rest:
        return [*maps, {**timing, "event": prefix}]
    note = "Each is a code. CHECK that all were known at the row's time."
    return [*maps, {**timing, "columns": (rest, note)}]


def _entry(settings: dict[str, Any], indent: str = "  ") -> list[str]:
    """A setting is a value, or a value and its comment."""
    pairs = {k: v if isinstance(v, tuple) else (v, "") for k, v in settings.items()}
    return [
        f"{indent}{key}: {_text(value)}{f'    # {note}' * bool(note)}"
        for key, (value, note) in pairs.items()
    ]


def _text(value: Any) -> str:
    """On one line, and quoted as YAML needs, so that a header stays text."""
    breaks_lines = re.search(r"[\x00-\x1f\x85\u2028\u2029]", "".join(map(str, _leaves(value))))
    return dump_yaml([value], inline=True, quoted=bool(breaks_lines)).strip()[1:-1]


def _leaves(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _relative_path(path: str, folder: str) -> str:
    if "://" in path or "://" in folder:
        return path
    relative = os.path.relpath(path, folder)
    return path if relative.startswith("../../../") else relative


def _relative(spec: Any, folder: str) -> Any:
    if isinstance(spec, list):
        return [_relative(item, folder) for item in spec]
    if not isinstance(spec, dict):
        return spec
    return {
        key: _relative_path(item, folder) if key == "path" else _relative(item, folder)
        for key, item in spec.items()
    }
