"""An outcome cohort, one subject and one index event at a time. Times are whole numbers."""


def outcome_rows(events, offset, gap, horizon, last_day):
    """`events` are one subject's (time, code). Returns its labels by prediction time."""
    rows = {}
    for index in {time for time, code in events if code == "index"}:
        now = index + offset
        outcomes = [time for time, code in events if code == "outcome" and time >= index]
        deaths = [time for time, code in events if code == "MEDS_DEATH"]
        if now + horizon > last_day:
            continue
        if any(time <= now for time in deaths) or any(time <= now + gap for time in outcomes):
            continue
        rows[now] = any(time <= now + horizon for time in outcomes)
    return rows
