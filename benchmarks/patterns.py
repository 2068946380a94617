"""Mining against SPMF, and the rule learners against Weka, on set a of PhysioNet 2012.

    python benchmarks/patterns.py mining DIR
    python benchmarks/patterns.py rules DIR

Each peer gets the sequences or the rows that ehrscale itself mines or learns from. Both need
Java. Weka is Debian's package `weka`, or the jar that WEKA_JAR names.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from math import ceil
from pathlib import Path

import numpy as np
import yaml
from common import machine, measure
from environments import HAS_PEERS, environment
from sklearn.metrics import roc_auc_score

import ehrscale
from ehrscale.kernels import mining

CODES = ["GCS", "Urine", "BUN", "HCO3", "pH", "Lactate", "HR", "Temp"]
SUPPORTS = (0.12, 0.08, 0.06)
WEKA = {
    "ripper": ("weka.classifiers.rules.JRip", "-N"),
    "c45": ("weka.classifiers.trees.J48", "-M"),
}


def pipeline(folder: str, **block: object) -> dict:
    own = {"kind": "patterns", "codes": CODES, "lookback": "48h", "step": "8h", **block}
    return {
        "name": "patterns",
        "events": {"format": "physionet2012", "path": folder, "sets": {"a": "train"}},
        "cohort": {"kind": "labels"},
        "features": {"p": own},
    }


def java(*arguments: object) -> str:
    command = ["java", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def mined_bitmaps(folder: str, scratch: Path) -> np.ndarray:
    seen, mine = [], mining.mine
    mining.mine = lambda bitmaps, *rest: seen.append(bitmaps.bits) or mine(bitmaps, *rest)
    ehrscale.run(pipeline(folder), store=scratch / "store", progress=False)
    mining.mine = mine
    return max(seen, key=np.size)


def compare_mining(folder: str, scratch: Path) -> None:
    """All stays as one class, with no limit on length. Both go from file to file."""
    bits = mined_bitmaps(folder, scratch)
    rows = np.unpackbits(bits.view(np.uint8), axis=2, bitorder="little").T
    lines = [
        "".join(" ".join(map(str, np.flatnonzero(step) + 1)) + " -1 " for step in row if step.any())
        for row in rows[rows.any(axis=(1, 2))]
    ]
    (scratch / "in").write_text("".join(f"{line}-2\n" for line in lines))
    script = Path(__file__).with_name("mine_file.py")
    measure(script, scratch / "in", scratch / "ours", len(lines))  # Compiles.
    for support in SUPPORTS:
        fewest = ceil(support * len(lines))
        ours = measure(script, scratch / "in", scratch / "ours", fewest).seconds
        expected = set((scratch / "ours").read_text().splitlines())
        print(
            f"support {support}: {len(expected):,} patterns of {len(lines):,} stays, {ours:.1f} s"
        )
        for name in ("CM-SPADE", "SPAM", "PrefixSpan") if HAS_PEERS else ():
            jar = next(environment("spmf").rglob("spmf.jar"))
            share = (fewest - 0.5) / len(lines)  # SPMF rounds it up.
            started = time.perf_counter()
            java("-jar", jar, "run", name, scratch / "in", scratch / "out", share)
            theirs = time.perf_counter() - started
            found = {" ".join(line.split()) for line in (scratch / "out").read_text().splitlines()}
            assert found == expected
            print(f"  {name}: equal, {theirs:.1f} s, {theirs / ours:.1f} times as long", flush=True)


def compare_rules(folder: str, scratch: Path) -> None:
    study = Path(__file__).parents[1] / "pipelines/study_patterns_synthetic.yaml"
    synthetic = yaml.safe_load(study.read_text())["pipeline"] | {"name": "patterns"}
    # Few selected patterns foretell death more often than not, so all frequent ones are tried too.
    frequent = pipeline(folder, selection="frequent", max_length=4, keep=300)
    cohorts = {
        "synthetic": synthetic,
        "PhysioNet": pipeline(folder),
        "PhysioNet, frequent": frequent,
    }
    for name, spec in cohorts.items():
        print(name)
        compare_on(spec, os.environ.get("WEKA_JAR", "/usr/share/java/weka.jar"), scratch)


def compare_on(spec: dict, jar: str, scratch: Path) -> None:
    """Five random splits, with patterns mined anew in each."""
    areas = {kind: [] for kind in WEKA}
    for seed in range(5 if HAS_PEERS else 1):
        spec["cohort"] |= {"splits": {"train": 0.7, "held_out": 0.3}, "seed": seed}
        for kind, (learner, option) in WEKA.items():
            spec["model"] = {"kind": kind}
            result = ehrscale.run(spec, store=scratch / "store", progress=False)
            names, labels = result.features.columns["name"].to_list(), {}
            for split in ("train", "held_out"):
                rows = result.features.select(split=split).to_polars()
                header = "".join(f"@attribute c{i} {{0,1}}\n" for i in range(len(names) + 1))
                table = rows.select(*names, "label").cast(int).write_csv(include_header=False)
                (scratch / f"{split}.arff").write_text(f"@relation r\n{header}@data\n{table}")
                labels[split] = rows["label"]
            if not HAS_PEERS:
                areas[kind].append((result.metrics["auroc"], np.nan))
                continue
            files = "-t", scratch / "train.arff", "-T", scratch / "held_out.arff"
            fewest = ceil(0.02 * len(labels["train"]))
            said = java("-cp", jar, learner, option, fewest, *files, "-p", 0, "-distribution")
            risks = [float(risk) for risk in re.findall(r",\*?([\d.]+) *$", said, re.MULTILINE)]
            areas[kind].append((result.metrics["auroc"], roc_auc_score(labels["held_out"], risks)))
    for kind, own in areas.items():
        ours, theirs = np.mean(own, axis=0)
        print(
            f"{kind}: mean AUROC {ours:.3f}, Weka {theirs:.3f}; splits {np.round(own, 3).tolist()}"
        )


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        {"mining": compare_mining, "rules": compare_rules}[sys.argv[1]](
            *sys.argv[2:], Path(temporary)
        )
