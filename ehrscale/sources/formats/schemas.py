"""MIMIC and OMOP. Each is a file of table maps under `mappings/`, fitted to a user's folder.

In those files an entry's `path` is the name of a table. `Schema.as_tables` puts the table's real
path there, and adds the pipeline's options, which gives a source of `format: table`.
"""

import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import Any, Literal, Self

from pydantic import Field

from ehrscale.core.errors import DataError, SpecError, unknown_name_message
from ehrscale.core.schema import BIRTH_CODE
from ehrscale.core.spec import Location, OneOrMore, Spec
from ehrscale.core.yaml_text import parse_yaml
from ehrscale.sources.formats.extracts import ExtractFiles
from ehrscale.sources.formats.tables import Mapped, Ranges, SourceMaps, TableMap
from ehrscale.sources.mapping.dictionaries import Dictionary
from ehrscale.sources.mapping.lookalikes import LOOKALIKES
from ehrscale.sources.mapping.rules import Join, TimeFormats
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.sources.readers.any_file import read_header
from ehrscale.sources.readers.headers import Column, plain_name
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.records import Omissions

TableSettings = dict[
    str, Any
]  # The settings of a `TableMap`, a `Join` or a `Dictionary`, as written.

# The keys that `options` may set for a table.
_TABLE_KEYS = sorted(
    {*TableMap.model_fields, *Dictionary.model_fields, *Join.model_fields}
    - {"path", "name", "join"}
)


@dataclass(frozen=True)
class SchemaMapping:
    """The content of a file under `mappings/`.

    Attributes:
        required: The tables without which an extract is refused.
        every_table: Settings that hold for each of `tables`, unless it has its own.
        tables: The entries that give events. Several may read one table.
        dictionaries: The entries that give the descriptions and parents of codes.
    """

    required: list[str]
    every_table: TableSettings
    tables: list[TableSettings]
    dictionaries: list[TableSettings]

    @property
    def table_names(self) -> set[str]:
        """Every table that it reads or joins."""
        return _table_names([*self.tables, *self.dictionaries])


