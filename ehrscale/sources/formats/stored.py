"""Events that another pipeline has stored."""

from typing import Literal

from ehrscale.core.errors import SpecError
from ehrscale.sources.base import Source, SourceTable, Withheld


class Stored(Source):
    """The events of a version in the same store. Nothing is read or stored again."""

    format: Literal["stored"] = "stored"
    version: str
    """The version whose events to use, as `NAME` for the latest, `NAME@N` or `NAME@TAG`."""

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        idle["max_bad_rows"] = idle["repeated_rows"] = "a source that is read"
        return idle

    def event_tables(self, withheld: Withheld) -> list[SourceTable]:
        # A run puts the version's own source in its place before it asks.
        raise SpecError("Stored events have no files of their own.")
