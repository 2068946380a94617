"""Synthetic records in shapes that the package's own generator does not have, in each format."""

import zipfile
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import polars as pl

MINUTE = 60_000_000
HOUR, DAY = 60 * MINUTE, 1440 * MINUTE
START = 40 * 365 * DAY
TIME = pl.Datetime("us")
_SHARD = 20_000
_VITALS = ["HR", "SysABP", "DiasABP", "Temp", "RespRate", "SaO2"]
_LABS = ["BUN", "Na", "K", "HCO3", "WBC", "pH", "Lactate", "Glucose", "Creatinine"]

Tables = tuple[pl.DataFrame, pl.DataFrame]  # Events and labels.


def icu(ids: np.ndarray) -> Tables:
    """160 values in 24 hours, and one prediction. Labs are known an hour after they are taken."""
    draw, count = np.random.default_rng(ids[0]), 160
    shares = np.array([8.0] * len(_VITALS) + [1.0] * len(_LABS))
    code = draw.choice(len(shares), (len(ids), count), p=shares / shares.sum())
    minute = np.sort(draw.integers(1, 1440, code.shape), axis=1)
    illness = draw.normal(size=(len(ids), 1))
    value = 80 + 5 * illness * (code % 2) * minute / 1440 + 8 * draw.normal(size=code.shape)
    value = np.where(code == len(shares) - 1, value / 80, value).round(1)
    time = START + minute * MINUTE
    known = np.where(code < len(_VITALS), time, time + HOUR)
    events = _events(ids, time, pl.Series(_VITALS + _LABS), code, value)
    events = events.with_columns(known_time=pl.Series(known.ravel()).cast(TIME))
    dies = illness[:, 0] + draw.normal(size=len(ids)) > 1.3
    return _with_stays(events, ids, 30 * HOUR, dies), _labels(ids, START + DAY, dies)


def claims(ids: np.ndarray) -> Tables:
    """50 of 20,000 diagnoses, with no values, over ten years, and one prediction."""
    draw, names = np.random.default_rng(ids[0]), _diagnoses()
    code = (len(names) ** draw.random((len(ids), 50))).astype(np.int32) - 1
    time = START + np.sort(draw.integers(0, 3650, code.shape), axis=1) * DAY
    events = _events(ids, time, names, code, np.full(code.shape, np.nan))
    is_ill = (code[:, -15:] == 3).any(axis=1) + 0.6 * draw.normal(size=len(ids)) > 0.9
    facts = [_event(ids, START - 40 * 365 * DAY, "MEDS_BIRTH"), _event(ids, None, "GENDER//F")]
    return _sorted([*facts, events]), _labels(ids, START + 3650 * DAY, is_ill)


def hourly(ids: np.ndarray, hours: int = 12) -> Tables:
    """Three vital signs and a prediction in each hour of a stay on a ward."""
    draw = np.random.default_rng(ids[0])
    hour, code = (np.tile(own.ravel(), (len(ids), 1)) for own in np.indices((hours, 3)))
    illness = draw.normal(size=(len(ids), 1))
    value = (80 + 4 * illness * hour / hours + 8 * draw.normal(size=code.shape)).round()
    events = _events(ids, START + hour * HOUR + 10 * MINUTE, pl.Series(_VITALS), code, value)
    dies, times = illness[:, 0] > 1.3, START + np.tile(np.arange(1, hours + 1), len(ids)) * HOUR
    labels = _labels(ids.repeat(hours), times, dies.repeat(hours))
    return _with_stays(events, ids, hours * HOUR + MINUTE, dies), labels


SHAPES = {"icu": icu, "claims": claims, "hourly": hourly}


def write(folder: Path, shape: str, form: str, subjects: int) -> None:
    """The folder appears only once it is whole."""
    unfinished = folder.with_suffix(".unfinished")
    unfinished.mkdir(parents=True, exist_ok=True)
    firsts = range(0, subjects, _SHARD)
    shards = (SHAPES[shape](np.arange(first, min(first + _SHARD, subjects))) for first in firsts)
    FORMS[form](unfinished, shards)
    unfinished.rename(folder)


def _as_meds(folder: Path, shards: Iterator[Tables]) -> None:
    for number, (events, labels) in enumerate(shards):
        events.write_parquet(folder / f"data/{number}.parquet", mkdir=True, compression="lz4")
        labels.write_parquet(folder / f"labels/{number}.parquet", mkdir=True)


def _as_long_csv(folder: Path, shards: Iterator[Tables]) -> None:
    for events, _ in shards:
        _append(folder / "events.csv", events.drop_nulls("time"))


