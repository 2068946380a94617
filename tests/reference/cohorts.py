"""An outcome cohort, one subject and one index event at a time. Times are whole numbers."""


def outcome_rows(events, offset, gap, horizon, last_day):
    """`events` are one subject's (time, code). Returns its labels by prediction time."""
    rows = {}
    for index in {time for time, code in events if code == "index"}:
        now = index + offset
        outcomes = [time for time, code in events if code == "outcome" and time >= index]
        deaths = [time for time, code in events if code == "MEDS_DEATH"]
        if now > last_day or any(t <= now for t in deaths) or any(t <= now + gap for t in outcomes):
            continue
        end = min(now + horizon, last_day)
        if any(time <= end for time in outcomes):
            rows[now] = True
        elif now + horizon <= last_day and not any(time <= end for time in deaths):
            rows[now] = False
    return rows
