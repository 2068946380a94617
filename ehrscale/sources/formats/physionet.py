"""The PhysioNet/Computing in Cardiology Challenge 2012: one text file per ICU stay."""

import itertools
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal, NamedTuple

import polars as pl
from pydantic import Field

from ehrscale.core.errors import DataError
from ehrscale.core.schema import EVENT_COLUMNS, TIME, conform
from ehrscale.core.spec import Location, OneOrMore, Shorthand
from ehrscale.core.subjects import typed_ids
from ehrscale.core.terms import Split
from ehrscale.sources.base import Piece, Reader, Source, SourceTable, Withheld
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.endings import is_debris
from ehrscale.sources.mapping.labels import LABEL_ROW, LabelReader
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.templates import fixed
from ehrscale.sources.parsing.numbers import Notation
from ehrscale.sources.readers.files import exists, opened
from ehrscale.sources.readers.listing import find_files
from ehrscale.store.records import Reading

# Elapsed times count from 1970, and the challenge predicts at 48:00.
_PREDICTION_TIME = datetime(1970, 1, 3)
_TAR_ENDINGS = (".tar.gz", ".tgz", ".tar")
_SET_ENDINGS = ("", ".zip", *_TAR_ENDINGS)  # A set is a folder or an archive.
_SET = re.compile(r"set-(?P<name>\w+)(?:\.zip|\.tar\.gz|\.tgz|\.tar)?")
_STAYS_PER_BATCH = 1000
_STATIC = ["Age", "Gender", "Height", "ICUType"]
_LEVELS = {
    "Gender//0": "Gender//female",
    "Gender//1": "Gender//male",
    "ICUType//1": "ICUType//coronary",
    "ICUType//2": "ICUType//cardiac_surgery",
    "ICUType//3": "ICUType//medical",
    "ICUType//4": "ICUType//surgical",
}
_MEANINGS = {
    "ALP": "Alkaline phosphatase", "ALT": "Alanine transaminase", "AST": "Aspartate transaminase",
    "BUN": "Blood urea nitrogen", "DiasABP": "Diastolic pressure (arterial line)",
    "FiO2": "Inspired oxygen fraction", "GCS": "Glasgow Coma Scale", "HCO3": "Bicarbonate",
    "HCT": "Haematocrit", "HR": "Heart rate", "K": "Potassium",
    "MAP": "Mean pressure (arterial line)", "MechVent": "Mechanical ventilation", "Mg": "Magnesium",
    "NIDiasABP": "Diastolic pressure (cuff)", "NIMAP": "Mean pressure (cuff)",
    "NISysABP": "Systolic pressure (cuff)", "Na": "Sodium", "RespRate": "Respiratory rate",
    "SaO2": "Oxygen saturation", "SysABP": "Systolic pressure (arterial line)",
    "Temp": "Temperature", "Urine": "Urine output", "WBC": "White cell count",
    "ICUType//coronary": "Coronary ICU", "ICUType//cardiac_surgery": "Cardiac surgery ICU",
    "ICUType//medical": "Medical ICU", "ICUType//surgical": "Surgical ICU",
}  # fmt: skip
_OUTCOMES = LabelReader(
    Layout.of(subject="RecordID", label="In-hospital_death", time=str(_PREDICTION_TIME))
)


def _as_mapping(sets: object) -> object:
    """A name, or a list of names, stands for sets with no split."""
    names = [sets] if isinstance(sets, str) else sets
    return dict.fromkeys(names) if isinstance(names, list | tuple) else sets


