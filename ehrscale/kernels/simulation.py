"""Simulated health records.

Each subject has a random `stream` of its own, so no partitioning changes its records. Every draw
advances that stream, so the order of the draws must stay. `n` is the next free position in the
records, and a function that adds events returns the new one.
"""

from typing import NamedTuple

import numpy as np

from ehrscale.kernels.jit import Array, borrowing, kernel

# Codes are numbered: these seven, then diagnoses, drugs and labs, each by falling frequency.
FEMALE, MALE, BIRTH, DEATH, OUTPATIENT, EMERGENCY, INPATIENT = range(7)
DIAGNOSES, DRUGS, PANELS, PANEL_SIZE = 3000, 1700, 50, 6
FIRST_DIAGNOSIS = 7
FIRST_DRUG = FIRST_DIAGNOSIS + DIAGNOSES
FIRST_LAB = FIRST_DRUG + DRUGS

# What the outcome depends on, besides age and the time since the last emergency.
COUNTED_DIAGNOSIS = FIRST_DIAGNOSIS + 2
DRIFTING_LAB = FIRST_LAB
# Of these two drugs, the one that is given last raises or lowers the risk.
RISKY_IF_LATER, SAFE_IF_LATER = FIRST_DRUG + 1, FIRST_DRUG + 2

MINUTE = 60_000_000
DAY = 1440 * MINUTE
YEAR = 365 * DAY
NO_TIME = np.iinfo(np.int64).min
MAX_VISITS = 400
MAX_EVENTS_PER_VISIT = 64
MAX_EVENTS = MAX_VISITS * MAX_EVENTS_PER_VISIT + 3  # The three are sex, birth and death.


class Frequencies(NamedTuple):
    """Ranks repeated in proportion to their frequency, so that a draw is one lookup.

    Attributes:
        diagnoses: Ranks under `DIAGNOSES`.
        drugs: Ranks under `DRUGS`.
        panels: Ranks under `PANELS`. A panel is `PANEL_SIZE` lab tests that are taken together.
    """

    diagnoses: Array
    drugs: Array
    panels: Array


class Records(NamedTuple):
    """Room for simulated events.

    Attributes:
        subject: The subject's id.
        time: Microseconds, or `NO_TIME` for a static fact.
        code: The code's number.
        value: NaN for none.
    """

    subject: Array
    time: Array
    code: Array
    value: Array


class Visits(NamedTuple):
    """Room for simulated visits, from which labels are made.

    Attributes:
        subject: The subject's id.
        end: The time of the visit's last event.
        outcome: Its label.
        is_index: Whether it is the one visit at which its subject is predicted.
    """

    subject: Array
    end: Array
    outcome: Array
    is_index: Array


class _Traits(NamedTuple):
    """Room for what stays the same throughout one subject's records."""

    chronic: Array  # The ranks of its usual diagnoses.
    regular: Array  # The ranks of its usual drugs.
    level: Array  # Each lab test's z-score at the start.
    drift: Array  # In standard deviations per year.


@kernel
def simulate(
    subjects: Array, seeds: Array, frequencies: Frequencies, records: Records, visits: Visits
) -> tuple[int, int, int]:
    """Simulate years of visits for one subject after another, while there is room.

    Args:
        subjects: Their ids.
        seeds: A uint64 for each.
        frequencies: How common the codes are.
        records: Filled from its start. A subject needs room for `MAX_EVENTS`.
        visits: Likewise, with `MAX_VISITS`.

    Returns:
        The numbers of subjects, events and visits that were made.
    """
    done = n_events = n_visits = 0
    stream = np.empty(1, np.uint64)
    labs = PANELS, PANEL_SIZE
    traits = _Traits(np.empty(4, np.int64), np.empty(4, np.int64), np.empty(labs), np.empty(labs))
    while (
        done < len(subjects)
        and n_events + MAX_EVENTS <= len(records.time)
        and n_visits + MAX_VISITS <= len(visits.end)
    ):
        stream[0] = seeds[done]
        events_end, visits_end = _simulate_subject(
            stream, frequencies, traits, records, n_events, visits, n_visits
        )
        records.subject[n_events:events_end] = subjects[done]
        visits.subject[n_visits:visits_end] = subjects[done]
        done, n_events, n_visits = done + 1, events_end, visits_end
    return done, n_events, n_visits


