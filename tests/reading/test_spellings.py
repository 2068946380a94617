"""One table in many spellings, with up to 1% of its cells spoilt.

A run gives the clean values for the unspoilt cells, or stops with a message.
"""

import csv
import gzip
import io
import random
import zipfile
from collections import Counter
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ehrscale.core.errors import EhrscaleError
from tests.reading.helpers import HEADER, read, workbook
from tests.support import Project

ROWS = 300
NAMES = HEADER.split(",")
DATES = ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%b-%Y", "%B %d, %Y", "%Y/%m/%d"]
CLOCKS = [" %H:%M", "T%H:%M:%S", " %I:%M %p", " %H.%M.%S"]
MARKERS = ["", "NA", "NULL", "\\N", "#N/A", "NaN"]
SPOILT = [
    ["", "NULL", "1.23457E+11", "x"],
    ["21/01/2024", "01/21/2024", "2024-02-30", "13/06/24", "2024", "45300", "never", ""],
    ["", "NULL", "4.5E+13"],
    ["3,4", "3.4", "1,234", "1.234,5", "1,234.5", "(2.25)", "<0,5", "1e999", "see note", "1 2"],
]


def clean_rows(draw):
    """Some tables are such that hardly a cell shows their mark or their order."""
    value = draw.choice(
        [
            lambda: Decimal(draw.randrange(1001, 1030)) / 1000,
            lambda: Decimal(draw.randrange(1000, 400_000)),
            lambda: Decimal(draw.randrange(-9999, 300_000)) / 100,
            lambda: Decimal(draw.randrange(200)) if draw.random() < 0.98 else Decimal("1.025"),
        ]
    )
    last_day = draw.choice([1, 12, 28, 28, 28])

    def time():
        day = datetime(2024, draw.randint(1, 12), draw.randint(1, last_day))
        return day + timedelta(minutes=30 * draw.randrange(48))

    codes = ["NA", "K", "250.00", "007", "é µ"]
    return [
        [subject, time(), draw.choice(codes), value() if draw.random() < 0.9 else None]
        for subject in range(ROWS)
    ]


def as_texts(draw, rows):
    mark, marker = draw.choice(".,"), draw.choice(MARKERS)
    pattern = draw.choice(DATES) + draw.choice(CLOCKS)
    # With nothing else in its table, 1.234 for a thousand is a decimal to any reader.
    is_grouped = draw.random() < 0.3 and (mark == "." or any(row[3] and row[3] % 1 for row in rows))

    def number(value):
        text = f"{value:,}" if is_grouped else str(value)
        return text if mark == "." else text.translate(str.maketrans(".,", ",."))

    return [
        [str(subject), time.strftime(pattern), code, marker if value is None else number(value)]
        for subject, time, code, value in rows
    ]