def _as_wide_csv(folder: Path, shards: Iterator[Tables]) -> None:
    for events, _ in shards:
        long = events.drop_nulls("numeric_value")
        _append(folder / "events.csv", long.pivot("code", values="numeric_value"))


def _as_mimic(folder: Path, shards: Iterator[Tables]) -> None:
    for events, _ in shards:
        who = events.select("subject_id").unique()
        patients = who.with_columns(gender=pl.lit("F"), anchor_age=60, anchor_year=2009, dod=None)
        facts = "admission_type", "admission_location", "discharge_location", "insurance"
        admissions = who.with_columns(
            hadm_id="subject_id",
            admittime=pl.lit(START).cast(TIME),
            dischtime=pl.lit(START + DAY).cast(TIME),
            deathtime=None,
            edregtime=None,
            **dict.fromkeys([*facts, "language", "marital_status", "race"], pl.lit("OTHER")),
        )
        charts = events.drop_nulls("numeric_value").select(
            "subject_id",
            charttime="time",
            storetime=pl.col("time") + pl.duration(minutes=20),
            itemid="code",
            value="numeric_value",
            valuenum="numeric_value",
            valueuom=pl.lit("bpm"),
        )
        tables = {"patients": patients, "admissions": admissions, "chartevents": charts}
        for name, table in tables.items():
            _append(folder / f"{name}.csv", table)


def _as_omop(folder: Path, shards: Iterator[Tables]) -> None:
    for events, _ in shards:
        person = events.select(person_id=pl.col("subject_id").unique()).with_columns(
            year_of_birth=1970, gender_concept_id=8532, race_concept_id=0, ethnicity_concept_id=0
        )
        conditions = events.filter(pl.col("code").str.starts_with("DX")).select(
            person_id="subject_id",
            condition_concept_id=pl.col("code").hash() % 10**7,
            condition_start_date=pl.col("time").dt.date(),
        )
        _append(folder / "person.csv", person)
        _append(folder / "condition_occurrence.csv", conditions)


def _as_physionet(folder: Path, shards: Iterator[Tables]) -> None:
    line = pl.format("{},{},{}", pl.col("time").dt.strftime("%H:%M"), "code", "numeric_value")
    with zipfile.ZipFile(folder / "set-a.zip", "w") as archive:
        for events, _ in shards:
            stays = events.drop_nulls().group_by("subject_id").agg(line.str.join("\n"))
            for subject, text in stays.rows():
                archive.writestr(f"set-a/{subject}.txt", f"Time,Parameter,Value\n{text}\n")


FORMS: dict[str, Callable[[Path, Iterator[Tables]], None]] = {
    "meds": _as_meds,
    "long CSV": _as_long_csv,
    "wide CSV": _as_wide_csv,
    "mimic": _as_mimic,
    "omop": _as_omop,
    "physionet2012": _as_physionet,
}


def _append(path: Path, table: pl.DataFrame) -> None:
    with open(path, "ab") as file:
        table.write_csv(file, include_header=not file.tell(), datetime_format="%Y-%m-%d %H:%M:%S")


@cache
def _diagnoses() -> pl.Series:
    leaves = np.arange(20_000) * 7919 % 20_000
    return pl.Series([f"DX//{chr(65 + n // 1000)}{n // 10 % 100:02}.{n % 10}" for n in leaves])


def _events(
    ids: np.ndarray, time: np.ndarray, names: pl.Series, code: np.ndarray, value: np.ndarray
) -> pl.DataFrame:
    columns = {
        "subject_id": ids.repeat(code.shape[1]),
        "time": pl.Series(time.ravel()).cast(TIME),
        "code": names.gather(code.ravel()),
        "numeric_value": pl.Series(value.ravel().astype(np.float32), nan_to_null=True),
    }
    return pl.DataFrame(columns)


def _event(ids: np.ndarray, time: int | None, code: str) -> pl.DataFrame:
    at = pl.lit(time, pl.Int64).cast(TIME)
    return pl.DataFrame({"subject_id": ids}).with_columns(time=at, code=pl.lit(code))


def _with_stays(events: pl.DataFrame, ids: np.ndarray, span: int, dies: np.ndarray) -> pl.DataFrame:
    ends = _event(ids[dies], START + span, "MEDS_DEATH"), _event(ids, START + span, "DISCHARGE")
    return _sorted([_event(ids, START, "ADMISSION"), events, *ends])


def _sorted(frames: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(frames, how="diagonal").sort("subject_id", maintain_order=True)


def _labels(ids: np.ndarray, time: int | np.ndarray, outcome: np.ndarray) -> pl.DataFrame:
    columns = {"subject_id": ids, "prediction_time": time, "boolean_value": outcome}
    return pl.DataFrame(columns).cast({"prediction_time": pl.Int64}).cast({"prediction_time": TIME})