@borrowing
def _simulate_subject(
    stream: Array,
    frequencies: Frequencies,
    traits: _Traits,
    records: Records,
    n: int,
    visits: Visits,
    v: int,
) -> tuple[int, int]:
    """Append one subject's events from position `n`, and visits from position `v`. Return both."""
    now, birth, n = record_birth(stream, records, n)
    planned = min(1 + int(np.exp(2.2 + 0.9 * normal(stream))), MAX_VISITS)
    index = planned - 1 - int(uniform(stream) * 0.2 * planned)
    mean_gap_days = 365 * (1 + 7 * uniform(stream)) / planned
    chronic, regular, level, drift = traits
    for i in range(len(chronic)):
        chronic[i] = draw_rank(stream, frequencies.diagnoses)
    for i in range(len(regular)):
        regular[i] = draw_rank(stream, frequencies.drugs)
    level[:] = np.nan
    began = now
    # What the outcome depends on.
    last_emergency = now - 50 * YEAR
    diagnosis_count = 0
    drug_order = lab_trend = 0.0

    for visit in range(planned):
        now += (1 + int(-np.log(uniform(stream)) * mean_gap_days)) * DAY
        clock = now + (420 + int(uniform(stream) * 600)) * MINUTE
        draw = uniform(stream)
        if draw < 0.07:
            kind = INPATIENT
        elif draw < 0.22:
            kind = EMERGENCY
            last_emergency = clock
        else:
            kind = OUTPATIENT
        intensity = 2 if kind == INPATIENT else 1
        n = record(records, n, clock, kind, np.nan)

        for _ in range(intensity * int(0.5 + 2.6 * uniform(stream))):
            clock += (5 + int(uniform(stream) * 40)) * MINUTE
            panel = draw_rank(stream, frequencies.panels)
            for test in range(PANEL_SIZE):
                if np.isnan(level[panel, test]):
                    level[panel, test], drift[panel, test] = normal(stream), 0.3 * normal(stream)
                score = level[panel, test] + drift[panel, test] * (now - began) / YEAR
                code = FIRST_LAB + panel * PANEL_SIZE + test
                n = record(records, n, clock, code, lab_result(code, score + 0.25 * normal(stream)))
                if code == DRIFTING_LAB:
                    lab_trend = drift[panel, test]

        clock += (5 + int(uniform(stream) * 40)) * MINUTE
        for _ in range(intensity * (1 + int(4 * uniform(stream)))):
            code = FIRST_DIAGNOSIS + _usual_or_new(stream, chronic, frequencies.diagnoses)
            n = record(records, n, clock, code, np.nan)
            diagnosis_count += code == COUNTED_DIAGNOSIS
        for _ in range(intensity * int(5.5 * uniform(stream))):
            clock += MINUTE
            code = FIRST_DRUG + _usual_or_new(stream, regular, frequencies.drugs)
            n = record(records, n, clock, code, np.nan)
            if code == RISKY_IF_LATER:
                drug_order = 1.0
            elif code == SAFE_IF_LATER:
                drug_order = -1.0

        age = (now - birth) / YEAR
        recency = np.exp(-(clock - last_emergency) / (60.0 * DAY))
        logit = -3.8 + 0.025 * (age - 55) + 0.7 * np.log1p(diagnosis_count)
        logit += 1.8 * recency + 3.0 * lab_trend + 0.8 * drug_order
        outcome = uniform(stream) < 1 / (1 + np.exp(-logit))
        visits.end[v], visits.outcome[v], visits.is_index[v] = clock, outcome, visit == index
        v += 1
        if visit >= index and uniform(stream) < (0.3 if outcome else 0.0003 * age):
            death = clock + (1 + int(uniform(stream) * 180)) * DAY
            return record(records, n, death, DEATH, np.nan), v
    return n, v


@borrowing
def record_birth(stream: Array, records: Records, n: int) -> tuple[int, int, int]:
    """Record a sex and a birth, for a subject who is 18 to 85 when its records begin.

    Args:
        stream: The subject's random state.
        records: The events so far.
        n: The next free position in them.

    Returns:
        When the records begin, the time of the birth, and the new `n`.
    """
    now = 42 * YEAR + int(uniform(stream) * 8 * 365) * DAY
    birth = now - int((18 + 67 * uniform(stream)) * 365) * DAY
    n = record(records, n, NO_TIME, FEMALE if uniform(stream) < 0.52 else MALE, np.nan)
    return now, birth, record(records, n, birth, BIRTH, np.nan)


@borrowing
def record(records: Records, n: int, time: int, code: int, value: float) -> int:
    """Add one event.

    Args:
        records: The events so far.
        n: The next free position in them.
        time: In microseconds.
        code: The code's number.
        value: NaN for none.

    Returns:
        The new `n`.
    """
    records.time[n], records.code[n], records.value[n] = time, code, value
    return n + 1


@borrowing
def lab_result(code: int, score: float) -> float:
    """Turn a z-score into a lab result.

    Args:
        code: The test, which decides the scale.
        score: Standard deviations from its usual result.

    Returns:
        A positive number, rounded as a laboratory would.
    """
    usual = 2 + code * 37 % 140  # An arbitrary level for each test.
    return float(np.rint(100 * usual * np.exp(0.15 * score)) / 100)


@borrowing
def _usual_or_new(stream: Array, usual: Array, ranks: Array) -> int:
    return draw_rank(stream, usual if uniform(stream) < 0.45 else ranks)


@borrowing
def draw_rank(stream: Array, ranks: Array) -> int:
    """Draw a code's rank by its frequency.

    Args:
        stream: The subject's random state.
        ranks: One of the arrays of `Frequencies`.

    Returns:
        One of `ranks`.
    """
    return int(ranks[int(uniform(stream) * len(ranks))])


@borrowing
def normal(stream: Array) -> float:
    """Draw from a standard normal, by the method of Box and Muller.

    Args:
        stream: The subject's random state.

    Returns:
        The draw.
    """
    return float(np.sqrt(-2 * np.log(uniform(stream))) * np.cos(2 * np.pi * uniform(stream)))


@borrowing
def uniform(stream: Array) -> float:
    """Draw the top bits of Knuth's 64-bit linear congruential generator.

    Args:
        stream: An array of one uint64, which is advanced in place.

    Returns:
        A number strictly between 0 and 1.
    """
    stream[0] = stream[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return (float(stream[0] >> np.uint64(12)) + 0.5) / 2.0**52
