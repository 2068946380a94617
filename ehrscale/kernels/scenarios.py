"""Simulated records for the cohorts that are found in events. `signal` scales what is planted."""

import numpy as np

from ehrscale.kernels.jit import Array, kernel
from ehrscale.kernels.simulation import (
    DAY,
    DEATH,
    FIRST_DIAGNOSIS,
    FIRST_DRUG,
    FIRST_LAB,
    MAX_EVENTS,
    MINUTE,
    OUTPATIENT,
    PANEL_SIZE,
    PANELS,
    YEAR,
    Frequencies,
    Records,
    be_born,
    normal,
    rank,
    reading,
    record,
    uniform,
)

HOSPITAL, ADVERSE_DRUG_EVENT, IMPLANT = range(3)
HOUR = 60 * MINUTE

# These codes are numbered after those of `simulation`.
CODES = (
    *("OBSERVATION_START", "OBSERVATION_END", "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE"),
    *("VITAL//pulse", "VITAL//systolic", "VITAL//temperature"),
    *("LAB//creatinine", "LAB//urea", "LAB//pH", "LAB//lactate"),
    *("DIAGNOSIS//I95.2", "DIAGNOSIS//I95.0", "DIAGNOSIS//I95.1", "DIAGNOSIS//I95.9"),
    "PROCEDURE//implant",
)
(
    OBSERVED_FROM, OBSERVED_TO, ADMISSION, DISCHARGE, PULSE, SYSTOLIC, TEMPERATURE,
    CREATININE, UREA, PH, LACTATE, TARGET, FIRST_SIBLING,
) = range(FIRST_LAB + PANELS * PANEL_SIZE, FIRST_LAB + PANELS * PANEL_SIZE + 13)  # fmt: skip
CULPRIT_DRUG, PEAKING_LAB, ORDERED_LAB = FIRST_DRUG + 5, FIRST_LAB + 1, FIRST_LAB + 60
IMPLANTED, LONG_TERM_DRUG, LATE_DIAGNOSIS = FIRST_SIBLING + 3, FIRST_DRUG + 40, FIRST_DIAGNOSIS + 12


@kernel
def simulate_scenario(
    scenario: int,
    signal: float,
    subjects: Array,
    seeds: Array,
    frequencies: Frequencies,
    records: Records,
) -> tuple[int, int]:
    """Simulate subjects while there is room. Returns the subjects and events made."""
    done = n = 0
    stream = np.empty(1, np.uint64)
    while done < len(subjects) and n + MAX_EVENTS <= len(records.time):
        stream[0] = seeds[done]
        now, birth, end = be_born(stream, records, n)
        if scenario == HOSPITAL:
            end = _be_admitted(stream, signal, frequencies, records, end, now, birth)
        elif scenario == IMPLANT:
            end = _await_implant(stream, signal, frequencies, records, end, now)
        else:
            end = _react_to_drugs(stream, signal, frequencies, records, end, now)
        records.subject[n:end] = subjects[done]
        done, n = done + 1, end
    return done, n


