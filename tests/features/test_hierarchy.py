import polars as pl
import pytest

from ehrscale.core.errors import SpecError
from ehrscale.core.vocabularies import structural_ancestors
from ehrscale.features import expansion
from tests.support import day, synthetic, windowed


def counts(project, block=None, **options):
    cells = project.run(block, **options).features.to_polars(long=True).filter(subject_id=1)
    return {name[2:].removesuffix("/all/count"): value for _, _, name, value in cells.rows()}


@pytest.fixture
def coded(project):
    project.labels((1, day(5)))
    return lambda *codes: project.events(*[(1, day(1), code, 1) for code in codes])


@pytest.mark.parametrize(
    ("code", "system", "ancestors"),
    [
        ("I95.21", "icd10", "I00-I99 I95 I95.2"),
        ("C4A0", "icd", "C00-D49 C4A"),
        ("DIAGNOSIS//ICD//9//25000", "icd", "240-279 250 2500"),
        ("ICD9CM/E849.7", "icd9", "E000-E999 E849"),
        ("DX//ICD//9//V1582", "icd", "V01-V91 V15 V158"),
        ("DX//ICD//10//V1582", "icd", "V00-Y99 V15 V158"),
        ("DX//ICD//10//V1582", "icd9", ""),
        ("PROCEDURE//ICD//9//3961", "icd", "39 396"),
        ("PROCEDURE//ICD//10//5A09557", "icd", "5 5A 5A0 5A09"),
        ("DRUG//C07AB02", "atc", "C C07 C07A C07AB"),
        ("DRUG//C07AB02", "icd", ""),
        ("LAB//50912", "icd", ""),
    ],
)
def test_ancestors_by_structure(code, system, ancestors):
    prefix = code[: code.rfind("/") + 1]
    assert structural_ancestors(code, system, False) == tuple(prefix + a for a in ancestors.split())


def test_an_event_counts_once_for_each_distinct_ancestor(project, coded):
    coded("a", "b", "left")
    edges = "code,parent\na,left\na,right\nb,left\nleft,top\nright,top\na,top\ntop,left\n"
    block = windowed(hierarchy={"path": project.write("tree.csv", edges)})
    assert counts(project, block) == {"a": 1, "b": 1, "left": 3, "right": 1, "top": 3}
    project.write("tree.csv", "code,parent\na,top\n")
    assert counts(project, block)["top"] == 1


def test_the_parents_that_meds_gives_lead_on_by_structure(project, coded):
    coded("x")
    (project.folder / "events/data").mkdir()
    (project.folder / "events/0.parquet").rename(project.folder / "events/data/0.parquet")
    parents = pl.DataFrame({"code": ["x"], "parent_codes": [["ICD10CM/J91.0"]]})
    project.write("events/metadata/codes.parquet", parents)
    result = project.run(windowed("all", ["count", "mean"], hierarchy=["source", "icd"]))
    assert result.features.columns.select("code", "aggregation", "description").rows() == [
        ("ICD10CM/J00-J99", "count", "Breathing"),
        ("ICD10CM/J91", "count", None),
        ("ICD10CM/J91.0", "count", None),
        ("x", "count", None),
        ("x", "mean", None),
    ]


def test_a_new_code_counts_under_a_fitted_ancestor(project, coded):
    coded("I95.1")
    features = project.run(windowed(hierarchy="icd10")).features
    fresh = features.compute([{"time": day(1), "code": c} for c in ("I95.1", "I95.9")], day(2))
    assert fresh["w/I95/all/count"][0] == 2


def test_a_hierarchy_that_fits_no_code_is_refused(project, coded):
    coded("KH//I95.1")
    with pytest.raises(SpecError, match="none of the block's codes has an ancestor"):
        counts(project, windowed(hierarchy="icd10"))
    assert "KH//I95" in counts(project, windowed(hierarchy="icd10", codes="KH//*"))


def test_a_code_of_either_icd_version_is_not_guessed(project, coded):
    coded("V58.61")
    with pytest.raises(SpecError, match="could be ICD-9 or ICD-10"):
        counts(project, windowed(hierarchy="icd"))


def test_groups(project, coded):
    coded("E10", "E11", "I10")
    groups = {"diabetes": ["E1*", "E11"], "any": "*"}
    assert counts(project, windowed(groups=groups)) == {"any": 3, "diabetes": 2}
    assert counts(project, windowed(groups=groups, codes="I*", exclude="E10")) == {
        "I10": 1,
        "any": 2,
        "diabetes": 1,
    }


def test_a_group_does_not_average_units(project):
    rows = f"1,{day(1)},T,37,C\n1,{day(2)},T,98,F\n"
    project.write("events/a.csv", f"subject_id,time,code,numeric_value,unit\n{rows}")
    project.labels((1, day(5)))
    with pytest.raises(SpecError, match="has values in c and f"):
        project.run(windowed("all", "mean", groups={"t": "T*"}), table={"unit": "unit"})


def test_text_becomes_levels_but_names_and_notes_do_not(project):
    rows = [
        (1, "culture", "POS"),
        (1, "culture", "POS"),
        (1, "culture", "3"),
        (1, "note", "x" * 99),
    ]
    rows += [(subject, "name", f"person {subject}") for subject in range(1, 200)]
    lines = "".join(f"{subject},{day(1)},{code},{value}\n" for subject, code, value in rows)
    project.write("events/a.csv", f"subject_id,time,code,numeric_value\n{lines}")
    project.labels(*[(subject, day(5)) for subject in range(1, 200)])
    assert counts(project, table={}) == {"culture": 3, "culture//POS": 2, "name": 1, "note": 1}
    assert "culture//POS" not in counts(project, windowed(levels=False), table={})


def test_roll_ups_do_not_depend_on_batches_or_partitions(project, monkeypatch):
    source = {"format": "synthetic", "subjects": 60, "predictions": "visit"}
    block = windowed(["30d", "all"], ["count", "last"], hierarchy=["icd", "atc"], codes="D*")
    pipeline = synthetic(events=source, features={"w": block})
    pipeline["cohort"]["splits"] = {"train": 1}
    whole = project.run_spec(pipeline).features
    monkeypatch.setattr(expansion, "_EVENTS_AT_ONCE", 500)
    cut = project.run_spec(pipeline | {"partitions": 4}).features
    assert whole.to_polars(long=True).equals(cut.to_polars(long=True))
    leaves = whole.select(features="w/DRUG//C??????/all/count").to_numpy().sum(axis=1)
    assert (whole.select(features="w/DRUG//C/all/count").to_numpy()[:, 0] == leaves).all()
