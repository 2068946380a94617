"""A fit outlasts an edit to its family's file, unless the edit changes what is computed."""

import pytest

from tests.support import REPOSITORY, day

JUMPS = (REPOSITORY / "examples/jumps.py").read_text()


@pytest.mark.slow
def test_a_comment_is_harmless_and_a_renamed_measure_is_not(project):
    project.events((1, day(1), "K", 4), (1, day(2), "K", 6))
    project.labels((1, day(3)))
    # Most partitions have no rows.
    fit = project.pipeline({"kind": "jumps"}, plugins="jumps.py", partitions=8)
    applied = {key: fit[key] for key in ("plugins", "events", "cohort")}
    applied |= {"name": "q", "fitted": "p"}

    def run(pipeline, code):
        project.write("jumps.py", code)
        return project.cli("run", project.save(pipeline))

    for pipeline, code in ((fit, JUMPS), (applied, f"{JUMPS}# A comment.\n")):
        done = run(pipeline, code)
        assert done.returncode == 0, done.stderr
    assert project.store.features("q").to_numpy().tolist() == [[2, 0]]
    refused = run(applied, JUMPS.replace('Measure("rise")', 'Measure("climb")'))
    assert refused.returncode
    assert "The code of the family 'jumps' has changed since p@1" in refused.stderr