@kernel
def _be_admitted(
    stream: Array,
    signal: float,
    frequencies: Frequencies,
    records: Records,
    n: int,
    now: int,
    birth: int,
) -> int:
    """Stays over two years of observation. A frail subject dies or comes back more often."""
    n = record(records, n, now, OBSERVED_FROM, np.nan)
    last_day, frailty = now + 2 * YEAR, normal(stream) + 0.02 * ((now - birth) / YEAR - 55)
    now += int(uniform(stream) * 500 * 1440) * MINUTE
    for _ in range(8):
        hours = 20 + int(min(np.exp(4.2 + 0.5 * normal(stream)), 300))
        is_sour = uniform(stream) < 0.25
        n = record(records, n, now, ADMISSION, np.nan)
        n = _be_monitored(stream, signal, records, n, now, hours, frailty, is_sour)
        now += hours * HOUR + int(uniform(stream) * 60) * MINUTE
        n = record(records, n, now, DISCHARGE, np.nan)
        for _ in range(2 + int(4 * uniform(stream))):
            n = record(
                records, n, now, FIRST_DIAGNOSIS + rank(stream, frequencies.diagnoses), np.nan
            )
        if _happens(stream, -3.0 + signal * (0.8 * frailty + 2.0 * is_sour - 0.5)):
            return record(records, record(records, n, now, DEATH, np.nan), now, OBSERVED_TO, np.nan)
        is_soon = _happens(stream, -1.8 + signal * 0.9 * frailty)
        now += (
            int((1 + 28 * uniform(stream) if is_soon else 31 + 1500 * uniform(stream)) * 24) * HOUR
        )
        if now + 15 * DAY > last_day:
            break
    return record(records, n, last_day, OBSERVED_TO, np.nan)


@kernel
def _be_monitored(
    stream: Array,
    signal: float,
    records: Records,
    n: int,
    start: int,
    hours: int,
    frailty: float,
    is_sour: bool,
) -> int:
    """Kidney injury follows a climb in urea and a passing dip in pressure, whatever their levels.

    In a sour stay the pH falls and later the lactate rises. Others may have the reverse.
    """
    climb, dip = normal(stream), uniform(stream) < 0.3
    is_injured = _happens(stream, -1.6 + signal * (1.2 * climb + 1.8 * dip - 0.5))
    onset = (50 + 30 * uniform(stream)) if uniform(stream) < 0.9 else 40 * uniform(stream)
    kidney, urea, pressure = 0.6 + 0.6 * uniform(stream), 25 + 6 * normal(stream), normal(stream)
    is_reversed = not is_sour and uniform(stream) < 0.33
    for hour in range(hours):
        clock = start + hour * HOUR + int(1 + 50 * uniform(stream)) * MINUTE
        if hour < 48 or hour % 4 == 0:
            low = 25 * max(1 - abs(hour - 24) / 12, 0) * dip
            n = record(records, n, clock, PULSE, np.rint(85 + 6 * frailty + 9 * normal(stream)))
            systolic = 120 + 12 * pressure - low + 7 * normal(stream)
            n = record(records, n, clock, SYSTOLIC, np.rint(systolic))
        if hour % 6 == 0:
            early, late = 6 <= hour < 18, 30 <= hour < 42
            acid = (is_sour and early) or (is_reversed and late)
            lactate = (is_sour and late) or (is_reversed and early)
            rise = min(max(hour - onset, 0) / 12, 1) * 0.8 * is_injured
            for code, value in (
                (TEMPERATURE, 37 + 0.4 * normal(stream)),
                (CREATININE, kidney * (1 + rise) + 0.03 * normal(stream)),
                (UREA, max(urea + climb * (min(hour, 48) - 48) / 8 + 1.5 * normal(stream), 2)),
                (PH, 7.4 - 0.15 * acid + 0.025 * normal(stream)),
                (LACTATE, np.exp(0.2 + 1.1 * lactate + 0.2 * normal(stream))),
            ):
                n = record(records, n, clock, code, np.rint(100 * value) / 100)
    return n


