"""MIMIC and OMOP. Each is a file of table maps under `mappings/`, fitted to a user's folder."""

import os
import posixpath
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import yaml
from pydantic import Field

from ehrscale.errors import DataError, SpecError, unknown
from ehrscale.sources.dictionaries import Dictionary
from ehrscale.sources.files import TABLES, find_files, stem
from ehrscale.sources.layout import Layout
from ehrscale.sources.lookalikes import LOOKALIKES
from ehrscale.sources.table import Mapped, Ranges, TableMap
from ehrscale.spec import Location, OneOrMore


class Schema(Mapped):
    """A known schema, whose tables are found at any depth and in any letter case."""

    path: Location
    """A folder or a .zip."""
    tables: OneOrMore[str] = ()
    """Read only these tables."""
    skip_tables: OneOrMore[str] = ()
    """Tables to leave out."""
    ranges: Ranges = Field(default={})
    """`{code glob: [low, high]}`. An event with a value outside is left out."""

    @abstractmethod
    def mapping_for(self, paths: dict[str, str]) -> str: ...

    def range_globs(self) -> list[str]:
        return list(self.ranges)

    def maps(self) -> tuple[Sequence[TableMap], Sequence[Dictionary]]:
        written = self.as_tables()
        return (
            [TableMap(**entry) for entry in written["tables"]],
            [Dictionary(**entry) for entry in written["dictionaries"]],
        )

    def as_tables(self) -> dict[str, Any]:
        """The same source as `format: table` would have it, for the tables that are there."""
        paths = _tables_under(self.path)
        mapping = _mapping(self.mapping_for(paths))
        for name in (name for name in mapping["required"] if name not in paths):
            raise DataError(
                f"events.path: {self.path} has no table '{name}', so it is no whole "
                f"{self.format} extract. Give the folder that holds all the tables."
            )
        known = dict.fromkeys(e[key] for e in mapping["tables"] for key in ("path", "name"))
        for name in (name for name in self.tables + self.skip_tables if name.lower() not in known):
            raise SpecError(f"events: {unknown('table', name, known)}")
        chosen, skipped = ({name.lower() for name in n} for n in (self.tables, self.skip_tables))
        tables = []
        for entry in mapping["tables"]:
            joined = entry.get("join", {}).get("path")
            if joined and joined not in paths:
                # Without it, the extract does not say when these rows were recorded.
                entry = {k: v for k, v in entry.items() if k not in ("join", "known_time")}
            names = {entry["path"], entry["name"]}
            is_wanted = not chosen or names & chosen or entry["path"] in mapping["required"]
            if entry["path"] not in paths and names & chosen:
                raise DataError(f"events.tables: {self.path} has no table '{entry['path']}'.")
            if is_wanted and not names & skipped and entry["path"] in paths:
                ranges = {"ranges": self.ranges} if self.ranges and "value" in entry else {}
                unused = {role: None for role in LOOKALIKES if role not in entry}
                tables.append(_placed(mapping["every_table"] | entry, paths) | unused | ranges)
        dictionaries = [_placed(e, paths) for e in mapping["dictionaries"] if e["path"] in paths]
        return {"format": "table", "tables": tables, "dictionaries": dictionaries}


class Mimic(Schema):
    """MIMIC-III or MIMIC-IV, told apart by their tables unless `version` says."""

    format: Literal["mimic"] = "mimic"
    version: Literal["3", "4", "iii", "iv", "III", "IV", 3, 4] | None = None
    """`3` or `4`."""

    def mapping_for(self, paths: dict[str, str]) -> str:
        if self.version:
            return "mimic_iii" if str(self.version).lower() in ("3", "iii") else "mimic_iv"
        patients = find_files(paths.get("patients", self.path), TABLES, "events.path")
        header = Layout.of(subject="{?subject_id}").header(patients[0])
        return "mimic_iii" if "dob" in map(str.lower, header) else "mimic_iv"


class Omop(Schema):
    """The OMOP Common Data Model, 5.3 or 5.4."""

    format: Literal["omop"] = "omop"

    def mapping_for(self, paths: dict[str, str]) -> str:
        return "omop"


@cache
def _mapping(name: str) -> dict[str, Any]:
    text = files(__package__).joinpath(f"mappings/{name}.yaml").read_text()
    return dict(yaml.load(text, yaml.BaseLoader))


def _placed(entry: dict[str, Any], paths: dict[str, str]) -> dict[str, Any]:
    joined = {"join": _placed(entry["join"], paths)} if "join" in entry else {}
    return entry | joined | {"path": paths[entry["path"]]}


def _tables_under(folder: str) -> dict[str, str]:
    """By lower-case name: a table's file, or the folder or glob of its shards."""
    known = {
        table["path"]
        for name in ("mimic_iii", "mimic_iv", "omop")
        for entry in (*_mapping(name)["tables"], *_mapping(name)["dictionaries"])
        for table in (entry, entry.get("join", entry))
    }
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for url in find_files(folder, TABLES, "events.path"):
        name, parent = stem(url).lower(), posixpath.dirname(url)
        shard_of = name.rstrip("0123456789").removesuffix("_part").rstrip("_-.")
        if parent != folder and stem(parent).lower() in known:
            found[stem(parent).lower()][parent] = None
        elif name in known:
            found[name][url] = None
        elif shard_of in known:
            start = posixpath.basename(url)[: len(stem(url).rstrip("0123456789"))]
            found[shard_of][f"{parent}/{start}[0-9]*"] = None
    for name, places in found.items():
        if len(places) > 1:
            first, second, *_ = (os.path.relpath(place, folder) for place in places)
            raise DataError(
                f"events.path: {folder} holds the table '{name}' twice, as {first} and {second}. "
                "Give the folder of one copy, or move the other away."
            )
    return {name: next(iter(places)) for name, places in found.items()}
