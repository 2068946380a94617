"""Receipts say which parts came of which inputs. Only a receipt allows reuse."""

import json
import logging
from collections.abc import Callable
from itertools import compress

from ehrscale.core.threads import in_threads
from ehrscale.store.files import Files
from ehrscale.store.parts import Parts
from ehrscale.store.records import Record

_log = logging.getLogger(__name__)

_RECEIPTS = "receipts"


class Receipts:
    """A store's finished work, by reuse key. It is what lets a run skip steps, and resume."""

    def __init__(self, files: Files, parts: Parts) -> None:
        self._files = files
        self._parts = parts

    def find[ResultT: Record](self, key: str, kind: type[ResultT]) -> ResultT | None:
        """Look for a step's result. A receipt whose parts are lost or damaged is retired.

        Args:
            key: The step's `reuse_key`.
            kind: The class of its result.

        Returns:
            The recorded result, or None if the step has to run.
        """
        try:
            result = kind.model_validate(json.loads(self._files.read(_path(key)))["result"])
            if self._parts.intact(list(result.stored_parts())):
                _log.debug("Found %s (%s).", _path(key), kind.__name__)
                return result
        except FileNotFoundError:
            return None
        except ValueError, KeyError, TypeError:
            pass  # An unreadable receipt costs only the work that it would have saved.
        _log.info("Retiring %s: it or one of its parts is damaged or missing.", _path(key))
        self.retire(key)
        return None

    def record[ResultT: Record](self, key: str, result: ResultT) -> ResultT:
        """Record a step's result, once all its parts are written.

        Args:
            key: The step's `reuse_key`.
            result: What it made.

        Returns:
            The result to go on with. If another task recorded one first, it is that task's.
        """
        parts = [part.path for part in result.stored_parts()]
        content = json.dumps({"parts": parts, "result": result.model_dump(mode="json")})
        if self._files.create(_path(key), content.encode()):
            _log.debug("Recorded %s (%s).", _path(key), type(result).__name__)
            return result
        return self.find(key, type(result)) or result

    def once[ResultT: Record](
        self, key: str, kind: type[ResultT], compute: Callable[[], ResultT]
    ) -> ResultT:
        """Run a step unless its result is recorded.

        Args:
            key: The step's `reuse_key`.
            kind: The class of its result.
            compute: Does the work, and writes the parts.

        Returns:
            The result, whether old or new.
        """
        return self.find(key, kind) or self.record(key, compute())

    def retire(self, key: str) -> None:
        """Remove a receipt, so that its step runs again. Its parts stay.

        Args:
            key: The step's `reuse_key`.
        """
        self._files.delete([_path(key)])

    def stale_paths(self, kept: set[str]) -> list[str]:
        """Find the receipts that garbage collection must remove.

        Args:
            kept: The paths of the parts that will stay.

        Returns:
            The paths of the receipts that refer to any other part, or cannot be read.
        """

        def is_stale(path: str) -> bool:
            try:
                return not kept.issuperset(json.loads(self._files.read(path))["parts"])
            except FileNotFoundError, ValueError, KeyError, TypeError:
                return True

        paths = [f"{_RECEIPTS}/{name}" for name in self._files.names(_RECEIPTS)]
        return list(compress(paths, in_threads(is_stale, paths)))


def _path(key: str) -> str:
    return f"{_RECEIPTS}/{key}.json"
