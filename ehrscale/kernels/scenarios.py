"""Simulated records for the cohorts that are found in events, with the conventions of `simulation`.

Each scenario plants a link between the records and the outcome, for a family of features to find.
"""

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
    draw_rank,
    lab_result,
    normal,
    record,
    record_birth,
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
_FIRST_CODE = FIRST_LAB + PANELS * PANEL_SIZE
OBSERVED_FROM = _FIRST_CODE + CODES.index("OBSERVATION_START")
OBSERVED_TO = _FIRST_CODE + CODES.index("OBSERVATION_END")
ADMISSION = _FIRST_CODE + CODES.index("HOSPITAL_ADMISSION")
DISCHARGE = _FIRST_CODE + CODES.index("HOSPITAL_DISCHARGE")
PULSE = _FIRST_CODE + CODES.index("VITAL//pulse")
SYSTOLIC = _FIRST_CODE + CODES.index("VITAL//systolic")
TEMPERATURE = _FIRST_CODE + CODES.index("VITAL//temperature")
CREATININE = _FIRST_CODE + CODES.index("LAB//creatinine")
UREA = _FIRST_CODE + CODES.index("LAB//urea")
PH = _FIRST_CODE + CODES.index("LAB//pH")
LACTATE = _FIRST_CODE + CODES.index("LAB//lactate")
# I95.2 is hypotension due to drugs. Its three siblings, which follow it, are other hypotension.
DRUG_HYPOTENSION = _FIRST_CODE + CODES.index("DIAGNOSIS//I95.2")
FIRST_SIBLING = _FIRST_CODE + CODES.index("DIAGNOSIS//I95.0")
IMPLANTED = _FIRST_CODE + CODES.index("PROCEDURE//implant")

# The codes of `simulation` in which a signal is planted.
CULPRIT_DRUG = FIRST_DRUG + 5
PEAKING_LAB = FIRST_LAB + 1
ORDERED_LAB = FIRST_LAB + 60
LONG_TERM_DRUG = FIRST_DRUG + 40
LATE_DIAGNOSIS = FIRST_DIAGNOSIS + 12


@kernel
def simulate_scenario(
    scenario: int,
    signal: float,
    subjects: Array,
    seeds: Array,
    frequencies: Frequencies,
    records: Records,
) -> tuple[int, int]:
    """Simulate one subject after another, while there is room.

    Args:
        scenario: `HOSPITAL`, `ADVERSE_DRUG_EVENT` or `IMPLANT`.
        signal: Scales what is planted. With 0, the records tell nothing of the outcome.
        subjects: Their ids.
        seeds: A uint64 for each.
        frequencies: How common the codes are.
        records: Filled from its start. A subject needs room for `MAX_EVENTS`.

    Returns:
        The numbers of subjects and events that were made.
    """
    done = n = 0
    stream = np.empty(1, np.uint64)
    while done < len(subjects) and n + MAX_EVENTS <= len(records.time):
        stream[0] = seeds[done]
        now, birth, end = record_birth(stream, records, n)
        if scenario == HOSPITAL:
            end = _hospital_subject(stream, signal, frequencies, records, end, now, birth)
        elif scenario == IMPLANT:
            end = _implant_subject(stream, signal, frequencies, records, end, now)
        else:
            end = _adverse_event_subject(stream, signal, frequencies, records, end, now)
        records.subject[n:end] = subjects[done]
        done, n = done + 1, end
    return done, n


