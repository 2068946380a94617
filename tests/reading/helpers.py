"""Reading small files, and following the advice of a message."""

import io
import re
from datetime import date, datetime, timedelta

import pytest
import xlsxwriter
import yaml

from ehrscale.core.errors import DataError

HEADER = "subject_id,time,code,numeric_value"
NOON = "2024-01-13 12:00"


def lines(*rows, header=HEADER):
    return "\n".join([header, *rows, ""])


def with_values(*values):
    """A subject for each value, in this order."""
    return lines(*(f'{n},{NOON},K,"{value}"' for n, value in enumerate(values)))


def with_times(*times):
    return lines(*(f'{n},"{time}",K,1' for n, time in enumerate(times)))


def run_table(project, content=None, name="a.csv", events=None, **table):
    if content is not None:
        project.write(f"events/{name}", content)
    return project.run(table=table, events=events)


def read(project, content=None, name="a.csv", events=None, **table):
    """The stored events, in order of subject and time."""
    return project.stored_events(run_table(project, content, name, events, **table))


def read_source(project, events):
    return project.stored_events(project.run_spec({"name": "p", "events": events}))


def numbers(events):
    return [value and round(value, 4) for value in events["numeric_value"]]


def advice(attempt, key, error=DataError):
    """The settings for a key that the message of a failing attempt offers, word for word."""
    with pytest.raises(error) as caught:
        attempt()
    offers = re.findall(rf"`({key}: [^`]+)`", str(caught.value))
    assert offers, str(caught.value)
    return [yaml.safe_load(offer) for offer in offers]


def last_moment(day):
    return datetime.fromisoformat(day) + timedelta(days=1, microseconds=-1)


def workbook(*rows, date_format="dd/mm/yyyy hh:mm"):
    """Each cell keeps its Python type."""
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"in_memory": True}) as book:
        sheet, stamp = book.add_worksheet(), book.add_format({"num_format": date_format})
        for number, row in enumerate(rows):
            for place, cell in enumerate(row):
                sheet.write(number, place, cell, stamp if isinstance(cell, date) else None)
    return content.getvalue()
