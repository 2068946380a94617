"""Errors that a user can act on. A message names the place, the cause and the fix.

Messages reach logs, so they point at a file and a line and never quote patient data.
"""

import re
from collections.abc import Iterable
from difflib import get_close_matches

# A terminal would obey these, and the last ones reverse the order of what it shows.
CONTROL_CHARACTERS = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"


def printable(text: str) -> str:
    """Make text safe to show on a terminal.

    Args:
        text: Such as a file's name or a code.

    Returns:
        The text with control characters spelt out, as in `\\x1b`. Tabs and line ends stay.
    """
    return re.sub(CONTROL_CHARACTERS, lambda match: ascii(match[0])[1:-1], text)


class EhrscaleError(Exception):
    """The base of every error that a user can act on.

    Its message names the place, the cause and the fix, and quotes no patient data. The command
    line prints it without a traceback and exits with 2.
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class SpecError(EhrscaleError):
    """A pipeline, an option or a query asks for something that cannot be done."""


class DataError(EhrscaleError):
    """A source or label file cannot be read as described."""


class StoreError(EhrscaleError):
    """The store lacks something, is damaged or busy, or cannot be written."""


class DiskFullError(StoreError):
    """The store's disk, or the user's quota on it, has no space left."""


class ClusterError(EhrscaleError):
    """The cluster cannot be reached, or cannot run this work."""


class ClusterLostError(ClusterError):
    """The scheduler went away."""


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """Suggest the word that was probably meant.

    Args:
        given: What the user wrote. Letter case does not count.
        known: The words that would have been accepted.

    Returns:
        A sentence that starts with a space, to end a message with. Empty if no word is close.
    """
    by_lower_case = {word.lower(): word for word in known}
    close = get_close_matches(given.lower(), by_lower_case, n=1)
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""


def unknown_name_message(what: str, given: str, known: Iterable[str]) -> str:
    """Word the message for a name that is not among the choices.

    Args:
        what: The sort of name, such as "block".
        given: What the user wrote.
        known: The names that would have been accepted.

    Returns:
        A message that suggests the closest choice, or else lists them all.
    """
    choices = list(known)
    advice = did_you_mean(given, choices) or f" Choose from: {', '.join(choices)}."
    return f"unknown {what} '{given}'.{advice}"