def spoil(draw, texts):
    """Returns the rows and columns of the cells that it changed."""
    columns = draw.choice([[1], [3], [0, 1, 2, 3]])
    count = draw.choice([0, 1, ROWS // 100, len(NAMES) * ROWS // 100])
    places = {(draw.randrange(ROWS), draw.choice(columns)) for _ in range(count)}
    strays = [draw.choice(choices) for choices in SPOILT]
    for row, column in places:
        texts[row][column] = strays[column]
    return places


def as_delimited(draw, rows, texts, spoilt):
    separator, encoding = (
        draw.choice(",;\t|"),
        draw.choice(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    )
    title, is_packed = draw.choice([[], [["Laboratory extract"], []]]), draw.random() < 0.3

    def write(chosen):
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows(
            [*title, NAMES, *(texts[n] for n in chosen)]
        )
        content = text.getvalue().encode(encoding)
        return gzip.compress(content) if is_packed else content

    return ".csv.gz" if is_packed else ".csv", write


def as_workbook(draw, rows, texts, spoilt):
    typed_share = draw.choice([0.5, 1])

    def cell(row, column):
        if (row, column) in spoilt or draw.random() > typed_share:
            return texts[row][column]
        value = rows[row][column]
        return float(value) if isinstance(value, Decimal) else value

    return ".xlsx", lambda chosen: workbook(
        NAMES, *([cell(n, c) for c in range(4)] for n in chosen)
    )


def as_parquet(draw, rows, texts, spoilt):
    types = [
        [pa.int32(), pa.uint64(), pa.float64(), pa.decimal128(20, 0), None],
        [pa.timestamp("ms"), pa.timestamp("ns"), pa.timestamp("us", "+00:00"), None],
        [pa.large_string(), pa.binary(), pa.dictionary(pa.int32(), pa.string())],
        [pa.float32(), pa.float64(), pa.decimal128(12, 3), pa.decimal256(50, 3), None],
    ]
    columns = {}
    for place, name in enumerate(NAMES):
        kind = draw.choice(types[place])
        if kind is None or any(column == place for _, column in spoilt):
            columns[name] = pa.array([row[place] for row in texts])
        elif pa.types.is_floating(kind):
            columns[name] = pa.array(
                [None if row[place] is None else float(row[place]) for row in rows], kind
            )
        else:
            columns[name] = pa.array([row[place] for row in rows]).cast(kind)
    as_int96 = draw.random() < 0.3

    def write(chosen):
        content = io.BytesIO()
        table = pa.table(columns).take(list(chosen))
        pq.write_table(table, content, use_deprecated_int96_timestamps=as_int96)
        return content.getvalue()

    return ".parquet", write


def lay_out(draw, project, rows, ending, write):
    count = draw.choice([1, 3])
    pattern = draw.choice(["{}", "_part-{}", "year=202{}/part-0", "deep/er/{}"])
    # Files that are cut by a column's values are as unlike as can be.
    column = draw.choice([0, 1, 3])
    order = sorted(range(ROWS), key=lambda n: str(rows[n][column]), reverse=draw.random() < 0.5)
    size = ROWS // count
    files = {
        pattern.format(n) + ending: write(order[n * size : (n + 1) * size]) for n in range(count)
    }
    if draw.random() < 0.2:
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, member in files.items():
                archive.writestr(name, member)
        files = {"extract.zip": content.getvalue()}
    for name, content in (files | {"_SUCCESS": b""}).items():
        project.write(f"events/{name}", content)


def outcome(project, seed):
    draw = random.Random(seed)
    rows = clean_rows(draw)
    texts = as_texts(draw, rows)
    spoilt = spoil(draw, texts)
    saved_as = draw.choice([as_delimited, as_delimited, as_workbook, as_parquet])
    lay_out(draw, project, rows, *saved_as(draw, rows, texts, spoilt))
    try:
        events = read(project, events={"max_bad_rows": 0.05})
    except EhrscaleError as error:  # The command line prints these, and exits with 2.
        is_ambiguous = "`day_first" in str(error) or "`decimal" in str(error)
        if not (spoilt or is_ambiguous):
            raise
        return "stopped"
    stored = {str(subject): rest for subject, *rest in events.rows()}
    for subject, time, code, value in rows:
        columns = {column for row, column in spoilt if row == subject}
        if 0 in columns or (columns & {1, 2} and str(subject) not in stored):
            continue
        clean = [time, code, (value if value is None else float(np.float32(value)), None)]
        actual = stored[str(subject)]
        actual = [*actual[:2], (actual[2], actual[3])]
        for column in {1, 2, 3} - columns:
            assert actual[column - 1] == clean[column - 1], (seed, subject)
    return "read"


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 400), marks=pytest.mark.slow)])
def test_any_spelling_gives_the_clean_values_or_stops(tmp_path, seeds):
    outcomes = Counter(outcome(Project(tmp_path / str(seed)), seed) for seed in seeds)
    assert outcomes["read"] > len(seeds) / 2
    assert outcomes["stopped"]
