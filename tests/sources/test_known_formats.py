"""The options of OMOP, and the folders of PhysioNet 2012."""

import pytest

import ehrscale
from ehrscale.core.errors import DataError, SpecError
from tests.promise.helpers import features_at, omop
from tests.reading.helpers import numbers, read_source
from tests.reading.test_extracts import measured, of_kind
from tests.reading.test_unreadable import zipped
from tests.sources.test_physionet import stay
from tests.support import windowed


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"ranges": {"MEASUREMENT//*": [0, 10]}}, [5]),
        ({"options": {"measurement": {"where": {"value_as_number": {"min": 10}}}}}, [500]),
        ({"options": {"measurement": {"recode": {"value_as_number": {"500": "50"}}}}}, [5, 50]),
    ],
)
def test_options_add_to_the_built_in_mapping(project, settings, expected):
    events = omop(project, [1], measurement=measured(5, 500)) | settings
    stored = of_kind(project, events, "MEASUREMENT")
    assert numbers(stored) == expected
    assert set(stored["code"]) == {"MEASUREMENT//3004501//mg/dL"}


@pytest.mark.parametrize(
    ("settings", "error", "cause"),
    [
        ({"options": {"person": {"decimal": "x"}}}, SpecError, "^events.options: decimal"),
        ({"options": {"person": {"decimals": ","}}}, SpecError, "person: .*key 'decimals'"),
        ({"tables": "measurement"}, DataError, "has no table 'measurement'"),
    ],
)
def test_options_that_do_not_fit(project, settings, error, cause):
    with pytest.raises(error, match=cause):
        read_source(project, omop(project, [1]) | settings)


def test_a_lone_shard_is_read_and_a_table_of_mimic_is_not(project):
    events = omop(project, [1], measurement_1=measured(5), labevents="x\n")
    assert numbers(of_kind(project, events, "MEASUREMENT")) == [5]
    assert project.store.describe("p")["events"]["unused_files"] == ["labevents.csv"]


def test_a_fit_on_units_as_concepts_is_applied_with_them(project):
    events = omop(project, [1], measurement=measured(5, unit="8840,MG/DL"))
    features_at(project, events, [(1, "2021-01-01")], windowed(codes="MEASUREMENT//*"))
    cohort = {"kind": "labels", "path": project.labels_path}
    applied = project.run_spec({"name": "q", "events": events, "cohort": cohort, "fitted": "p"})
    assert applied.features.to_polars()["w/MEASUREMENT//3004501//mg/dL/all/count"].to_list() == [1]


@pytest.mark.parametrize(("sets", "subjects"), [({}, 1), ({"sets": ["a", "b"]}, 2)])
def test_a_path_to_one_set_reads_others_only_if_they_are_listed(project, sets, subjects):
    path = project.write("set-a/1.txt", stay(1)).parent
    project.write("set-b/2.txt", stay(2))
    result = project.run_spec({"name": "p", "events": ehrscale.PhysioNet2012(path=path, **sets)})
    assert result.summary()["events"]["subjects"] == subjects


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["1.txt", "1 (copy).txt"], r"1 \(copy\)\.txt is not named as a stay's file is"),
        (["1.txt", "old/1.txt"], "holds a stay twice"),
        ([], "holds no stay files"),
    ],
)
def test_a_set_with_the_wrong_files(project, names, cause):
    path = project.write("set-a.zip", zipped(*[(name, stay(1)) for name in names]))
    with pytest.raises(DataError, match=cause):
        read_source(project, {"format": "physionet2012", "path": path})


def test_a_path_to_no_sets(project):
    with pytest.raises(DataError, match="nowhere does not exist"):
        read_source(project, {"format": "physionet2012", "path": project.folder / "nowhere"})


def test_physionet_has_no_hierarchy(project):
    path = project.write("set-a/1.txt", stay(1)).parent
    cohort = {"kind": "outcome", "index": "Weight", "horizon": "1d", "follow_up": "complete"}
    cohort["outcome"] = {"codes": "Urine", "descendants": True}
    events = {"format": "physionet2012", "path": path}
    with pytest.raises(SpecError, match="the source has no hierarchy"):
        project.run_spec({"name": "p", "events": events, "cohort": cohort})
