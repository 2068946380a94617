"""Whatever our parsers are given, they read it or refuse it with one of our own errors.

`pytest tests/test_fuzz.py --hypothesis-profile thorough` searches for longer.
"""

import json
from contextlib import suppress
from copy import deepcopy

import polars as pl
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import ehrscale
from ehrscale.core import durations
from ehrscale.core.fingerprints import fingerprint
from ehrscale.core.spec import Spec, subclasses
from ehrscale.pipeline.file import load_spec, parse_overrides
from ehrscale.store.records import Reading
from tests.support import REPOSITORY, Project, synthetic

ODD_TEXTS = [
    *("", " ", "0", "-1", "1e999", "nan", "9" * 30, "*", "?", "(", "[", "\\", "\0", "\ud800", "é"),
    *("{", "{}", "{?}", "{|}", "{|x}", "{?gone}", "{cell}", "{column}", "{file}", "{id}{id}", "$"),
    *("%", "%Y", "%z", "%s", "%H", "%Y %q", "%d/%m/%y %H:%M %z", "%%", "all", "stay", "1us"),
    *("1000y", "-1000y", "2024-01-01", "hex", "idna", "utf-32", "(?P<id>)", "(?P<at>x)?", "y"),
    *("d", "hh:mm", "s3://", "x://y", "~x", "/", "a.b", "id", "at", "what", "number", "file"),
    *("line", "row"),
]
KEYS = sorted({key for spec in subclasses(Spec) for key in spec.model_fields} - {"plugins"})
SCALARS = st.sampled_from([*ODD_TEXTS, None, True, 0, -1, 2, 0.5, 10**30, float("inf")])
FILES = sorted((REPOSITORY / "pipelines").glob("*.yaml"))


def values(scalars=SCALARS, keys=KEYS):
    def nested(inner):
        names = st.sampled_from(keys) | st.sampled_from(ODD_TEXTS)
        return st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=2)

    return scalars | st.recursive(scalars, nested, max_leaves=4)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def mutated(draw, document, values, keys):
    """With one value replaced, removed or added."""
    document = deepcopy(document)
    every = list(places(document))
    (node, key), change = every[draw(st.integers(0, len(every) - 1))], draw(st.integers(0, 3))
    if not change:
        del node[key]
    else:
        is_new = change == 1 and isinstance(node, dict)
        node[draw(st.sampled_from(keys)) if is_new else key] = draw(values)
    return document


def load(path):
    """What loads must also come back from the form in which it is stored."""
    is_study = path.stem.startswith("study_")
    with suppress(ehrscale.EhrscaleError):
        spec = load_spec(ehrscale.Study if is_study else ehrscale.Pipeline, path)
        fingerprint(spec)
        return spec.candidates() if is_study else [spec]
    return []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@given(st.text("0123456789.-+e dhmsuwy\t٣", max_size=24) | st.text(max_size=8))
def test_durations(text):
    with suppress(ValueError):
        assert abs(durations.signed_microseconds(text)) < 2**63
    try:
        length = durations.microseconds(text)
    except ValueError:
        return
    assert (
        durations.microseconds(durations.normalised(text))
        == durations.signed_microseconds(text)
        == length
    )


@given(st.sampled_from(FILES), st.data())
def test_pipeline_files_by_value(folder, file, data):
    document = mutated(data.draw, yaml.safe_load(file.read_text()), values(), KEYS)
    (path := folder / file.name).write_text(yaml.safe_dump(document))
    for spec in [] if file.stem.startswith("study_") else load(path):
        stored = spec.model_dump(mode="json", exclude_unset=True)
        assert load_spec(ehrscale.Pipeline, stored) == spec
    load(path)


MARKS = [b"!!binary ", b"!!set ", b"!!timestamp ", b"!!int ", b"!!float ", b"!!bool ", b"!!omap "]
MARKS += [
    b"<<: ",
    b"&a ",
    b"*a ",
    b"? ",
    b"- ",
    b"\n---\n",
    b"%",
    b"\t",
    b"\xff\xfe",
    b'"\\U',
    b"~",
]


@given(st.sampled_from(FILES), st.data())
def test_pipeline_files_by_byte(folder, file, data):
    text = file.read_bytes()
    starts = [i + 1 for i, byte in enumerate(text) if byte in b" \n[{"]
    at, cut = data.draw(st.sampled_from(starts)), data.draw(st.integers(0, 6))
    extra = data.draw(st.sampled_from(MARKS) | st.binary(max_size=3))
    (path := folder / file.name).write_bytes(text[:at] + extra + text[at + cut :])
    load(path)