@kernel
def _react_to_drugs(
    stream: Array, signal: float, frequencies: Frequencies, records: Records, n: int, now: int
) -> int:
    """Visits for 120 days, low blood pressure, and then its diagnosis again at later visits.

    Where a drug is the cause, that drug is more often recent, one lab more often peaks, and
    another is more often ordered.
    """
    index, is_adverse = now + 120 * DAY + 10 * HOUR, uniform(stream) < 0.2
    shift = signal * (1.0 if is_adverse else 0.0)
    for _ in range(2 + int(10 * uniform(stream))):
        clock = now + int(uniform(stream) * 120 * 1440) * MINUTE
        n = record(records, n, clock, OUTPATIENT, np.nan)
        for _ in range(1 + int(3 * uniform(stream))):
            n = record(
                records, n, clock, FIRST_DIAGNOSIS + rank(stream, frequencies.diagnoses), np.nan
            )
            n = record(records, n, clock, FIRST_DRUG + rank(stream, frequencies.drugs), np.nan)
        panel = FIRST_LAB + PANEL_SIZE * (1 + rank(stream, frequencies.panels) % (PANELS - 1))
        for code in range(panel, panel + PANEL_SIZE):
            n = record(records, n, clock, code, reading(code, normal(stream)))
    if uniform(stream) < 0.7:
        age = (
            6 * uniform(stream) if _happens(stream, -2 + 2.5 * shift) else 14 + 75 * uniform(stream)
        )
        n = record(records, n, index - HOUR - int(age * 24) * HOUR, CULPRIT_DRUG, np.nan)
    if uniform(stream) < 0.6:
        count, peaks = 5 + int(6 * uniform(stream)), _happens(stream, -2 + 3 * shift)
        level, middle = normal(stream), 2 + int((count - 4) * uniform(stream))
        for step in range(count):
            shape = 2.5 * max(1 - abs(step - middle) / 2, 0) if peaks else 2.5 * step / count
            value = reading(PEAKING_LAB, level + shape + 0.3 * normal(stream))
            n = record(records, n, index - (count - step) * 6 * DAY, PEAKING_LAB, value)
    if _happens(stream, -2 + 1.5 * shift):
        n = record(records, n, index - 3 * DAY, ORDERED_LAB, reading(ORDERED_LAB, normal(stream)))
    for visit in range(1 + int(5 * uniform(stream))):
        is_target = is_adverse and (visit == 0 or uniform(stream) < 0.7)
        code = TARGET if is_target else FIRST_SIBLING + int(3 * uniform(stream))
        n = record(records, record(records, n, index, OUTPATIENT, np.nan), index, code, np.nan)
        index += int(5 + 30 * uniform(stream)) * DAY
    return n


@kernel
def _await_implant(
    stream: Array, signal: float, frequencies: Frequencies, records: Records, n: int, now: int
) -> int:
    """Two years of claims, an implant, and perhaps an admission in the year after it.

    That is likelier with one drug's regular refills, or with one diagnosis in the last month.
    """
    n, index = record(records, n, now, OBSERVED_FROM, np.nan), now + 2 * YEAR
    for _ in range(5 + int(35 * uniform(stream))):
        clock = now + int(uniform(stream) * 730) * DAY
        diagnosis, drug = rank(stream, frequencies.diagnoses), rank(stream, frequencies.drugs)
        for code in (OUTPATIENT, FIRST_DIAGNOSIS + diagnosis, FIRST_DRUG + drug):
            n = record(records, n, clock, code, np.nan)
    refills, is_late = uniform(stream) < 0.3, uniform(stream) < 0.25
    for month in range(24 * refills):
        if uniform(stream) < 0.5:
            n = record(records, n, now + (15 + 30 * month) * DAY, LONG_TERM_DRUG, np.nan)
    # Those who lack the late diagnosis have it earlier, so a total count cannot tell.
    age = 1 + 28 * uniform(stream) if is_late else 31 + 680 * uniform(stream)
    n = record(records, n, index - int(age) * DAY, LATE_DIAGNOSIS, np.nan)
    n = record(records, n, index, IMPLANTED, np.nan)
    if _happens(stream, -0.4 + signal * (1.8 * refills + 1.8 * is_late - 1)):
        n = record(records, n, index + int(1 + 360 * uniform(stream)) * DAY, ADMISSION, np.nan)
    return record(records, n, index + 400 * DAY, OBSERVED_TO, np.nan)


@kernel
def _happens(stream: Array, logit: float) -> bool:
    return bool(uniform(stream) < 1 / (1 + np.exp(-logit)))
