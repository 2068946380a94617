"""A pipeline file that cannot be used is refused with its cause and its line."""

import pytest

from ehrscale.core.errors import SpecError
from ehrscale.pipeline.file import load_pipeline

TABLES = """name: p
events:
  format: table
  tables:
    - path: a.csv
    - path: b.csv
      day_first: perhaps
"""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"#" * (4 << 20) + b"\n", "is over 4 MiB", id="large"),
        pytest.param(b"\x81\x8d\x8f", "is not text", id="in no encoding"),
        pytest.param(TABLES, r"line 7: events\.tables\.1\.day_first", id="in a list"),
        pytest.param(
            "name: p\nevents: {format: synthetic}\nfeatures:\n  w: {kind: windowed, windows: soon}",
            r"line 4: features\.w\.windows",
            id="one value for a list",
        ),
        pytest.param(
            "name: p\nevents: {format: synthetic}\nfitted: q\n"
            "cohort: {kind: labels, splits: {train: 1}}",
            "with `fitted`, nothing is learned",
            id="splits of a fit",
        ),
    ],
)
def test_a_file_is_refused(project, content, cause):
    with pytest.raises(SpecError, match=cause):
        load_pipeline(project.write("pipeline.yaml", content), None)
