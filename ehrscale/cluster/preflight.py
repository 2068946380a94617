"""What each worker checks about itself before a run. Dask's own check skips our libraries."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from distributed import get_worker

from ehrscale.cluster.tls import isolate_tls_failures
from ehrscale.core.errors import ClusterError, EhrscaleError
from ehrscale.core.fingerprints import fingerprint
from ehrscale.sources.readers.listing import is_reachable
from ehrscale.store.backend import Backend
from ehrscale.store.keys import LIBRARIES_OF_SOME_STEPS, library_versions, versions_for_some_steps

# Fingerprints of the requirements that this process is known to meet.
_requirements_met: set[str] = set()


@cache
def installed_versions() -> dict[str, str]:
    """Describe the software that must be the same on the client, scheduler and workers.

    Returns:
        By name, the versions of Python and the libraries. There is also a hash of ehrscale's
        source, since two checkouts can share a version number.
    """
    sources = sorted(Path(__file__).parent.parent.rglob("*.py"))
    code = fingerprint([path.read_text("utf-8") for path in sources])[:12]
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    # `xgboost-cpu` and `xgboost` count as one library.
    versions = {name.removesuffix("-cpu"): version for name, version in library_versions().items()}
    return {"python": python, **versions, **versions_for_some_steps(), "ehrscale code": code}


def version_mismatch(expected: dict[str, str]) -> str | None:
    """Compare this process's software with the client's.

    Args:
        expected: The client's `installed_versions()`.

    Returns:
        The differences, worded to follow "The worker ...". None if there are none.
    """
    installed = installed_versions()
    # A worker may lack an extra that the run does not need, but may not have another version.
    lacking_extras = set(LIBRARIES_OF_SOME_STEPS.values()) - installed.keys()
    differences = [
        f"{name} {installed.get(name, 'missing')} (the client has {version})"
        for name, version in expected.items()
        if installed.get(name) != version and name not in lacking_extras
    ]
    return f"has {', '.join(differences)}" if differences else None


@dataclass(frozen=True)
class WorkerRequirements:
    """What a run needs of every worker.

    Attributes:
        versions: The client's `installed_versions()`.
        store_url: The store, which a worker reaches with its own credentials.
        sources: The paths that the pipeline reads.
    """

    versions: dict[str, str]
    store_url: str
    sources: Sequence[str]

    def find_fault(self, test_file: str | None = None) -> str | None:
        """Find what keeps the calling worker from taking part.

        Args:
            test_file: The path in the store of a file that the client has just written, for
                the worker to read and write back. Without one, the store only has to exist.

        Returns:
            The first fault, worded to follow "The worker ...". None if there is none.
        """
        if mismatch := version_mismatch(self.versions):
            return mismatch
        no_store = f"does not see the client's store at {self.store_url}"
        try:
            backend = Backend(self.store_url)
            if test_file:
                backend.files.replace(test_file, backend.files.read(test_file))
            elif not backend.exists():
                return no_store
            missing = [source for source in self.sources if not is_reachable(source)]
        except FileNotFoundError:
            return no_store
        except EhrscaleError as error:
            return f"failed: {error}"
        return f"does not find {', '.join(missing)}" if missing else None


@dataclass(frozen=True)
class CheckedTask:
    """A task that first checks its worker, which may have joined after the run began.

    Attributes:
        function: The task itself.
        requirements: What is checked, once in each worker process.
    """

    function: Callable[..., Any]
    requirements: WorkerRequirements

    def __call__(self, *arguments: Any) -> Any:
        key = fingerprint(self.requirements)
        if key not in _requirements_met:
            if fault := self.requirements.find_fault():
                raise ClusterError(f"The worker {get_worker().address} {fault}. Stop or mend it.")
            isolate_tls_failures(get_worker().address)
            _requirements_met.add(key)
        return self.function(*arguments)
