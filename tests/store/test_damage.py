import random
import subprocess
import sys

import pytest

from ehrscale.core.errors import StoreError
from ehrscale.store import parts
from ehrscale.store.files import Files
from tests.support import cells_of, synthetic, windowed

PIPELINE = synthetic(200, model={"kind": "xgboost", "rounds": 3}, partitions=2)
DAMAGE = {
    "truncated": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "grown": lambda content: content + b"\0",
    "altered": lambda content: content[:40] + bytes([content[40] ^ 1]) + content[41:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_part_is_named_and_a_rerun_rebuilds_it(anywhere, damage):
    first = anywhere.run_spec(PIPELINE)
    expected, part = cells_of(first.features), first.manifest.features["w"].layers[0][1].cells
    files = Files(anywhere.store.url)
    files.replace(part.path, DAMAGE[damage](files.read(part.path)))
    if damage == "grown":  # A query never reads so far.
        assert cells_of(anywhere.store.features("p")) == expected
    else:
        with pytest.raises(StoreError, match=f"{part.path} is truncated or altered"):
            anywhere.store.features("p").to_scipy()
    assert f"{part.path} is truncated or altered" in anywhere.store.verify().faults[0]
    second = anywhere.run_spec(PIPELINE)
    assert (second.version, cells_of(second.features)) == (2, expected)
    assert anywhere.store.verify("p@2").faults == []


def test_every_kind_of_part_is_verified_and_rebuilt(project):
    for part in project.run_spec(PIPELINE).manifest.stored_parts():
        latest = project.store.manifest("p")
        victim = next(p for p in latest.stored_parts() if p.checksum == part.checksum)
        path = project.folder / "store" / victim.path
        path.write_bytes(DAMAGE["altered"](path.read_bytes()))
        (fault,) = project.store.verify(latest.reference).faults
        assert str(path) in fault
        assert project.store.verify(project.run_spec(PIPELINE).manifest.reference).faults == []


def test_no_flipped_bit_gives_a_wrong_value(project, monkeypatch):
    monkeypatch.setattr(parts, "_PAGE_BYTES", 4096)
    result = project.run_spec(
        synthetic(200, features={"w": windowed(aggregations=["count", "sum"])})
    )
    path = project.folder / "store" / result.manifest.features["w"].layers[0][0].cells.path
    content, draw, refused = path.read_bytes(), random.Random(0), 0
    expected = result.features.select(features="*/sum").to_scipy()
    for _ in range(60):
        altered = bytearray(content)
        altered[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        path.write_bytes(altered)
        try:
            assert (result.features.select(features="*/sum").to_scipy() != expected).nnz == 0
        except StoreError:
            refused += 1
    assert refused > 30


def test_a_restored_part_is_trusted_again(project):
    path = project.folder / "store" / project.run_spec(PIPELINE).manifest.cohort.parts[0].path
    backup = path.read_bytes()
    path.write_bytes(DAMAGE["altered"](backup))
    assert project.store.verify().faults
    path.write_bytes(backup)
    assert project.store.verify().faults == []
    assert not project.run_spec(PIPELINE).is_new


def test_a_disk_that_refuses_more_is_named_and_publishes_nothing(project):
    expected = cells_of(project.run_spec(PIPELINE).features)
    larger = project.save(synthetic(2000))
    # The child limits itself, since code between fork and exec can deadlock beside threads.
    limited = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)); "
        "runpy.run_module('ehrscale', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", limited, "run", larger, "--store", project.store.url],
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert f"error: Cannot write {project.store.url}/parts/" in done.stderr
    assert cells_of(project.store.features("p")) == expected
    assert project.store.gc(dry_run=True).parts == []
    assert project.run_spec(larger).version == 2
