"""What each worker checks about itself before a run. Dask's own check skips our libraries."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from distributed import get_worker

from ehrscale.core.errors import ClusterError, EhrscaleError
from ehrscale.core.spec import fingerprint
from ehrscale.sources.readers.listing import is_reachable
from ehrscale.store.backend import Backend
from ehrscale.store.keys import library_versions

Build = dict[str, str]


@cache
def build() -> Build:
    """The versions that must be equal everywhere. Two checkouts can share a version number."""
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    code = fingerprint([path.read_text("utf-8") for path in sources])[:12]
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    versions = {name.removesuffix("-cpu"): version for name, version in library_versions().items()}
    return {"python": python, **versions, "ehrscale code": code}


def mismatch(expected: Build) -> str | None:
    differences = [
        f"{name} {build().get(name, 'missing')} (the client has {version})"
        for name, version in expected.items()
        if build().get(name) != version
    ]
    return f"has {', '.join(differences)}" if differences else None


@dataclass(frozen=True)
class Needs:
    """What a run needs of a worker."""

    build: Build
    url: str
    sources: Sequence[str]

    def fault(self, probe: str | None = None) -> str | None:
        """What keeps this worker from the run. `probe` is a file that the client just stored."""
        if fault := mismatch(self.build):
            return fault
        try:
            backend = Backend(self.url)
            if probe:
                backend.files.replace(probe, backend.files.read(probe))
            elif not backend.exists():
                raise FileNotFoundError
            missing = [source for source in self.sources if not is_reachable(source)]
        except FileNotFoundError:
            return f"does not see the client's store at {self.url}"
        except EhrscaleError as error:
            return f"failed: {error}"
        return f"does not find {', '.join(missing)}" if missing else None


_met: set[str] = set()


@dataclass(frozen=True)
class Checked:
    """Holds a worker that joins during a run to the same needs."""

    function: Callable[..., Any]
    needs: Needs

    def __call__(self, *arguments: Any) -> Any:
        if (key := fingerprint(self.needs)) not in _met:
            if fault := self.needs.fault():
                raise ClusterError(f"The worker {get_worker().address} {fault}. Stop or mend it.")
            _met.add(key)
        return self.function(*arguments)
