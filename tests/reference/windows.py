"""Windowed aggregations by brute force, in plain Python. It shares no code with the package."""

import statistics
import struct
from collections import defaultdict
from datetime import timedelta
from fractions import Fraction

DAY = timedelta(days=1)


def float32(number):
    return struct.unpack("f", struct.pack("f", number))[0]


def at_instant(points, choose):
    instant = choose(time for time, _ in points)
    return statistics.fmean(value for time, value in points if time == instant)


def slope(points):
    if len({time for time, _ in points}) < 2:
        return None
    tick = timedelta(microseconds=1)
    days = [Fraction((time - points[0][0]) // tick, DAY // tick) for time, _ in points]
    values = [Fraction(value) for _, value in points]
    mean_day, mean_value = sum(days) / len(days), sum(values) / len(values)
    rise = sum((x - mean_day) * (y - mean_value) for x, y in zip(days, values, strict=True))
    return float(rise / sum((x - mean_day) ** 2 for x in days))


OF_EVENTS = {
    "count": lambda times, now: len(times),
    "present": lambda times, now: 1,
    "recency": lambda times, now: (now - max(times)) / DAY,
}
OF_VALUES = {
    "value_count": len,
    "sum": sum,
    "sum_squares": lambda values: sum(value**2 for value in values),
    "mean": statistics.fmean,
    "std": lambda values: statistics.stdev(values) if len(values) > 1 else None,
    "min": min,
    "max": max,
    "median": statistics.median,
}
OF_POINTS = {
    "first": lambda points: at_instant(points, min),
    "last": lambda points: at_instant(points, max),
    "slope": slope,
}
AGGREGATIONS = [*OF_EVENTS, *OF_VALUES, *OF_POINTS]


def aggregate(events, now):
    results = {name: f([e["time"] for e in events], now) for name, f in OF_EVENTS.items()}
    points = [
        (event["time"], float32(event["numeric_value"]))
        for event in events
        if event.get("numeric_value") is not None
    ]
    if points:
        results |= {name: f([value for _, value in points]) for name, f in OF_VALUES.items()}
        results |= {name: f(points) for name, f in OF_POINTS.items()}
    return {name: result for name, result in results.items() if result is not None}


def windowed(events, rows, windows):
    """The cells that are not empty, by (subject, time, "code/window/aggregation").

    `windows` maps a name to a test of an event's time and a row.
    """
    by_subject = defaultdict(list)
    for event in events:
        by_subject[event["subject_id"]].append(event)
    cells = {}
    for row in rows:
        now = row["prediction_time"]
        for window, holds in windows.items():
            by_code = defaultdict(list)
            for event in by_subject[row["subject_id"]]:
                if event["time"] is None or event["time"] > now:
                    continue
                if (event.get("known_time") or now) <= now and holds(event["time"], row):
                    by_code[event["code"]].append(event)
            for code, seen in by_code.items():
                for name, value in aggregate(seen, now).items():
                    cells[row["subject_id"], now, f"{code}/{window}/{name}"] = value
    return cells


def aged(near, far):
    """Ages from `near` up to but without `far`, which is None for no limit."""

    def holds(time, row):
        age = row["prediction_time"] - time
        return age >= near and (far is None or age < far)

    return holds


def in_stay(time, row):
    return time >= row["stay_start"]
