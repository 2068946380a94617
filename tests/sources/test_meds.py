import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.support import REPOSITORY, day


@pytest.mark.parametrize("path", ["events", "events/data"])
def test_the_sources_splits_and_descriptions_are_used(project, path):
    project.events((1, day(1), "A"), name="events/data/train/0.parquet")
    project.events((2, day(1), "A"), name="events/data/held_out/0.parquet")
    splits = pl.DataFrame({"subject_id": [1, 2], "split": ["train", "held_out"]})
    project.write("events/metadata/subject_splits.parquet", splits)
    project.write("events/metadata/codes.parquet", pl.DataFrame({"code": "A", "description": "Ay"}))
    project.write("labels.csv", f"subject_id,prediction_time\n2,{day(2)}\n1,{day(2)}\n")
    features = project.run(events={"path": project.folder / path}).features
    assert features.rows()["split"].to_list() == ["train", "held_out"]
    assert features.columns["description"].to_list() == ["Ay"]


def test_the_shipped_pipeline_on_the_mimic_demo(project, open_data):
    folder = open_data("mimic-iv-demo-meds")
    result = project.run_spec(
        REPOSITORY / "pipelines/mimic_iv_meds_demo.yaml",
        overrides={"events.path": folder, "cohort.path": folder / "tasks"},
    )
    columns = ["subject_id", "time", "code", "numeric_value", "text_value"]
    source = pl.read_parquet(folder / "data/*/*.parquet", columns=columns).sort(columns)
    assert_frame_equal(project.stored_events(result).select(columns), source)
    assert "AUROC undefined, AUPRC undefined; 6 rows, 6 false, 0 true" in str(result)
    assert len(result.model.predict()) == 74
