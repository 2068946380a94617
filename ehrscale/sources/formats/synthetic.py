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
from ehrscale.sources.base import Piece, Reader, RowBatch, Source, SourceTable, Withheld
from ehrscale.sources.mapping.labels import LABEL_ROW
from ehrscale.store.manifest import Reading

Scenario = Literal["outpatient", "hospital", "adverse_drug_event", "implant"]

_SCENARIOS = {
    "hospital": scenarios.HOSPITAL,
    "adverse_drug_event": scenarios.ADVERSE_DRUG_EVENT,
    "implant": scenarios.IMPLANT,
}
_SUBJECTS_PER_PIECE = 16_384
_EVENTS_PER_BATCH = 1 << 20


class Synthetic(Source):
    """Subjects 0 to `subjects` - 1. Each one's record depends only on its id and the seed."""

    format: Literal["synthetic"] = "synthetic"
    subjects: Annotated[int, Field(ge=1, le=10**9)] = 10_000
    """How many."""
    seed: Seed = 0
    """Another seed gives other records."""
    predictions: Literal["subject", "visit"] = "subject"
    """The source's own labels: one for each `subject`, or for each `visit`."""
    scenario: Scenario = "outpatient"
    """`outpatient`, `hospital`, `adverse_drug_event` or `implant`."""
    signal: Annotated[float, Field(ge=0, le=3)] = 1
    """Scales what is planted in the last three scenarios. 0 plants nothing."""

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

    def _table(self, rows: Literal["events", "subject", "visit"]) -> SourceTable:
        # Pieces are cut as partitions are, so ingest has next to nothing to shuffle.
        count = 1 << ((self.subjects - 1) // _SUBJECTS_PER_PIECE).bit_length()
        pieces = [Piece(f"synthetic/{number}", ()) for number in range(count)]
        generator = _Generator(self.subjects, self.seed, count, rows, self.scenario, self.signal)
        return SourceTable("synthetic", pieces, generator)


@dataclass(frozen=True)
class _Generator(Reader):
    subjects: int
    seed: int
    pieces: int
    rows: Literal["events", "subject", "visit"]
    scenario: Scenario
    signal: float

    def read(self, piece: Piece, reading: Reading) -> Iterator[RowBatch]:
        number = int(piece.url.rpartition("/")[2])
        ids = integers_hashed_to(self.subjects, self.pieces.bit_length() - 1, number)
        seeds = subject_hashes(pl.Series(ids), self.seed)
        while len(ids):
            records = simulation.Records(*_empty("i8", "i8", "i4", "f4"))
            visits = simulation.Visits(*_empty("i8", "i8", "?", "?"))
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


def _empty(*dtypes: str) -> list[Array]:
    return [np.empty(_EVENTS_PER_BATCH, dtype) for dtype in dtypes]


@cache
def _frequencies() -> simulation.Frequencies:
    def zipf(count: int) -> Array:
        shares = 1 / np.arange(1, count + 1)
        repeats = np.ceil(shares / shares.sum() * 2**17).astype(np.int64)
        return np.repeat(np.arange(count, dtype=np.int16), repeats)

    counts = simulation.DIAGNOSES, simulation.DRUGS, simulation.PANELS
    return simulation.Frequencies(*map(zipf, counts))


@cache
def _codes() -> pl.Series:
    """Made-up codes, nested as ICD-10 and ATC are. A stride spreads the common ones about."""
    fixed = ["GENDER//F", "GENDER//M", BIRTH_CODE, DEATH_CODE]
    fixed += ["VISIT//outpatient", "VISIT//emergency", "VISIT//inpatient"]
    diagnoses = [
        f"DIAGNOSIS//{'ABCDEFGHIJKLMNQRSTYZ'[leaf // 150]}{leaf // 5 % 30:02}.{leaf % 5}"
        for leaf in (rank * 1237 % simulation.DIAGNOSES for rank in range(simulation.DIAGNOSES))
    ]
    drugs = [
        f"DRUG//{'ABCDGHJLMN'[leaf // 170]}{leaf // 10 % 17 + 1:02}"
        f"A{'AB'[leaf // 5 % 2]}{leaf % 5 + 1:02}"
        for leaf in (rank * 713 % simulation.DRUGS for rank in range(simulation.DRUGS))
    ]
    labs = [
        f"LAB//P{panel:02}//{test}"
        for panel in range(simulation.PANELS)
        for test in range(simulation.PANEL_SIZE)
    ]
    return pl.Series(fixed + diagnoses + drugs + labs + list(scenarios.CODES), dtype=pl.Categorical)
