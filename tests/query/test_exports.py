import numpy as np
import polars as pl
import pytest

from ehrscale.core.errors import SpecError, StoreError
from tests.support import Project, day, synthetic, windowed


@pytest.fixture
def urine(project):
    project.events(("p1", day(1), "urine", 0), ("p3", day(1), "urine", 50))
    project.labels(("p1", day(2)), ("p2", day(2)), ("p3", day(2)))
    return project.run(windowed("all", ["last", "count"]), partitions=2).features


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("p")).run_spec(synthetic(partitions=4)).features


def test_zero_is_not_missing_in_any_form(urine, tmp_path):
    expected = [[0, 1], [np.nan, 0], [50, 1]]
    names = urine.columns["name"].to_list()
    urine.write(tmp_path / "a.csv")
    urine.write(tmp_path / "a.parquet")
    for dense in (
        urine.to_numpy(),
        urine.to_polars().select(names).to_numpy(),
        urine.to_pandas()[names].to_numpy(),
        urine.to_arrow().select(names).to_pandas().to_numpy(),
        urine.to_dask().compute().sort_values("subject_id")[names].to_numpy(),
        pl.read_csv(tmp_path / "a.csv", columns=names).to_numpy(),
        pl.read_parquet(tmp_path / "a.parquet", columns=names).to_numpy(),
    ):
        np.testing.assert_array_equal(dense, expected)
    sparse = urine.to_scipy()
    assert (sparse.indptr.tolist(), sparse.data.tolist()) == ([0, 2, 2, 4], [0, 1, 50, 1])
    long = urine.to_polars(long=True)
    assert long.columns == ["subject_id", "prediction_time", "feature", "value"]
    assert long.row(0) == ("p1", day(2), "w/urine/all/last", 0)


def test_a_selection_equals_the_same_cut_of_everything(features):
    whole = features.to_polars()
    chosen = features.select(split=["train", "tuning"], features=["who/age", "*/30d/*"])
    chosen = chosen.select(subjects=range(0, 600, 7))
    expected = whole.filter(pl.col("split") != "held_out", pl.col("subject_id") % 7 == 0)
    expected = expected.select(*whole.columns[:4], "who/age", "^.*/30d/.*$")
    assert chosen.to_polars().equals(expected)
    assert chosen.rows().equals(expected[:, :4])


def test_batches_have_the_size_asked_for(features):
    batches = list(features.batches(256))
    assert [batch.values.shape[0] for batch in batches] == [256, 256, 88]
    whole = features.to_scipy()
    for batch in batches:
        assert batch.values.has_canonical_format
        assert (whole[batch.rows["subject_id"].to_numpy()] != batch.values).nnz == 0


def test_an_empty_selection_keeps_its_columns(features, tmp_path):
    nobody = features.select(subjects=["nobody"])
    assert nobody.to_polars().schema == features.to_polars().schema
    assert nobody.write(tmp_path / "a.parquet") == len(nobody.rows()) == 0
    assert pl.read_parquet(tmp_path / "a.parquet").schema == nobody.to_polars().schema


def test_mistakes_in_a_selection(features, tmp_path):
    with pytest.raises(SpecError, match="Did you mean 'train'"):
        features.select(split="trian")
    with pytest.raises(SpecError, match="no leading zeros"):
        features.select(subjects=[1.0])
    with pytest.raises(SpecError, match="matches none"):
        features.select(features="nothing/*")
    with pytest.raises(SpecError, match=r"End it in \.parquet"):
        features.write(tmp_path / "a.xlsx")
    with pytest.raises(SpecError, match="Cannot write"):
        features.write(tmp_path / "absent/a.csv")


def test_a_version_without_features_or_model_says_so(project):
    project.run_spec(synthetic(20), until="cohort")
    with pytest.raises(StoreError, match="p@1 has no features"):
        project.store.features("p")
    with pytest.raises(StoreError, match="p@1 has no model"):
        project.store.model("p")


def test_formulas_stay_text_in_csv(project):
    ids = ["-5", "=1+1", "@x"]
    project.events(*[(subject, day(1), "=A", -1) for subject in ids])
    project.labels(*[(subject, day(2)) for subject in ids])
    project.run(windowed("all", "last")).features.write(project.folder / "a.csv", long=True)
    written = pl.read_csv(project.folder / "a.csv", infer_schema=False)
    assert written["subject_id"].to_list() == ["-5", "'=1+1", "'@x"]
    assert written.row(0)[2:] == ("w/=A/all/last", "-1.0")
