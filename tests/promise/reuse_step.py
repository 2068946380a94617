"""Runs a pipeline in a store with a past and in a clean one, and prints what each then holds.

`test_reuse.py` starts it as a process of its own, so that edits to ehrscale's source take effect.
"""

import json
import sys
import tempfile

import ehrscale


def contents(pipeline, store):
    result = ehrscale.run(pipeline, store=store, progress=False)
    tables = [
        result.events.profile(),
        result.features.columns,
        result.features.to_polars(),
        result.model.predict(),
    ]
    return [*(table.write_csv() for table in tables), json.dumps(result.metrics)]


def reused_and_clean(pipeline, store):
    with tempfile.TemporaryDirectory() as clean:
        return contents(pipeline, store), contents(pipeline, clean)


if __name__ == "__main__":
    print(json.dumps(reused_and_clean(*sys.argv[1:])))
