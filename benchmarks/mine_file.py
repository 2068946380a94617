"""ehrscale's miner with SPMF's input and output, so that the two can be timed as processes.

python benchmarks/mine_file.py IN OUT FEWEST
"""

import sys
from pathlib import Path

import numpy as np

from ehrscale.kernels import mining


def read_bitmaps(lines: list[str]) -> mining.Bitmaps:
    cells = [
        (int(item) - 1, step, row)
        for row, line in enumerate(lines)
        for step, items in enumerate(line.split(" -1 ")[:-1])
        for item in items.split()
    ]
    item, step, row = np.array(cells).T
    words = -(-len(lines) // 64)
    has_item = np.zeros((item.max() + 1, step.max() + 1, 64 * words), np.uint8)
    has_item[item, step, row] = 1
    return mining.Bitmaps(np.packbits(has_item, axis=2, bitorder="little").view(np.uint64), words)


def main(source: str, target: str, fewest: str) -> None:
    lines = Path(source).read_text().splitlines()
    bitmaps = read_bitmaps(lines)
    firsts = np.ones(len(bitmaps.bits), np.bool_)
    tree = mining.mine(bitmaps, firsts, (int(fewest), len(lines) + 1), 100, 10**8)
    names = []
    with open(target, "w") as file:
        for parent, item, is_same, support, *_ in tree.tolist():
            start = "" if parent < 0 else names[parent] + (" " if is_same else " -1 ")
            names.append(f"{start}{item + 1}")
            file.write(f"{names[-1]} -1 #SUP: {support}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