class PhysioNet2012(Source):
    """The PhysioNet/Computing in Cardiology Challenge 2012: the first 48 hours of ICU stays, with
    death in hospital as its own label."""

    format: Literal["physionet2012"] = "physionet2012"
    path: Location
    """The folder that holds `set-a`, `Outcomes-a.txt` and so on, or one set within it."""
    sets: Annotated[dict[str, Split | None], Shorthand(_as_mapping, OneOrMore[str])] = Field(
        default={}
    )
    """The sets to read, as a list or with their splits: `{a: train, b: held_out}`. By default, all
    of `a`, `b` and `c` that are there."""

    def event_tables(self, withheld: Withheld) -> list[SourceTable]:
        return [
            SourceTable(f"set-{name}", [piece], _StayReader(), self.max_bad_rows)
            for name, piece in self._pieces().items()
        ]

    def label_tables(self) -> list[SourceTable]:
        tables = []
        for name, piece in self._pieces().items():
            url = _outcomes_of(name, piece)
            if exists(url):
                _OUTCOMES.layout.header(url)
                tables.append(SourceTable(f"Outcomes-{name}", [Piece.file(url)], _OUTCOMES))
            elif self.sets.get(name) == "held_out":
                tables.append(SourceTable(f"stays-{name}", [piece], _StayList(None)))
            else:
                raise DataError(
                    f"{url} does not exist. Put it there, or leave set {name} out of "
                    "events.sets. Only a held_out set can go without its outcomes."
                )
        return tables

    def split_tables(self) -> list[SourceTable]:
        """A set's split holds for its stays and for its outcomes, which may list other ids."""
        tables = []
        for name, piece in self._pieces().items():
            if split := self.sets.get(name):
                tables.append(SourceTable(f"splits-{name}", [piece], _StayList(split)))
                url = _outcomes_of(name, piece)
                if exists(url):
                    reader = LabelReader(Layout.of(subject="RecordID", split=fixed(split)))
                    tables.append(SourceTable(f"outcome-splits-{name}", [Piece.file(url)], reader))
        return tables

    def look_up(self, codes: pl.Series, role: str) -> pl.DataFrame:
        if role != "description":
            return super().look_up(codes, role)
        return pl.DataFrame(list(_MEANINGS.items()), ["code", role], orient="row")

    def outcome_name(self) -> str:
        return "death in hospital"

    def dictionary_settings(self) -> object:
        return _MEANINGS

    def _pieces(self) -> dict[str, Piece]:
        """The files of each set that is to be read, by the set's name."""
        return {
            name: Piece(url, tuple(find_files(url, (".txt",), "events.path")))
            for name, url in self._find_sets().items()
            if not self.sets or name in self.sets
        }

    def _find_sets(self) -> dict[str, str]:
        if not exists(self.path):
            raise DataError(f"events.path: {self.path} does not exist. Check the path.")
        parent, leaf = posixpath.split(self.path)
        # The path may name one set. Then others are sought beside it only if `sets` lists them.
        if named_set := _SET.fullmatch(leaf):
            folder = parent
            urls = {named_set["name"]: self.path}
            sought = sorted(self.sets)
        else:
            folder = self.path
            urls = {}
            sought = sorted(self.sets) or ["a", "b", "c"]
        for name in sought:
            for ending in _SET_ENDINGS:
                url = f"{folder}/set-{name}{ending}"
                if name not in urls and exists(url):
                    urls[name] = url
        missing = [name for name in self.sets if name not in urls]
        if missing or not urls:
            raise DataError(
                f"events.path: {folder} has no set-{missing[0] if missing else 'a'}, as a folder "
                "or as a .zip or .tar.gz archive. Check the path and events.sets."
            )
        return urls


class _StayFile(NamedTuple):
    file: str
    subject: str
    text: str


@dataclass(frozen=True)
class _StayReader(Reader):
    """Reads the events of a set's stays."""

    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]:
        stays = _stay_files(piece)
        while batch := list(itertools.islice(stays, _STAYS_PER_BATCH)):
            yield _events(pl.DataFrame(batch, list(_StayFile._fields), orient="row"))


@dataclass(frozen=True)
class _StayList(Reader):
    """Gives a prediction row with no label for each of a set's stays."""

    split: Split | None

    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]:
        pairs = [(stay.file, stay.subject) for stay in _stay_files(piece)]
        stays = pl.DataFrame(pairs, ["file", "subject"], orient="row")
        rows = stays.with_columns(
            subject_id=typed_ids(stays["subject"]),
            prediction_time=_PREDICTION_TIME,
            split=pl.lit(self.split),
            line=1,
        )
        yield RowBatch(conform(rows, LABEL_ROW))


def _outcomes_of(name: str, stays: Piece) -> str:
    return f"{posixpath.dirname(stays.url)}/Outcomes-{name}.txt"