class Schema(Mapped, Spelling):
    """A known schema, whose tables are found at any depth and in any letter case. The keys of
    `Spelling` hold for all of them."""

    path: Location
    """The folder or .zip that holds the tables, at any depth and in any letter case."""
    tables: OneOrMore[str] = ()
    """Read only these tables, and those that the schema cannot do without. By default, all known
    tables that are there."""
    skip_tables: OneOrMore[str] = ()
    """The names of tables to leave unread, such as `chartevents`."""
    ranges: Ranges = Field(default={})
    """Plausible values, as `{code glob: [low, high]}`. An event with a value outside is left out.
    `null` is no limit."""
    time_format: TimeFormats | None = None
    """One or more `strptime` patterns for the times of all tables. ISO 8601 is still read."""
    options: dict[str, dict[str, Any]] = Field(default={})
    """By table, keys to add to its built-in mapping, as in `{labevents: {decimal: ","}}`."""

    @abstractmethod
    def mapping_for(self, extract: ExtractFiles) -> SchemaMapping:
        """Choose the mapping.

        Args:
            extract: The user's files, which may show the schema's version.

        Returns:
            A mapping that others share, and that must not be changed.
        """

    def plausible_ranges(self) -> list[Ranges]:
        return [self.ranges]

    def maps(self) -> SourceMaps:
        # The folder is listed on each call, since a spec may outlive a run, and its files change.
        source = self.as_tables()
        try:
            return SourceMaps(
                [TableMap(**entry) for entry in source["tables"]],
                [Dictionary(**entry) for entry in source["dictionaries"]],
            )
        except SpecError as error:
            without_class_name = str(error).partition(": ")[2]
            raise SpecError(f"events.options: {without_class_name}") from None

    def as_tables(self) -> dict[str, Any]:
        """Write the source out as `format: table` would have it, for the tables that are there.

        Returns:
            What a pipeline would hold under `events`, with absolute paths.

        Raises:
            SpecError: If an option names an unknown table or key.
            DataError: If a table is missing, misnamed or there twice.
        """
        extract = _extract_at(self.path)
        mapping = self.mapping_for(extract)
        self._check_names(mapping)
        self._check_files(mapping, extract)
        tables = [
            self._placed(mapping.every_table | self._completed(entry, extract), TableMap, extract)
            for entry in mapping.tables
            if self._is_wanted(entry, mapping) and entry["path"] in extract.paths
        ]
        dictionaries = [
            self._placed(entry, Dictionary, extract)
            for entry in mapping.dictionaries
            if entry["path"] in extract.paths
        ]
        return {"format": "table", "tables": tables, "dictionaries": dictionaries}

    def omissions(self) -> Omissions:
        extract = _extract_at(self.path)
        mapping = self.mapping_for(extract)
        wanted = [entry for entry in mapping.tables if self._is_wanted(entry, mapping)]
        absent = _table_names([*wanted, *mapping.dictionaries]) - extract.paths.keys()
        unused = list(extract.other_files)
        for table in extract.files.keys() - mapping.table_names:  # These are another schema's.
            unused += extract.files[table]
        # The shards of a table are named once, by their folder.
        names = {
            re.sub(r"/(part-|\d|[^/]*=).*", "/", url.removeprefix(f"{self.path}/"))
            for url in unused
        }
        return Omissions(absent_tables=sorted(absent), unused_files=sorted(names))

    def advice_on(self, message: str) -> str:
        keys = set(re.findall(r"`(\w+)", message)) - set(type(self).model_fields)
        if not keys & set(_TABLE_KEYS):
            return ""
        return (
            f"Under `format: {self.format}`, set a table's own key in `options`, by the table's "
            "name: `options: {TABLE: {KEY: VALUE}}`."
        )

    def _check_names(self, mapping: SchemaMapping) -> None:
        known = dict.fromkeys(entry[key] for entry in mapping.tables for key in ("path", "name"))
        known |= dict.fromkeys(sorted(mapping.table_names))
        for name in (*self.tables, *self.skip_tables, *self.options):
            if name.lower() not in known:
                raise SpecError(f"events: {unknown_name_message('table', name, known)}")
        for name, options in self.options.items():
            _check_options(name, options, mapping)

    def _check_files(self, mapping: SchemaMapping, extract: ExtractFiles) -> None:
        for name in mapping.required:
            if name not in extract.paths:
                raise DataError(
                    f"events.path: {self.path} has no table '{name}', so it is no whole "
                    f"{self.format} extract. Give the folder that holds all the tables, with this "
                    f"one as {name}.csv, {name}.parquet or a folder {name}."
                )
        absent = [entry for entry in mapping.tables if entry["path"] not in extract.paths]
        for entry in absent:
            if _is_among(entry, self.tables):
                raise DataError(f"events.tables: {self.path} has no table '{entry['path']}'.")
            if self._is_wanted(entry, mapping):
                extract.refuse_near_miss(entry["path"])
        self.refuse_idle([url for urls in extract.files.values() for url in urls])

    def _is_wanted(self, entry: TableSettings, mapping: SchemaMapping) -> bool:
        is_chosen = not self.tables or _is_among(entry, self.tables)
        is_required = entry["path"] in mapping.required
        return (is_chosen or is_required) and not _is_among(entry, self.skip_tables)

    def _completed(self, entry: TableSettings, extract: ExtractFiles) -> TableSettings:
        """An entry of events, with the source's `ranges` and `time_format`."""
        entry = dict(entry)
        if "join" in entry and entry["join"]["path"] not in extract.paths:
            # Without the joined table, the extract does not say when these rows were recorded.
            del entry["join"]
            entry.pop("known_time", None)
        has_values = "value" in entry or "value_otherwise" in entry
        for role in LOOKALIKES:  # The mapping is complete, so no other column is meant for these.
            entry.setdefault(role, None)
        if self.ranges and has_values:
            entry["ranges"] = self.ranges
        if entry.get("event") == BIRTH_CODE and "%y" in "".join(self.time_format or ()):
            # A birth needs its century, which OMOP's last choice, `year_of_birth`, has.
            if isinstance(entry["time"], list):
                entry["time"] = entry["time"][-1]
        elif self.time_format:
            entry["time_format"] = list(self.time_format)
        return entry

    def _placed(
        self, entry: TableSettings, kind: type[Spec], extract: ExtractFiles
    ) -> TableSettings:
        """An entry with its table's path, the source's spelling and the table's `options`."""
        table = entry["path"]
        extract.refuse_copies(table)
        placed = entry | self._spelling_for(extract.files[table])
        if "also_empty" in entry:
            placed["also_empty"] = [*entry["also_empty"], *self.also_empty]
        for name, options in self.options.items():
            if _is_among(entry, [name]):
                placed = _with_options(placed, options, kind)
        if "join" in entry:
            placed["join"] = self._placed(entry["join"], Join, extract)
        return placed | {"path": extract.paths[table]}

    def _spelling_for(self, urls: Sequence[str]) -> TableSettings:
        """The keys of `Spelling` that the user gave, and that these files can use."""
        usable = set(Spelling.model_fields) - set(self.unused_options(urls))
        return self.as_base(Spelling).model_dump(
            mode="json", include=self.model_fields_set & usable
        )


