import shutil
from datetime import datetime

import pytest

from ehrscale.core.errors import DataError
from tests.support import REPOSITORY, cells_of, windowed

END = datetime(1970, 1, 3)
OUTCOMES = "RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death\n"


def stay(number):
    return (
        f"Time,Parameter,Value\n00:00,RecordID,{number}\n00:00,Age,54\n00:00,Gender,0\n"
        "00:00,Height,-1\n00:00,Weight,80\n07:30,HR,-1\n48:00,Urine,1.422e+04\n"
    )


@pytest.fixture
def sets(project):
    for name, number, died in (("a", 1, 1), ("c", 2, 0)):
        project.write(f"data/set-{name}/{number}.txt", stay(number))
        project.write(f"data/Outcomes-{name}.txt", f"{OUTCOMES}{number},6,1,5,-1,{died}\n")
    return project.folder / "data"


def run(project, path, sets):
    return project.run_spec(
        {
            "name": "p",
            "events": {"format": "physionet2012", "path": path, "sets": sets},
            "cohort": {"kind": "labels"},
            "features": {"who": {"kind": "demographics"}, "w": windowed("all", "last")},
        }
    )


@pytest.mark.parametrize("packing", [None, "zip", "gztar"])
def test_folders_and_archives(project, sets, packing):
    if packing:
        shutil.make_archive(sets / "set-a", packing, sets, "set-a")
        shutil.rmtree(sets / "set-a")
    result = run(project, sets, {"a": "train", "c": "held_out"})
    assert result.features.rows().rows() == [(1, END, True, "train"), (2, END, False, "held_out")]
    assert cells_of(result.features.select(subjects=1)) == {
        (1, END, "who/Age/value"): 54,
        (1, END, "who/Gender//female/present"): 1,
        (1, END, "w/Urine/all/last"): 14220,
        (1, END, "w/Weight/all/last"): 80,
    }
    assert result.summary()["events"]["left_out"] == {"RecordID": 2, "missing marker -1": 4}


def test_only_a_held_out_set_can_lack_outcomes(project, sets):
    (sets / "Outcomes-c.txt").unlink()
    rows = run(project, sets, {"a": "train", "c": "held_out"}).features.rows()
    assert rows["label"].to_list() == [True, None]
    with pytest.raises(DataError, match=r"Outcomes-c\.txt does not exist"):
        run(project, sets, {"c": "train"})


def test_outcomes_without_a_stay_keep_their_sets_split(project, sets):
    project.write(
        "data/Outcomes-c.txt", OUTCOMES + "".join(f"{i},6,1,5,-1,0\n" for i in range(2, 9))
    )
    rows = run(project, sets, {"a": "train", "c": "held_out"}).features.rows()
    assert rows["split"].to_list() == ["train"] + ["held_out"] * 7


def test_a_missing_set_is_named(project, sets):
    with pytest.raises(DataError, match="has no set-b"):
        run(project, sets, {"a": "train", "b": "held_out"})


@pytest.mark.slow
def test_the_shipped_pipeline_on_the_real_sets(project, open_data):
    result = project.run_spec(
        REPOSITORY / "pipelines/physionet2012_mortality.yaml",
        overrides={"events.path": open_data("physionet2012")},
    )
    summary = result.summary()
    assert summary["events"]["source_rows"] == 1_757_980 + 1_762_535
    splits = summary["cohort"]["splits"]
    assert (splits["train"]["positives"], splits["held_out"]["positives"]) == (554, 568)
    assert not {"RecordID", "SAPS-I", "SOFA", "Survival"} & set(result.features.columns["code"])
    assert result.metrics["auroc"] >= 0.865
