"""Delta tables. Their folders keep deleted and replaced rows, and only the log says which count."""

import posixpath
import re
from collections.abc import Sequence
from urllib.parse import unquote

from ehrscale.core.errors import DataError
from ehrscale.core.locations import resolve
from ehrscale.sources.readers.files import exists, split_archive

_LOG = "/_delta_log"
# Delta, Iceberg and Hudi put a UUID into the name of each file of rows.
_MANAGED_FILE = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[^/]*\.parquet$")
_PARTITION_FOLDERS = re.compile(r"(/[^/=]+=[^/]*)+$")


def current_files(urls: Sequence[str]) -> list[str]:
    """Drop the files that a Delta table has deleted or replaced.

    Args:
        urls: The files under a path. Those of no Delta table are kept as they are.

    Returns:
        The files to read, sorted.

    Raises:
        DataError: For Iceberg, Hudi, and the features of Delta that hide rows within a file.
    """
    tables = {url.partition(f"{_LOG}/")[0] for url in urls if f"{_LOG}/" in url}
    # A glob, or the path of one partition, does not show the log.
    for folder in _possible_tables(urls):
        _refuse_other_table_formats(folder)
        if exists(folder + _LOG):
            tables.add(folder)
    inside = tuple(f"{table}/" for table in tables)
    current = [url for url in urls if not url.startswith(inside)]
    given = set(urls)
    for table in tables:
        # A file that is listed and gone is kept, so that reading it stops the run.
        current += [url for url in _listed_in_log(table) if url in given or not exists(url)]
    return sorted(current)


def _possible_tables(urls: Sequence[str]) -> set[str]:
    """The folders that may be the root of a managed table, by the names of these files."""
    folders = {
        _PARTITION_FOLDERS.sub("", posixpath.dirname(url))
        for url in urls
        if url.endswith(".parquet") and _MANAGED_FILE.search(url)
    }
    return folders | set(map(posixpath.dirname, folders))


def _refuse_other_table_formats(folder: str) -> None:
    filesystem, path = resolve(folder)
    if exists(f"{folder}/.hoodie") or filesystem.glob(f"{path}/metadata/*.metadata.json"):
        raise DataError(
            f"{folder} is an Iceberg or Hudi table, whose files hold deleted rows too. Export its "
            "current rows as Parquet."
        )


def _listed_in_log(table: str) -> list[str]:
    """The files that make up a Delta table's latest version."""
    if split_archive(table)[0] != table or table.lower().endswith(".zip"):
        raise DataError(f"{table} is a Delta table in an archive. Unpack it, and give the folder.")
    try:
        import deltalake
    except ImportError:
        raise DataError(
            f"{table} is a Delta table. Install ehrscale with its 'delta' extra."
        ) from None
    try:
        log = deltalake.DeltaTable(table)
        column_mapping = log.metadata().configuration.get("delta.columnMapping.mode", "none")
        may_hide_rows = "deletionVectors" in (log.protocol().reader_features or ())
        hides_rows = may_hide_rows and any(batch.num_rows for batch in log.deletion_vectors())
        paths = log.get_add_actions().column("path").to_pylist()
    except deltalake.exceptions.DeltaError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise DataError(
            f"Cannot read the log of the Delta table {table}: {cause}. Copy the table whole."
        ) from None
    if hides_rows or column_mapping != "none":
        raise DataError(
            f"{table} is a Delta table with deletion vectors or column mapping, which are not "
            "read. Export its current rows as Parquet."
        )
    return [f"{table}/{unquote(path)}" for path in paths]