class Mimic(Schema):
    """MIMIC-III or MIMIC-IV, told apart by their tables unless `version` says."""

    format: Literal["mimic"] = "mimic"
    version: Literal["3", "4", "iii", "iv", "III", "IV", 3, 4] | None = None
    """`3` for MIMIC-III, or `4` for MIMIC-IV. By default it is MIMIC-III if the table `patients`
    has a column `dob`."""

    def mapping_for(self, extract: ExtractFiles) -> SchemaMapping:
        is_third = str(self.version).lower() in ("3", "iii")
        if not self.version and "patients" in extract.files:
            sought = [Column("subject", "subject_id", required=False)]
            header = read_header(extract.files["patients"][0], sought, self.as_base(Spelling))
            is_third = "dob" in map(plain_name, header)
        return _mapping("mimic_iii" if is_third else "mimic_iv")


class Omop(Schema):
    """The OMOP Common Data Model, 5.3 or 5.4."""

    format: Literal["omop"] = "omop"
    units: Literal["concept", "source"] = "concept"
    """Which column gives a code its unit, with the other as a fallback. `concept` is
    `unit_concept_id`, which is the same at every site. `source` is `unit_source_value`, for
    extracts whose units are badly mapped."""

    def mapping_for(self, extract: ExtractFiles) -> SchemaMapping:
        mapping = _mapping("omop")
        if self.units == "concept":
            return mapping
        return replace(mapping, tables=[_with_source_units(entry) for entry in mapping.tables])

    def as_fitted(self, manifest: PipelineManifest) -> Self:
        # A unit is part of its code, so it must come from the column that the fit's came from.
        fitted = manifest.spec["events"]
        had_source_units = manifest.events.read_by_first_release or fitted.get("units") == "source"
        if fitted["format"] == "omop" and had_source_units and "units" not in self.model_fields_set:
            return self.model_copy(update={"units": "source"})
        return self

    def has_concept_ids(self) -> bool:
        return True


def tables_in(path: str) -> set[str]:
    """Name the tables of MIMIC and OMOP that lie under a path.

    Args:
        path: A folder or a .zip.

    Returns:
        Their names, in lower case.
    """
    return set(_extract_at(path).files)


def _extract_at(path: str) -> ExtractFiles:
    """The tables of all schemas are sought, since it takes the files to tell which one this is."""
    mappings = map(_mapping, ("mimic_iii", "mimic_iv", "omop"))
    return ExtractFiles.of(path, {name for mapping in mappings for name in mapping.table_names})


@cache
def _mapping(name: str) -> SchemaMapping:
    text = files(__package__).joinpath(f"mappings/{name}.yaml").read_text("utf-8")
    _, content = parse_yaml(text, name)
    return SchemaMapping(**content)


def _check_options(name: str, options: TableSettings, mapping: SchemaMapping) -> None:
    """A table may serve as events, a join or a dictionary. Each option must suit one such use."""
    uses: dict[type[Spec], list[TableSettings]] = {
        TableMap: mapping.tables,
        Join: [entry["join"] for entry in mapping.tables if "join" in entry],
        Dictionary: mapping.dictionaries,
    }
    usable: set[str] = set()
    for kind, entries in uses.items():
        if any(_is_among(entry, [name]) for entry in entries):
            usable |= kind.model_fields.keys()
    keys = [key for key in _TABLE_KEYS if key in usable]
    if idle := sorted(options.keys() - keys):
        raise SpecError(f"events.options.{name}: {unknown_name_message('key', idle[0], keys)}")


def _with_options(entry: TableSettings, options: TableSettings, kind: type[Spec]) -> TableSettings:
    """Apply the options that suit this use of a table. `recode` and `where` add to the entry's."""
    entry = dict(entry)
    for key, value in options.items():
        if key not in kind.model_fields:
            continue
        if key in ("recode", "where") and isinstance(value, dict):
            entry[key] = entry.get(key, {}) | value
        else:
            entry[key] = value
    return entry


def _table_names(entries: Sequence[TableSettings]) -> set[str]:
    """The tables that some entries read or join."""
    joins = [entry["join"] for entry in entries if "join" in entry]
    return {entry["path"] for entry in (*entries, *joins)}


def _is_among(entry: TableSettings, names: Sequence[str]) -> bool:
    """Whether one of a user's names is the entry's table, or the entry's own name."""
    return any(name.lower() in (entry["path"], entry.get("name")) for name in names)


def _with_source_units(entry: TableSettings) -> TableSettings:
    """Try `unit_source_value` first. The concept that stands in for it then stays a number."""
    if "unit" not in entry:
        return entry
    recode = entry["recode"] | {"unit_concept_id": {"0": ""}}
    return entry | {"unit": entry["unit"][::-1], "recode": recode}
