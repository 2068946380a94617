"""The settings that a draft gives one table, from the guessed roles of its columns."""

import re
from typing import Any

from ehrscale.core.schema import BIRTH_CODE, DEATH_CODE
from ehrscale.sources.drafting.guesses import Guess, is_unchanging
from ehrscale.sources.drafting.yaml_lines import Commented, inline
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.readers.headers import plain_name

Settings = dict[str, Any]  # By key, a plain value or a `Commented` one.


def label_settings(guess: Guess) -> Settings:
    """Draft the cohort of a table of labels.

    Args:
        guess: A table that has the role `label`.

    Returns:
        The keys of `kind: labels`, but for `path` and `subject`.
    """
    settings = _time_settings(guess)
    settings.pop("known_time", None)
    if "time" not in settings:
        comment = "CHECK: the file has no times. Add them, or use `at`."
        settings = {"time": Commented("prediction_time", comment)}
    label = guess.roles["label"]
    settings["label"] = Commented(label, "CHECK that this is what to predict.")
    if not guess.holds_booleans(label):
        comment = "Or map its values, as in `values: {died: true, ...}`."
        settings["label_type"] = Commented("class", comment)
    if "split" in guess.roles:
        settings["split"] = guess.roles["split"]
    return settings


def event_settings(guess: Guess, name: str) -> list[Settings]:
    """Draft the entries that read a table as events.

    Args:
        guess: The table.
        name: Its file's name, from which the prefix of its codes is made.

    Returns:
        The keys of a `TableMap`, but for `path` and `subject`: for its births, for its deaths and
        for its other columns, as far as it has each.
    """
    entries = []
    for role, code in (("birth", BIRTH_CODE), ("death", DEATH_CODE)):
        if column := guess.roles.get(role):
            order = _date_order(guess, column)
            entries.append({"event": code, "time": column, **order, "skip_empty": True})

    columns = [column for column in guess.spare_columns if not guess.may_be_later(column)]
    timing = _time_settings(guess)
    prefix = re.sub(r"[^A-Z0-9]+", "_", name.upper()).strip("_") or "EVENT"
    if "birth" in guess.roles or not timing:  # It has a row for each subject.
        entries += _static_facts(columns)
    elif "code" in guess.roles:
        entries.append(timing | _long_table(guess, columns, prefix))
    else:
        entries.append(timing | _wide_table(guess, columns, prefix))
    return [entry | _unread_known_times(guess, entry) for entry in entries]


def _static_facts(columns: list[str]) -> list[Settings]:
    """Only what cannot have changed is read. The user is asked about the rest."""
    facts = [column for column in columns if is_unchanging(column)]
    others = [column for column in columns if not is_unchanging(column)]
    if not facts:
        return []
    comment = f"CHECK: add any that were known before every prediction: {inline(others)}."
    return [{"static": True, "columns": Commented(facts, comment) if others else facts}]


def _long_table(guess: Guess, columns: list[str], prefix: str) -> Settings:
    code = guess.roles["code"]
    settings: Settings = {"code": code if plain_name(code) == "code" else f"{prefix}//{{{code}}}"}
    if "value" in guess.roles:
        settings["value"] = guess.roles["value"]
    elif numeric := [column for column in columns if guess.holds_numbers(column)]:
        settings["value"] = Commented(None, f"CHECK: is one of these its value? {inline(numeric)}")
    if "unit" in guess.roles:
        settings["unit"] = guess.roles["unit"]
    if separator := guess.separator_in(code):
        settings["split"] = {code: separator}
    return settings


def _wide_table(guess: Guess, columns: list[str], prefix: str) -> Settings:
    if "value" in guess.roles:
        columns = [*columns, guess.roles["value"]]
    if not columns:
        return {"event": prefix}
    comment = "Each is a code. CHECK that all were known at the row's time."
    return {"columns": Commented(columns, comment)}


def _time_settings(guess: Guess) -> Settings:
    """When a table's rows happened and were known. It is empty if the table has no times."""
    roles = guess.roles
    if "elapsed" in roles:
        settings: Settings = {"time": roles["elapsed"]}
        if "known_time" in roles:
            settings["known_time"] = roles["known_time"]
        unit = _elapsed_unit(guess, roles["elapsed"])
        return settings | {"elapsed": Commented(unit, "CHECK the unit: s, min, h, d or hh:mm.")}
    settings = {role: roles[role] for role in ("time", "known_time") if role in roles}
    if "clock" in roles:
        settings["time"] = f"{{{roles['time']}}} {{{roles['clock']}|}}"  # As in "{date} {clock|}".
    if "time" in roles:
        settings |= _date_order(guess, roles["time"])
    return settings


def _elapsed_unit(guess: Guess, column: str) -> str:
    if guess.cells[column].str.contains(":").any():
        return "hh:mm"
    if re.search("hour|los", plain_name(column)):
        return "h"
    return "d" if "day" in plain_name(column) else "min"


def _date_order(guess: Guess, column: str) -> Settings:
    if not guess.has_ambiguous_dates(column):
        return {}
    return {"day_first": Commented(None, "CHECK: true if 01/02/2024 is in February, else false.")}


def _unread_known_times(guess: Guess, entry: Settings) -> Settings:
    """A run stops at an unread column that looks like a `known_time`. So the draft says `null`."""
    if "known_time" in entry or entry.get("event") == BIRTH_CODE:
        return {}
    unread = [
        column
        for column in guess.cells.columns
        if LOOKALIKES["known_time"].fullmatch(plain_name(column)) and column != entry.get("time")
    ]
    if not unread:
        return {}
    comment = f"CHECK: does one say when a row was recorded? {inline(unread)}"
    return {"known_time": Commented(None, comment)}
