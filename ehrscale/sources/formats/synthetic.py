"""Synthetic records, generated on the workers."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, model_validator

from ehrscale.core.errors import SpecError
from ehrscale.core.schema import BIRTH_CODE, DEATH_CODE, EVENT_COLUMNS, conform
from ehrscale.core.spec import Seed
from ehrscale.core.subjects import subject_hashes
from ehrscale.kernels import scenarios, simulation
from ehrscale.kernels.hashing import integers_hashed_to
from ehrscale.kernels.jit import Array
from ehrscale.sources.base import Piece, Reader, Source, SourceTable, Withheld
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.mapping.labels import LABEL_ROW
from ehrscale.store.records import Reading

Scenario = Literal["outpatient", "hospital", "adverse_drug_event", "implant"]
_Rows = Literal["events", "subject", "visit"]  # Events, or the labels of each subject or visit.

_SCENARIOS = {
    "hospital": scenarios.HOSPITAL,
    "adverse_drug_event": scenarios.ADVERSE_DRUG_EVENT,
    "implant": scenarios.IMPLANT,
}
_SUBJECTS_PER_PIECE = 16_384
_EVENTS_PER_BATCH = 1 << 20


class Synthetic(Source):
    """Made-up records, for trying things out. Each subject's record depends only on its id and the
    seed."""

    format: Literal["synthetic"] = "synthetic"
    subjects: Annotated[int, Field(ge=1, le=10**9)] = 10_000
    """How many subjects to generate. Their ids count from 0."""
    seed: Seed = 0
    """The seed of the generator. Another seed gives other records."""
    predictions: Literal["subject", "visit"] = "subject"
    """Whether the `outpatient` scenario's own labels have a row for each `subject`, or for each
    `visit`."""
    scenario: Scenario = "outpatient"
    """What to generate. `outpatient` has years of visits, and labels of its own. The others serve
    cohorts that are found in the events: `hospital` has stays with vitals and labs,
    `adverse_drug_event` has visits before diagnoses of I95, and `implant` has claims around a
    procedure."""
    signal: Annotated[float, Field(ge=0, le=3)] = 1
    """How strongly the records predict the outcome, in any scenario but `outpatient`. With 0 they
    say nothing of it."""

    @model_validator(mode="after")
    def _check_signal(self) -> Self:
        if self.scenario == "outpatient" and self.signal != 1:
            raise ValueError("`signal` belongs to the other scenarios. Set `scenario`.")
        return self

    def event_tables(self, withheld: Withheld) -> list[SourceTable]:
        return [self._table("events")]

    def label_tables(self) -> list[SourceTable]:
        if self.scenario != "outpatient":
            raise SpecError(
                f"The scenario '{self.scenario}' has no labels of its own. Use a cohort that finds "
                "them in the events, such as `kind: outcome`."
            )
        return [self._table(self.predictions)]

    def outcome_name(self) -> str:
        return "a synthetic outcome"

    def _table(self, rows: _Rows) -> SourceTable:
        # Pieces are cut as partitions are, so ingest has next to nothing to shuffle.
        count = 1 << ((self.subjects - 1) // _SUBJECTS_PER_PIECE).bit_length()
        pieces = [Piece(f"synthetic/{number}", ()) for number in range(count)]
        generator = _Generator(self.subjects, self.seed, count, rows, self.scenario, self.signal)
        return SourceTable("synthetic", pieces, generator)


@dataclass(frozen=True)
class _Generator(Reader):
    """Simulates a piece's subjects. Events and labels come from two runs of one simulation."""

    subjects: int
    seed: int
    pieces: int  # A power of two.
    rows: _Rows
    scenario: Scenario
    signal: float

    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]:
        number = int(piece.url.rpartition("/")[2])
        ids = integers_hashed_to(self.subjects, self.pieces.bit_length() - 1, number)
        seeds = subject_hashes(pl.Series(ids), self.seed)
        while len(ids):  # Each round simulates as many subjects as fit into its buffers.
            records = simulation.Records(*_buffers("i8", "i8", "i4", "f4"))
            visits = simulation.Visits(*_buffers("i8", "i8", "?", "?"))
            if self.scenario == "outpatient":
                done, n_events, n_visits = simulation.simulate(
                    ids, seeds, _frequencies(), records, visits
                )
            else:
                done, n_events = scenarios.simulate_scenario(
                    _SCENARIOS[self.scenario],
                    float(self.signal),
                    ids,
                    seeds,
                    _frequencies(),
                    records,
                )
            ids, seeds = ids[done:], seeds[done:]
            if self.rows == "events":
                rows = _events(*(column[:n_events] for column in records))
            else:
                rows = self._labels(*(column[:n_visits] for column in visits))
            yield RowBatch(rows, zoned={False})

    def _labels(self, subject: Array, end: Array, outcome: Array, is_index: Array) -> pl.DataFrame:
        rows = pl.DataFrame(
            {"subject_id": subject, "prediction_time": end, "boolean_value": outcome}
        )
        return conform(rows.filter(is_index | (self.rows == "visit")), LABEL_ROW)


