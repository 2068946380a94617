"""A version as plain data for programs, and in a few lines for people. It holds no patient data.

- `data` turns a manifest into the dictionary that `--json` prints.
- `text` turns that dictionary into lines for a terminal.
- `phrases` has the wording that those lines share with studies and reports.
- `provenance` traces a version back to its source files.
"""

from ehrscale.pipeline.summary.data import Summary, summarise
from ehrscale.pipeline.summary.phrases import (
    alerts_in_words,
    facts_in_words,
    shortcuts_in_words,
    with_interval,
)
from ehrscale.pipeline.summary.provenance import lineage
from ehrscale.pipeline.summary.text import Line, as_text, summary_lines

__all__ = [
    "Line",
    "Summary",
    "alerts_in_words",
    "as_text",
    "facts_in_words",
    "lineage",
    "shortcuts_in_words",
    "summarise",
    "summary_lines",
    "with_interval",
]
