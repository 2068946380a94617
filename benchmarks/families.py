"""Time and peak memory of fitting and applying one block, with one worker thread to a core.

python benchmarks/families.py '{kind: symbolic}' --subjects 1000000 --scenario hospital
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import yaml
from common import machine, measure

COHORTS = {
    "outpatient": {"kind": "labels"},
    "adverse_drug_event": {"kind": "adverse_drug_event", "target": "I95.2"},
    "hospital": {
        "kind": "outcome",
        "index": "HOSPITAL_ADMISSION",
        "take": "first",
        "offset": "48h",
        "outcome": "MEDS_DEATH",
        "until": "HOSPITAL_DISCHARGE",
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("blocks", nargs="+", type=yaml.safe_load)
    parser.add_argument("--subjects", type=int, default=1_000_000)
    parser.add_argument("--scenario", choices=COHORTS, default="adverse_drug_event")
    options = parser.parse_args()
    events = {"format": "synthetic", "scenario": options.scenario, "subjects": options.subjects}
    pipeline = {"name": "p", "events": events, "cohort": COHORTS[options.scenario]}
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "p.yaml"
        for block in [None, *options.blocks]:
            file.write_text(json.dumps(pipeline | ({"features": {"b": block}} if block else {})))
            run = measure(
                "-m", "ehrscale", "run", file, "--store", Path(scratch) / "store", "--json"
            )
            summary = json.loads(run.output)
            size = f"{summary['events']['stored']:,} events, {summary['cohort']['rows']:,} rows"
            print(
                f"{block or size}: {run.seconds:.0f} s, peak {run.peak_gb:.2f} GB "
                f"for all {os.cpu_count()} threads"
            )


if __name__ == "__main__":
    main()
