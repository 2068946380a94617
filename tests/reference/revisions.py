"""What a clinician would have seen, from a list of revisions, one row at a time."""

from datetime import datetime


def seen_at(files, subject, now):
    """`files` maps each path to its rows of subject, key, time, code, value, known and status."""
    latest = {}
    for path in sorted(files):
        for line, (who, key, time, code, value, known, status) in enumerate(files[path]):
            if who == subject and (known is None or known <= now):
                order = known or datetime.min, path, line
                if key not in latest or order > latest[key][0]:
                    latest[key] = order, time, code, value, status
    return [
        (time, code, value)
        for _, time, code, value, status in latest.values()
        if status != "void" and time <= now
    ]
