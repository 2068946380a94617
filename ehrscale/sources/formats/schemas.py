"""MIMIC and OMOP. Each is a file of table maps under `mappings/`, fitted to a user's folder."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from pydantic import Field

from ehrscale.core.errors import DataError, SpecError, unknown
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.core.spec import Location, OneOrMore, Spec
from ehrscale.core.yaml_text import parse_yaml
from ehrscale.sources.formats.extracts import ExtractFiles
from ehrscale.sources.formats.tables import Mapped, Ranges, TableMap
from ehrscale.sources.mapping.dictionaries import Dictionary
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.mapping.rules import Join, TimeFormats
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.readers.any_file import read_header
from ehrscale.sources.readers.headers import Column, plain
from ehrscale.store.manifest import Omissions

Entry = dict[str, Any]

_TABLE_KEYS = sorted(
    {*TableMap.model_fields, *Dictionary.model_fields, *Join.model_fields}
    - {"path", "name", "join"}
)


class Schema(Mapped, Spelling):
    """A known schema, whose tables are found at any depth and in any letter case. The keys of
    `Spelling` hold for all of them."""

    path: Location
    """A folder or a .zip."""
    tables: OneOrMore[str] = ()
    """Read only these tables."""
    skip_tables: OneOrMore[str] = ()
    """Tables to leave out."""
    ranges: Ranges = Field(default={})
    """`{code glob: [low, high]}`. An event with a value outside is left out."""
    time_format: TimeFormats | None = None
    """One or more `strptime` patterns. ISO 8601 is still read."""
    options: dict[str, dict[str, Any]] = Field(default={})
    """By table, keys to add to its mapping, as in `{labevents: {decimal: ","}}`."""

    @abstractmethod
    def mapping_for(self, extract: ExtractFiles) -> Entry:
        """The content of its file under `mappings/`."""

    def plausible_ranges(self) -> list[Ranges]:
        return [self.ranges]

    def maps(self) -> tuple[Sequence[TableMap], Sequence[Dictionary]]:
        written = self.as_tables()
        try:
            tables = [TableMap(**entry) for entry in written["tables"]]
            return tables, [Dictionary(**entry) for entry in written["dictionaries"]]
        except SpecError as error:
            raise SpecError(f"events.options: {str(error).partition(': ')[2]}") from None

    def as_tables(self) -> Entry:
        """The same source as `format: table` would have it, for the tables that are there."""
        extract = _extract_at(self.path)
        mapping = self.mapping_for(extract)
        self._check(mapping, extract)
        tables = [
            self._placed(
                mapping["every_table"] | self._completed(entry, extract), TableMap, extract
            )
            for entry in mapping["tables"]
            if self._is_wanted(entry, mapping) and entry["path"] in extract.paths
        ]
        dictionaries = [
            self._placed(entry, Dictionary, extract)
            for entry in mapping["dictionaries"]
            if entry["path"] in extract.paths
        ]
        return {"format": "table", "tables": tables, "dictionaries": dictionaries}

    def omissions(self) -> Omissions:
        extract = _extract_at(self.path)
        mapping = self.mapping_for(extract)
        wanted = [entry for entry in mapping["tables"] if self._is_wanted(entry, mapping)]
        sought = _table_names([*wanted, *mapping["dictionaries"]])
        known = _table_names([*mapping["tables"], *mapping["dictionaries"]])
        of_others = [url for name in extract.files.keys() - known for url in extract.files[name]]
        unused = [url.removeprefix(f"{self.path}/") for url in extract.other_files + of_others]
        # The shards of a table are one line.
        names = {re.sub(r"/(part-|\d|[^/]*=).*", "/", name) for name in unused}
        return Omissions(
            absent_tables=sorted(sought - extract.paths.keys()), unused_files=sorted(names)
        )

    def advice_on(self, message: str) -> str:
        keys = set(re.findall(r"`(\w+)", message)) - set(type(self).model_fields)
        if not keys & set(_TABLE_KEYS):
            return ""
        return (
            f"Under `format: {self.format}`, set a table's own key in `options`, by the table's "
            "name: `options: {TABLE: {KEY: VALUE}}`."
        )

    def _check(self, mapping: Entry, extract: ExtractFiles) -> None:
        entries = mapping["tables"]
        known = dict.fromkeys(entry[key] for entry in entries for key in ("path", "name"))
        known |= dict.fromkeys(sorted(_table_names([*entries, *mapping["dictionaries"]])))
        for name in (*self.tables, *self.skip_tables, *self.options):
            if name.lower() not in known:
                raise SpecError(f"events: {unknown('table', name, known)}")
        for name, options in self.options.items():
            _check_options(name, options, mapping)
        for name in (name for name in mapping["required"] if name not in extract.paths):
            raise DataError(
                f"events.path: {self.path} has no table '{name}', so it is no whole "
                f"{self.format} extract. Give the folder that holds all the tables, with this one "
                f"as {name}.csv, {name}.parquet or a folder {name}."
            )
        for entry in (each for each in entries if each["path"] not in extract.paths):
            if _is_among(entry, self.tables):
                raise DataError(f"events.tables: {self.path} has no table '{entry['path']}'.")
            if self._is_wanted(entry, mapping):
                extract.refuse_near_miss(entry["path"])
        self.refuse_idle([url for urls in extract.files.values() for url in urls])

    def _is_wanted(self, entry: Entry, mapping: Entry) -> bool:
        is_chosen = not self.tables or _is_among(entry, self.tables)
        is_required = entry["path"] in mapping["required"]
        return (is_chosen or is_required) and not _is_among(entry, self.skip_tables)

    def _completed(self, entry: Entry, extract: ExtractFiles) -> Entry:
        if "join" in entry and entry["join"]["path"] not in extract.paths:
            # Without it, the extract does not say when these rows were recorded.
            entry = {key: v for key, v in entry.items() if key not in ("join", "known_time")}
        added: Entry = {role: None for role in LOOKALIKES if role not in entry}
        if self.ranges and entry.keys() & {"value", "value_otherwise"}:
            added["ranges"] = self.ranges
        if entry.get("event") == BIRTH_CODE and "%y" in "".join(self.time_format or ()):
            # A birth needs its century, which OMOP's `year_of_birth` has.
            added["time"] = entry["time"][-1] if isinstance(entry["time"], list) else entry["time"]
        elif self.time_format:
            added["time_format"] = list(self.time_format)
        return entry | added

    def _placed(self, entry: Entry, kind: type[Spec], extract: ExtractFiles) -> Entry:
        """With its table's path, and with those of the pipeline's keys that apply to it."""
        extract.refuse_copies(entry["path"])
        placed = entry | self._spelling_for(extract.files[entry["path"]])
        if "also_empty" in entry:
            placed["also_empty"] = [*entry["also_empty"], *self.also_empty]
        for options in (own for name, own in self.options.items() if _is_among(entry, [name])):
            for key, value in options.items():
                if key in kind.model_fields:
                    adds = isinstance(value, dict) and key in ("recode", "where")
                    placed[key] = placed.get(key, {}) | value if adds else value
        if "join" in entry:
            placed["join"] = self._placed(entry["join"], Join, extract)
        return placed | {"path": extract.paths[entry["path"]]}

    def _spelling_for(self, urls: Sequence[str]) -> Entry:
        keys = self.model_fields_set & set(Spelling.model_fields) - set(self.idle_for(urls))
        return self.part(Spelling).model_dump(mode="json", include=keys)


class Mimic(Schema):
    """MIMIC-III or MIMIC-IV, told apart by their tables unless `version` says."""

    format: Literal["mimic"] = "mimic"
    version: Literal["3", "4", "iii", "iv", "III", "IV", 3, 4] | None = None
    """`3` or `4`."""

    def mapping_for(self, extract: ExtractFiles) -> Entry:
        is_third = str(self.version).lower() in ("3", "iii")
        if not self.version and "patients" in extract.files:
            sought = [Column("subject", "subject_id", required=False)]
            header = read_header(extract.files["patients"][0], sought, self.part(Spelling))
            is_third = "dob" in map(plain, header)
        return _mapping("mimic_iii" if is_third else "mimic_iv")


class Omop(Schema):
    """The OMOP Common Data Model, 5.3 or 5.4."""

    format: Literal["omop"] = "omop"
    units: Literal["concept", "source"] = "concept"
    """What gives a code its unit first: `unit_concept_id`, which is the same at every site, or
    `unit_source_value`."""

    def mapping_for(self, extract: ExtractFiles) -> Entry:
        mapping = _mapping("omop")
        if self.units == "concept":
            return mapping
        return mapping | {"tables": [_with_source_units(entry) for entry in mapping["tables"]]}

    def has_concept_ids(self) -> bool:
        return True


def tables_in(path: str) -> set[str]:
    """The tables of MIMIC and OMOP that lie under a path."""
    return set(_extract_at(path).files)


def _extract_at(path: str) -> ExtractFiles:
    mappings = map(_mapping, ("mimic_iii", "mimic_iv", "omop"))
    entries = [entry for each in mappings for entry in (*each["tables"], *each["dictionaries"])]
    return ExtractFiles.of(path, _table_names(entries))


@cache
def _mapping(name: str) -> Entry:
    text = files(__package__).joinpath(f"mappings/{name}.yaml").read_text("utf-8")
    return dict(parse_yaml(text, name)[1])


def _check_options(name: str, options: Entry, mapping: Entry) -> None:
    """Each must be a key of something that the table is used as."""
    uses: dict[type[Spec], list[Entry]] = {
        TableMap: mapping["tables"],
        Join: [entry["join"] for entry in mapping["tables"] if "join" in entry],
        Dictionary: mapping["dictionaries"],
    }
    kinds = [kind for kind, entries in uses.items() if any(_is_among(e, [name]) for e in entries)]
    keys = [key for key in _TABLE_KEYS if any(key in kind.model_fields for kind in kinds)]
    if idle := sorted(options.keys() - keys):
        raise SpecError(f"events.options.{name}: {unknown('key', idle[0], keys)}")


def _table_names(entries: Sequence[Entry]) -> set[str]:
    """Those that the entries read or join."""
    return {table["path"] for entry in entries for table in (entry, entry.get("join", entry))}


def _is_among(entry: Entry, names: Sequence[str]) -> bool:
    return any(name.lower() in (entry["path"], entry.get("name")) for name in names)


def _with_source_units(entry: Entry) -> Entry:
    if "unit" not in entry:
        return entry
    recode = entry["recode"] | {"unit_concept_id": {"0": ""}}
    return entry | {"unit": entry["unit"][::-1], "recode": recode}