def _stay_files(piece: Piece) -> Iterator[_StayFile]:
    seen = set()
    for url, content in _members(piece):
        name = posixpath.basename(url)
        if not re.fullmatch(r"\d+\.txt", name, re.IGNORECASE):
            raise DataError(
                f"{url} is not named as a stay's file is, like 100001.txt, so it would go "
                "unread. Rename it, or move it away."
            )
        if name in seen:
            raise DataError(f"{piece.url} holds a stay twice, once as {url}. Remove one copy.")
        seen.add(name)
        yield _StayFile(url, name.partition(".")[0], content.decode("utf-8-sig", "replace"))
    if not seen:
        raise DataError(f"{piece.url} holds no stay files, which are named like 100001.txt.")


def _members(piece: Piece) -> Iterator[tuple[str, bytes]]:
    """The URL and the content of each file in a set's folder or archive."""
    for url in piece.files:
        with opened(url) as file:
            if url.endswith(".zip"):
                with zipfile.ZipFile(file) as archive:
                    for name in archive.namelist():
                        if not (name.endswith("/") or is_debris(name.removeprefix("./"))):
                            yield f"{url}/{name}", archive.read(name)
            elif url.endswith(_TAR_ENDINGS):
                with tarfile.open(fileobj=file, mode="r|*") as tar:
                    for member in tar:
                        content = tar.extractfile(member) if member.isfile() else None
                        if content and not is_debris(member.name.removeprefix("./")):
                            yield f"{url}/{member.name}", content.read()
            else:
                yield url, file.read()


def _parsed_lines(stays: pl.DataFrame) -> pl.DataFrame:
    """A row for each line but the headers, such as `00:07,HR,73`, with its time and number."""
    text = pl.col("text")
    lines = stays.with_columns(text.str.strip_suffix("\n").str.split("\n"))
    lines = lines.with_columns(line=pl.int_ranges(1, text.list.len() + 1)).explode("text", "line")
    cells = text.str.strip_chars().str.splitn(",", 3).struct.rename_fields(["at", "name", "cell"])
    lines = lines.with_columns(cells.struct.unnest())
    lines = lines.filter(pl.col("at").str.to_lowercase().str.strip_chars('"') != "time")
    clock = pl.col("at").str.extract_groups(r"^(\d{1,4}):([0-5]\d)(?::00)?$").struct
    minutes = clock[0].cast(pl.Int64, strict=False) * 60 + clock[1].cast(pl.Int64, strict=False)
    return lines.with_columns(
        time=(minutes * 60_000_000).cast(TIME),
        numeric_value=Notation().read_plain(lines["cell"], pl.Float32),
    )


def _events(stays: pl.DataFrame) -> RowBatch:
    """The events of some `_StayFile`s, with every line accounted for."""
    text, name, cell = pl.col("text"), pl.col("name"), pl.col("cell")
    number = pl.col("numeric_value")
    batch = RowBatch(_parsed_lines(stays), zoned={False})
    batch.leave_out("blank line", text.str.strip_chars(" \t\r,") == "")
    batch.leave_out("RecordID", name == "RecordID")
    batch.leave_out("missing marker -1", number == -1)
    faults = {
        "it is not Time,Parameter,Value": cell.is_null() | cell.str.contains(","),
        "its time is not HH:MM": pl.col("time").is_null(),
        "its parameter is empty": name == "",
    }
    # A row that is set aside keeps the columns whose names start with `$`.
    batch.rows = batch.rows.with_columns(text.alias("$text"))
    batch.put_aside(faults, lambda faulty: faulty["name"])

    is_level = name.is_in(["Gender", "ICUType"]) & number.is_not_null()
    level = pl.format("{}//{}", name, number.cast(pl.Int64, strict=False)).replace(_LEVELS)
    events = batch.rows.select(
        subject_id=typed_ids(batch.rows["subject"]),
        time=pl.when(~name.is_in(_STATIC)).then("time"),
        code=pl.when(is_level).then(level).otherwise(name),
        numeric_value=pl.when(~is_level).then(number),
        text_value=pl.when(number.is_null() & (cell != "")).then(cell),
    )
    batch.rows = conform(events, EVENT_COLUMNS)
    return batch
