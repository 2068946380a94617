"""Errors that a user can act on. A message names the place, the cause and the fix.

Messages reach logs, so they point at a file and a line and never quote patient data.
"""

from collections.abc import Iterable
from difflib import get_close_matches


class EhrscaleError(Exception):
    """The CLI prints these without a traceback and exits with 2."""


class SpecError(EhrscaleError):
    """A pipeline, an option or a query asks for something that cannot be done."""


class DataError(EhrscaleError):
    """A source or label file cannot be read as described."""


class StoreError(EhrscaleError):
    """The store lacks something, is damaged or busy, or cannot be written."""


class ClusterError(EhrscaleError):
    """The cluster cannot be reached, or cannot run this work."""


class ClusterLostError(ClusterError):
    """The scheduler went away."""


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """A sentence with the closest known word, or nothing if none is close."""
    by_lower_case = {word.lower(): word for word in known}
    close = get_close_matches(given.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""


def unknown(what: str, given: str, known: Iterable[str]) -> str:
    choices = list(known)
    advice = did_you_mean(given, choices) or f" Choose from: {', '.join(choices)}."
    return f"unknown {what} '{given}'.{advice}"