@kernel
def _hospital_subject(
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
    last_day = now + 2 * YEAR
    frailty = normal(stream) + 0.02 * ((now - birth) / YEAR - 55)
    now += int(uniform(stream) * 500 * 1440) * MINUTE
    for _ in range(8):
        hours = 20 + int(min(np.exp(4.2 + 0.5 * normal(stream)), 300))
        has_acidosis = uniform(stream) < 0.25
        n = record(records, n, now, ADMISSION, np.nan)
        n = _monitor_stay(stream, signal, records, n, now, hours, frailty, has_acidosis)
        now += hours * HOUR + int(uniform(stream) * 60) * MINUTE
        n = record(records, n, now, DISCHARGE, np.nan)
        for _ in range(2 + int(4 * uniform(stream))):
            diagnosis = FIRST_DIAGNOSIS + draw_rank(stream, frequencies.diagnoses)
            n = record(records, n, now, diagnosis, np.nan)
        if _happens(stream, -3.0 + signal * (0.8 * frailty + 2.0 * has_acidosis - 0.5)):
            n = record(records, n, now, DEATH, np.nan)
            return record(records, n, now, OBSERVED_TO, np.nan)
        is_soon = _happens(stream, -1.8 + signal * 0.9 * frailty)
        days_away = 1 + 28 * uniform(stream) if is_soon else 31 + 1500 * uniform(stream)
        now += int(days_away * 24) * HOUR
        if now + 15 * DAY > last_day:  # The longest stay is under 15 days.
            break
    return record(records, n, last_day, OBSERVED_TO, np.nan)


@kernel
def _monitor_stay(
    stream: Array,
    signal: float,
    records: Records,
    n: int,
    start: int,
    hours: int,
    frailty: float,
    has_acidosis: bool,
) -> int:
    """One stay's vital signs and labs.

    Kidney injury follows a climb in urea and a passing dip in pressure, whatever their levels.
    With acidosis, the pH falls and later the lactate rises. Other stays may have the reverse.
    """
    climb = normal(stream)
    dips = uniform(stream) < 0.3
    is_injured = _happens(stream, -1.6 + signal * (1.2 * climb + 1.8 * dips - 0.5))
    onset_hour = (50 + 30 * uniform(stream)) if uniform(stream) < 0.9 else 40 * uniform(stream)
    creatinine = 0.6 + 0.6 * uniform(stream)
    urea = 25 + 6 * normal(stream)
    pressure = normal(stream)
    is_reversed = not has_acidosis and uniform(stream) < 0.33
    for hour in range(hours):
        clock = start + hour * HOUR + int(1 + 50 * uniform(stream)) * MINUTE
        if hour < 48 or hour % 4 == 0:
            dip = 25 * max(1 - abs(hour - 24) / 12, 0) if dips else 0.0
            n = record(records, n, clock, PULSE, np.rint(85 + 6 * frailty + 9 * normal(stream)))
            systolic = 120 + 12 * pressure - dip + 7 * normal(stream)
            n = record(records, n, clock, SYSTOLIC, np.rint(systolic))
        if hour % 6 == 0:
            early, late = 6 <= hour < 18, 30 <= hour < 42
            ph_is_low = (has_acidosis and early) or (is_reversed and late)
            lactate_is_high = (has_acidosis and late) or (is_reversed and early)
            rise = min(max(hour - onset_hour, 0) / 12, 1) * 0.8 if is_injured else 0.0
            for code, value in (
                (TEMPERATURE, 37 + 0.4 * normal(stream)),
                (CREATININE, creatinine * (1 + rise) + 0.03 * normal(stream)),
                # It reaches `urea` at hour 48, so its last level does not show the climb.
                (UREA, max(urea + climb * (min(hour, 48) - 48) / 8 + 1.5 * normal(stream), 2)),
                (PH, 7.4 - 0.15 * ph_is_low + 0.025 * normal(stream)),
                (LACTATE, np.exp(0.2 + 1.1 * lactate_is_high + 0.2 * normal(stream))),
            ):
                n = record(records, n, clock, code, np.rint(100 * value) / 100)
    return n


@kernel
def _adverse_event_subject(
    stream: Array, signal: float, frequencies: Frequencies, records: Records, n: int, now: int
) -> int:
    """Visits for 120 days, low blood pressure, and then its diagnosis again at later visits.

    Where a drug is the cause, that drug is more often recent, one lab more often peaks, and
    another is more often ordered.
    """
    index = now + 120 * DAY + 10 * HOUR
    is_adverse = uniform(stream) < 0.2
    shift = signal if is_adverse else 0.0
    for _ in range(2 + int(10 * uniform(stream))):
        clock = now + int(uniform(stream) * 120 * 1440) * MINUTE
        n = record(records, n, clock, OUTPATIENT, np.nan)
        for _ in range(1 + int(3 * uniform(stream))):
            diagnosis = FIRST_DIAGNOSIS + draw_rank(stream, frequencies.diagnoses)
            n = record(records, n, clock, diagnosis, np.nan)
            drug = FIRST_DRUG + draw_rank(stream, frequencies.drugs)
            n = record(records, n, clock, drug, np.nan)
        # Any panel but the first, which holds PEAKING_LAB.
        panel = FIRST_LAB + PANEL_SIZE * (1 + draw_rank(stream, frequencies.panels) % (PANELS - 1))
        for code in range(panel, panel + PANEL_SIZE):
            n = record(records, n, clock, code, lab_result(code, normal(stream)))
    if uniform(stream) < 0.7:
        is_recent = _happens(stream, -2 + 2.5 * shift)
        days_ago = 6 * uniform(stream) if is_recent else 14 + 75 * uniform(stream)
        n = record(records, n, index - HOUR - int(days_ago * 24) * HOUR, CULPRIT_DRUG, np.nan)
    if uniform(stream) < 0.6:
        count = 5 + int(6 * uniform(stream))
        peaks = _happens(stream, -2 + 3 * shift)
        level = normal(stream)
        middle = 2 + int((count - 4) * uniform(stream))
        for step in range(count):
            shape = 2.5 * max(1 - abs(step - middle) / 2, 0) if peaks else 2.5 * step / count
            value = lab_result(PEAKING_LAB, level + shape + 0.3 * normal(stream))
            n = record(records, n, index - (count - step) * 6 * DAY, PEAKING_LAB, value)
    if _happens(stream, -2 + 1.5 * shift):
        n = record(
            records, n, index - 3 * DAY, ORDERED_LAB, lab_result(ORDERED_LAB, normal(stream))
        )
    for visit in range(1 + int(5 * uniform(stream))):
        is_target = is_adverse and (visit == 0 or uniform(stream) < 0.7)
        code = DRUG_HYPOTENSION if is_target else FIRST_SIBLING + int(3 * uniform(stream))
        n = record(records, n, index, OUTPATIENT, np.nan)
        n = record(records, n, index, code, np.nan)
        index += int(5 + 30 * uniform(stream)) * DAY
    return n


@kernel
def _implant_subject(
    stream: Array, signal: float, frequencies: Frequencies, records: Records, n: int, now: int
) -> int:
    """Two years of claims, an implant, and perhaps an admission in the year after it.

    That is likelier with one drug's regular refills, or with one diagnosis in the last month.
    """
    n = record(records, n, now, OBSERVED_FROM, np.nan)
    index = now + 2 * YEAR
    for _ in range(5 + int(35 * uniform(stream))):
        clock = now + int(uniform(stream) * 730) * DAY
        diagnosis = draw_rank(stream, frequencies.diagnoses)
        drug = draw_rank(stream, frequencies.drugs)
        for code in (OUTPATIENT, FIRST_DIAGNOSIS + diagnosis, FIRST_DRUG + drug):
            n = record(records, n, clock, code, np.nan)
    refills = uniform(stream) < 0.3
    is_late = uniform(stream) < 0.25
    if refills:
        for month in range(24):
            if uniform(stream) < 0.5:
                n = record(records, n, now + (15 + 30 * month) * DAY, LONG_TERM_DRUG, np.nan)
    # Those who lack the late diagnosis have it earlier, so a total count cannot tell.
    days_ago = 1 + 28 * uniform(stream) if is_late else 31 + 680 * uniform(stream)
    n = record(records, n, index - int(days_ago) * DAY, LATE_DIAGNOSIS, np.nan)
    n = record(records, n, index, IMPLANTED, np.nan)
    if _happens(stream, -0.4 + signal * (1.8 * refills + 1.8 * is_late - 1)):
        n = record(records, n, index + int(1 + 360 * uniform(stream)) * DAY, ADMISSION, np.nan)
    return record(records, n, index + 400 * DAY, OBSERVED_TO, np.nan)


@kernel
def _happens(stream: Array, logit: float) -> bool:
    return bool(uniform(stream) < 1 / (1 + np.exp(-logit)))
