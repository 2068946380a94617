"""The log tells an operator what happened, and holds no patient data."""

import logging

import pytest

from ehrscale.core.errors import StoreError

# A file's name is among them, since extracts often name a file after its patient.
TELLTALES = ("mrn-90210", "DX//SECRET", "735.19", "confidential", "2019-03-17", "jane-doe")
HEADER = "subject_id,time,code,numeric_value,text_value\n"


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, logger="ehrscale")
    return caplog


def write_extract(project, number):
    subjects = [f"mrn-90210-{number}-{i}" for i in range(10)]
    rows = [f"{subject},2019-03-17 08:00,DX//SECRET,735.19,confidential\n" for subject in subjects]
    bad_row = f"{subjects[0]},confidential,DX//SECRET,735.19,\n"
    project.write(f"events/jane-doe-{number}.csv", HEADER + "".join(rows) + bad_row)
    labels = [f"{subject},2019-03-18,train,{i % 2 == 0}\n" for i, subject in enumerate(subjects)]
    project.labels_path = project.write(
        "jane-doe-labels.csv", "subject_id,prediction_time,split,boolean_value\n" + "".join(labels)
    )


def test_the_log_tells_what_happened_and_holds_no_patient_data(project, log):
    def run():
        model = {"kind": "xgboost", "rounds": 2}
        return project.run(table={}, events={"max_bad_rows": 2}, model=model, partitions=2)

    write_extract(project, 1)
    run()
    write_extract(project, 2)
    damaged = run().manifest.features["w"].layers[0][0].cells.path
    path = project.folder / "store" / damaged
    path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(StoreError):
        project.store.features("p").to_scipy()
    run()
    project.store.drop("p@1", "p@2")
    removed = project.store.gc()

    for expected in (
        "Reading 1 inputs of events; 1 are stored.",
        "All 2 inputs of events are already stored.",
        f"{damaged} fails its checksum",
        "Recorded receipts/",
        "Found receipts/",
        "Retiring receipts/",
        f"removed {len(removed.parts)} parts",
    ):
        assert expected in log.text
    assert [telltale for telltale in TELLTALES if telltale in log.text] == []
