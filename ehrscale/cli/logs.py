"""Log messages on standard error."""

import logging
import sys

from ehrscale.core.errors import printable


class _TerminalHandler(logging.Handler):
    """Prints a message after its level, as in `warning: ...`, and never a traceback."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            # Progress bars replace `sys.stderr` while they run, to keep other lines above them.
            sys.stderr.write(f"{record.levelname.lower()}: {printable(record.getMessage())}\n")
        except Exception:
            self.handleError(record)


_HANDLER = _TerminalHandler()
# Dask logs tracebacks of failures that the command goes on to explain in one message.
_HANDLER.addFilter(
    lambda record: record.name.partition(".")[0] == "ehrscale" or record.levelno >= logging.CRITICAL
)


def show_logs(*, verbose: bool) -> None:
    """Show ehrscale's warnings, and keep other libraries quiet.

    Call it before Dask is imported. Dask adds a handler of its own if the root logger has none.

    Args:
        verbose: Show ehrscale's INFO messages too.
    """
    logging.getLogger().addHandler(_HANDLER)
    logging.getLogger("ehrscale").setLevel(logging.INFO if verbose else logging.WARNING)
