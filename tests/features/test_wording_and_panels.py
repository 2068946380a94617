"""What reports say and draw of a family, and above all of a plugin."""

import pytest

from ehrscale.features import Demographics, Intervals, Patterns, Symbolic, Trend, Weighted, Windowed
from ehrscale.features.base import family_of
from ehrscale.features.wording import column_in_words
from tests.support import day

PLUGIN = """
from typing import Literal

import numpy as np
import polars as pl

from ehrscale.features import Cells, Measure, OfSeries, Windowed
from ehrscale.features.panels import Panel


class Silent(OfSeries):
    kind: Literal["silent"] = "silent"

    @property
    def measures(self):
        return [Measure("last")]

    def fit(self, training):
        return {"notes": pl.DataFrame({"note": ["from the state"]})}

    @property
    def needs_labels(self):
        return False

    def extract(self, history, state):
        for series in self.series(history):
            last = series.value[series.edges[1:] - 1]
            yield Cells.of(series.row, series.code, last, history.codes, self.window_names)


class Talkative(Silent):
    kind: Literal["talkative"] = "talkative"

    def in_words(self, column):
        return f"the newest {column['code']}"

    def panels(self, block):
        held_out = block.held_out(block.columns["name"].to_list())
        text = f"{block.name} {block.in_words('A')} {block.min_count} {block.min_rows}"
        yield Panel("Its own table", f"{text} {len(held_out)}", block.state["notes"])
        yield Panel("Its own figure", "", draw=lambda figure: figure.subplots().plot(np.ones(2)))


class Extended(Windowed):
    kind: Literal["extended"] = "extended"
"""


def column(window, aggregation, description=None):
    return {
        "code": "LAB//A",
        "description": description,
        "window": window,
        "aggregation": aggregation,
    }


@pytest.mark.parametrize(
    ("family", "row", "words"),
    [
        (Windowed(), column("7d", "max", "Urea"), "Urea: highest in the last 7d"),
        (Windowed(), column("all", "last"), "LAB//A: latest value"),
        (Windowed(windows="stay"), column("stay", "mean"), "LAB//A: mean in this stay"),
        (Windowed(bins="1d"), column("0-1d", "sum"), "LAB//A: total in the last 1d"),
        (Windowed(bins=["1d", "7d"]), column("1d-7d", "min"), "LAB//A: lowest 1d to 7d before"),
        (Windowed(bins=["1d", "all"]), column("1d-all", "min"), "LAB//A: lowest over 1d before"),
        (Demographics(), column("static", "age"), "Age"),
        (Demographics(), column("static", "present"), "LAB: A"),
        (Symbolic(), column("90d", "word_ab"), "LAB//A: runs shaped 'ab' (a is low)"),
        (Symbolic(), column("90d", "shapelet_2"), "LAB//A: distance from its telling shape"),
        (Trend(), column("global", "shape"), "LAB//A: kind of shape over the last 48h"),
        (Patterns(), column("5d", "present", "a, later b"), "a, later b"),
        (Intervals(), column("48h", "duration", "a"), "Steps of 2h spanned by: a"),
        (
            Weighted(),
            column("90d", "weighted"),
            "LAB//A: times recorded in the last 90d, weighted by when",
        ),
    ],
)
def test_built_in_words(family, row, words):
    assert column_in_words(family, row) == words


def test_a_plugin_has_its_own_words_and_panels_or_else_those_of_its_base(project):
    subjects = range(60)
    project.events(*[(subject, day(1), "A", float(subject % 2)) for subject in subjects])
    splits = ["train"] * 40 + ["held_out"] * 20
    project.labels(*[(subject, day(2), splits[subject], subject % 2 == 1) for subject in subjects])
    (project.folder / "plugin.py").write_text(PLUGIN)
    blocks = {
        "first": {"kind": "talkative", "lookback": "7d"},
        "second": {"kind": "silent", "lookback": "7d"},
        "third": {"kind": "extended", "windows": "7d", "aggregations": "max"},
    }
    plugins = str(project.folder / "plugin.py")
    more = {"plugins": plugins, "features": blocks, "model": {"kind": "c45"}}
    result = project.run_spec(project.pipeline() | more)

    families = {name: family_of(block.spec) for name, block in result.manifest.features.items()}
    rows = result.features.columns.to_dicts()
    words = [column_in_words(families[row["block"]], row) for row in rows]
    assert words == ["the newest A", "A: last, 7d", "A: highest in the last 7d"]
    assert "the newest A" in str(result.manifest.model.rules)

    page = project.store.report(result.manifest.name, min_count=3)
    for text in ("Its own table", "first A 3 3 20", "from the state", "Its own figure"):
        assert text in page
    assert page.count("What is recorded most") == 1
