"""Receipts say which parts came of which inputs. Only a receipt allows reuse."""

import json
from collections.abc import Callable
from itertools import compress
from typing import TypeVar

from ehrscale.core.threads import in_threads
from ehrscale.store.files import Files
from ehrscale.store.manifest import Record
from ehrscale.store.parts import Parts

RECEIPTS = "receipts"
Result = TypeVar("Result", bound=Record)


class Receipts:
    def __init__(self, files: Files, parts: Parts) -> None:
        self._files, self._parts = files, parts

    def find(self, key: str, kind: type[Result]) -> Result | None:
        """The recorded result. A receipt for a lost or damaged part is retired."""
        try:
            result = kind.model_validate(json.loads(self._files.read(_path(key)))["result"])
            if self._parts.intact(list(result.stored_parts())):
                return result
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            pass  # An unreadable receipt costs only the work that it would have saved.
        self.retire(key)
        return None

    def record(self, key: str, result: Result) -> Result:
        """Record a finished result. Whoever comes second adopts the first one's."""
        parts = [part.path for part in result.stored_parts()]
        content = json.dumps({"parts": parts, "result": result.model_dump(mode="json")})
        if self._files.create(_path(key), content.encode()):
            return result
        return self.find(key, type(result)) or result

    def once(self, key: str, kind: type[Result], compute: Callable[[], Result]) -> Result:
        return self.find(key, kind) or self.record(key, compute())

    def retire(self, key: str) -> None:
        self._files.delete([_path(key)])

    def beyond(self, kept: set[str]) -> list[str]:
        """The paths of the receipts that refer to any other parts than these."""

        def is_beyond(path: str) -> bool:
            try:
                return not kept.issuperset(json.loads(self._files.read(path))["parts"])
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                return True

        paths = [f"{RECEIPTS}/{name}" for name in self._files.names(RECEIPTS)]
        return list(compress(paths, in_threads(is_beyond, paths)))


def _path(key: str) -> str:
    return f"{RECEIPTS}/{key}.json"