@given(
    st.lists(st.sampled_from([*KEYS, *ODD_TEXTS, "labs"]), max_size=3), st.sampled_from(ODD_TEXTS)
)
def test_overrides(steps, value):
    with suppress(ehrscale.EhrscaleError):
        load_spec(ehrscale.Pipeline, ehrscale.DEMO, parse_overrides([f"{'.'.join(steps)}={value}"]))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("manifests"))
    project.run_spec(synthetic(30))
    path = project.folder / "store/versions/p/1.json"
    return project.store, path, path.read_bytes()


@given(st.data())
def test_manifests_are_read_whole_or_refused(stored, data):
    store, path, content = stored
    path.write_bytes(content)
    expected = store.manifest("p")
    if data.draw(st.booleans()):
        document = mutated(data.draw, json.loads(content), values(), ["format", "dropped", "x"])
        path.write_text(
            json.dumps(document if data.draw(st.integers(0, 5)) else data.draw(values()))
        )
    else:
        at, cut = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 10**6]))
        extra = data.draw(st.binary(max_size=2) | st.just(b"[" * 100_000))
        path.write_bytes(content[:at] + extra + content[at + cut :])
    with suppress(ehrscale.EhrscaleError):
        assert store.manifest("p") == expected


TABLE = pl.DataFrame(
    {
        "id": [1, 2, 2],
        "at": ["2024-01-02 08:30", "2024-01-03", "2024-01-03 09:00"],
        "what": ["a;b", "c", None],
        "number": [1.5, None, -1.0],
    }
)
MAPS = [
    {"time": "at", "code": "what", "value": "number"},
    {"time": "number", "elapsed": "h", "origin": "at", "event": "E"},
    {"time": "at", "columns": ["number", "what"], "where": {"id": {"min": 1}}},
    {"static": True, "code": "X//{what}", "split": {"what": ";"}, "recode": {"what": {"c": "d"}}},
]
OPTIONS = sorted(set(ehrscale.TableMap.model_fields) - {"path"})


def read_table(folder, suffix, table):
    """The steps of ingest that a table map decides."""
    from ehrscale.sources.base import Withheld

    path = Project(folder).write(f"t.{suffix}", TABLE)
    events = {"format": "table", "tables": {"path": str(path), "subject": "id"} | table}
    (own,) = load_spec(ehrscale.Pipeline, {"name": "p", "events": events}).events.event_tables(
        Withheld()
    )
    for batch in own.reader.read(own.pieces[0], own.reader.infer_reading(own.pieces, Reading())):
        aside = sum(map(len, batch.set_aside))
        assert len(batch.rows) + aside + batch.left_out.total() - batch.extra == len(TABLE)
        assert not batch.rows["subject_id"].has_nulls()
        assert not batch.rows["code"].has_nulls()
        assert table.get("static") or not batch.rows["time"].has_nulls()


@given(
    st.sampled_from(["csv", "parquet"]),
    st.sampled_from(MAPS),
    st.dictionaries(st.sampled_from(OPTIONS), values(keys=TABLE.columns), max_size=2),
)
def test_table_maps(folder, suffix, table, changes):
    with suppress(ehrscale.EhrscaleError):
        read_table(folder, suffix, table | changes)


# What the searches above have found.


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"time_format": "%H"}, "both hour and minute"),
        ({"encoding": "hex"}, "unknown encoding"),
        ({"missing": "\ud800"}, "no character"),
        ({"name": "\0"}, "no character"),
        ({"subject": "{?gone}"}, "none of the columns that `subject` names"),
        ({"time": "{?gone}"}, "none of the columns that `time` names"),
        ({"code": "{?gone}"}, "none of the columns that `code` names"),
        ({"columns": "number", "time": "{cell}"}, "no subject, time or key"),
        ({"where": {"{": "*"}}, "stray brace"),
        ({"join": {"path": "t.csv", "on": ""}}, r"join\.0\.on"),
    ],
)
def test_found_in_table_maps(folder, table, message):
    with pytest.raises(ehrscale.EhrscaleError, match=message):
        read_table(folder, "csv", MAPS[0] | table)


@pytest.mark.parametrize("tag", ["!!bool ''", "!!int ''", "!!timestamp x", "!!binary ow=="])
def test_found_in_pipeline_files(project, tag):
    with pytest.raises(ehrscale.EhrscaleError, match=r"line 2: .* remove the tag"):
        load_spec(ehrscale.Pipeline, project.write("p.yaml", f"name: p\nevents: {tag}"))


def test_found_in_manifests(stored):
    store, path, _ = stored
    path.write_bytes(b"[" * 100_000)
    with pytest.raises(ehrscale.EhrscaleError, match="truncated or altered"):
        store.manifest("p")