def _events(subject: Array, time: Array, code: Array, value: Array) -> pl.DataFrame:
    rows = pl.DataFrame(
        {
            "subject_id": subject,
            "time": pl.Series(time).replace(simulation.NO_TIME, None),
            "code": _codes().gather(code),
            "numeric_value": pl.Series(value, nan_to_null=True),
        }
    )
    return conform(rows, EVENT_COLUMNS)


def _buffers(*dtypes: str) -> list[Array]:
    return [np.empty(_EVENTS_PER_BATCH, dtype) for dtype in dtypes]


@cache
def _frequencies() -> simulation.Frequencies:
    """Tables to draw codes from, in which the code of rank r stands in proportion to 1 / r."""

    def zipf(count: int) -> Array:
        shares = 1 / np.arange(1, count + 1)
        repeats = np.ceil(shares / shares.sum() * 2**17).astype(np.int64)
        return np.repeat(np.arange(count, dtype=np.int16), repeats)

    counts = simulation.DIAGNOSES, simulation.DRUGS, simulation.PANELS
    return simulation.Frequencies(*map(zipf, counts))


@cache
def _codes() -> pl.Series:
    """Made-up codes, in the order in which the simulation numbers them."""
    fixed = ["GENDER//F", "GENDER//M", BIRTH_CODE, DEATH_CODE]
    fixed += ["VISIT//outpatient", "VISIT//emergency", "VISIT//inpatient"]
    diagnoses = [_diagnosis(rank) for rank in range(simulation.DIAGNOSES)]
    drugs = [_drug(rank) for rank in range(simulation.DRUGS)]
    labs = [
        f"LAB//P{panel:02}//{test}"
        for panel in range(simulation.PANELS)
        for test in range(simulation.PANEL_SIZE)
    ]
    return pl.Series(fixed + diagnoses + drugs + labs + list(scenarios.CODES), dtype=pl.Categorical)


def _diagnosis(rank: int) -> str:
    """A code that is nested as ICD-10 is. The stride spreads common codes over the chapters."""
    leaf = rank * 1237 % simulation.DIAGNOSES
    chapter = "ABCDEFGHIJKLMNQRSTYZ"[leaf // 150]
    return f"DIAGNOSIS//{chapter}{leaf // 5 % 30:02}.{leaf % 5}"


def _drug(rank: int) -> str:
    """A code that is nested as ATC is. The stride spreads common codes over the groups."""
    leaf = rank * 713 % simulation.DRUGS
    group = "ABCDGHJLMN"[leaf // 170]
    subgroup = "AB"[leaf // 5 % 2]
    return f"DRUG//{group}{leaf // 10 % 17 + 1:02}A{subgroup}{leaf % 5 + 1:02}"
