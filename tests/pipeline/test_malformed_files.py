"""Pipeline files and locations that cannot be read."""

import pytest

import ehrscale
from ehrscale.core.errors import SpecError

# Each list holds the one before it ten times.
ALIASES = "a0: &a0 [x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 7)
)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param("events:\n\tformat: meds\n", "line 2: .* Indent with spaces", id="tab"),
        pytest.param("? [a, b]\n: c\n", "line 1: a key must be a word", id="list as key"),
        pytest.param("- " * 2000 + "x", "is nested more than 20 deep", id="deep"),
        pytest.param(ALIASES, "holds more than 500,000 values", id="aliases"),
    ],
)
def test_yaml(project, text, cause):
    with pytest.raises(SpecError, match=cause):
        project.run_spec(project.write("pipeline.yaml", text))


@pytest.mark.parametrize(
    ("path", "cause"),
    [(" ", "a path or a URL is needed"), ("nosuch://events", "Cannot open nosuch://events")],
)
def test_locations(project, path, cause):
    with pytest.raises(SpecError, match=cause):
        project.run_spec({"name": "p", "events": ehrscale.Meds(path=path)})
