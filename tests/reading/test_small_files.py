"""Small files that are read as one table give what each gives when it is read alone."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehrscale.core.errors import DataError
from ehrscale.sources.base import Piece
from ehrscale.sources.batches import RowBatch
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.readers import files, listing

TOPS = ["a,b\n"] * 6 + ["a,b\r\n", "b,a\n", "a;b\n", "Title\na,b\n", '"a","b"\n', "\ufeffa,b\n"]
LINES = ["1,2\n", "3,x\r\n", '"4","y"\n'] * 4 + [
    *("\n", ",\n", "5\n", "6,7,8\n", "a,b\n", "-,-\n", "x,-\n", "-1,2\n", "9,é\n", "1,2\r"),
    *('1,"two\nlines"\n', '1,"say ""no"""\n', '1,5"\n'),
]
TEXTS = st.tuples(
    st.sampled_from(TOPS), st.lists(st.sampled_from(LINES), max_size=4), st.booleans()
)


def read(pieces):
    layout = Layout.of(subject="{file}", code="a", value="b")
    batch = RowBatch.concat([batch for piece in pieces for batch in layout.read(piece)])
    set_aside = sorted(row for frame in batch.set_aside for row in frame.rows())
    return batch.rows.rows(named=True), set_aside, batch.left_out


@given(st.lists(TEXTS, min_size=2, max_size=6))
def test_rows_lines_and_faults_are_those_of_each_file(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("stays")
    urls = tuple(str(folder / f"p{number}.csv") for number in range(len(texts)))
    for url, (top, lines, has_last_break) in zip(urls, texts, strict=True):
        text = top + "".join(lines)
        with open(url, "wb") as file:
            file.write((text if has_last_break or not lines else text.rstrip("\r\n")).encode())
    assert read([Piece(urls[0], urls)]) == read(map(Piece.file, urls))


@pytest.fixture
def run_stays(project, monkeypatch):
    monkeypatch.setattr(listing, "_FILES_PER_GROUP", 3)
    for number in range(6):
        project.write(f"events/p{number}.psv", f"HR|hour|died\n8{number}|1|0\nNaN|2|1\n")
    common = {"subject": "{file}", "time": "hour", "elapsed": "h"}
    labels = {"kind": "labels", "path": project.folder / "events", "label": "died", **common}
    pipeline = project.pipeline(table=common | {"columns": "*"}) | {"cohort": labels}
    return lambda: project.run_spec(pipeline)


def test_events_and_labels_come_from_one_reading_of_the_disk(run_stays, monkeypatch):
    opened = []
    open_file = files.opened
    monkeypatch.setattr(files, "opened", lambda url: opened.append(url) or open_file(url))
    result = run_stays()
    assert (result.manifest.events.rows, result.manifest.cohort.rows) == (6, 12)
    assert len(opened) == len(set(opened)) == 6


def test_an_edit_is_seen_and_its_fault_is_placed(project, run_stays):
    run_stays()
    project.write("events/p4.psv", "HR|hour|died\n70|1|0\n")
    events = pl.concat(run_stays().events.batches())
    assert events.filter(subject_id="p4")["numeric_value"].to_list() == [70]
    project.write("events/p4.psv", "HR|hour|died\n70|1|0\n71|soon|0\n")
    with pytest.raises(DataError, match=r"p4\.psv, line 3"):
        run_stays()


def test_a_file_in_a_group_must_show_its_own_decimal_mark(project, monkeypatch):
    monkeypatch.setattr(listing, "_FILES_PER_GROUP", 10)
    for number in range(12):
        values = [f"1.2{i:02}" for i in range(12)] if number == 4 else ["4,5"] * 3
        rows = "".join(
            f"{number};2024-01-01 08:{i:02};K;{value}\n" for i, value in enumerate(values)
        )
        project.write(f"events/f{number}.csv", f"subject_id;time;code;numeric_value\n{rows}")
    with pytest.raises(DataError, match=r"f4\.csv, line 2: the table's numbers do not show one"):
        project.run(table={})
