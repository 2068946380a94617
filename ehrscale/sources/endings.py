"""What a file's name says that it is."""

import re

PARQUET = (".parquet", ".pq", ".parq", ".parquet.gzip", ".parquet.snappy")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_TEXTS = tuple(
    text + compression
    for text in (".csv", ".tsv", ".psv", ".txt")
    for compression in ("", *COMPRESSIONS)
)
TABLES = (*PARQUET, *_TEXTS, *WORKBOOKS)

# These formats are not read. Each has its name for messages, and a pattern for its endings.
_OTHER_FORMATS = {
    "an Arrow (Feather) file": "feather|arrow|ipc",
    "a JSON file": "json|jsonl|ndjson",
    "a Stata file": "dta",
    "a SAS file": "sas7bdat|xpt",
    "an SPSS file": "sav|zsav",
    "an R data file": "rds|rda|rdata",
    "a database, such as SQLite's": "db|sqlite3?|duckdb|mdb|accdb",
    "an Avro or ORC file": "avro|orc",
    "an archive": "zip|tar|tgz|7z|rar",
    "a compressed Parquet file or workbook": "parquet|xlsx?",
}
# Operating systems, Office, Spark and publishers leave such files beside the data.
_DEBRIS = re.compile(
    r"\..*|~\$.*|__MACOSX|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier"
    r"|_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_\w+)|.*_\$folder\$"
    r"|(README.*|LICEN[CS]E|CHANGELOG|(SHA\d+|MD5)SUMS|robots)\.txt|index\.html|.*manifest"
    r"|README|LICEN[CS]E|(SHA\d+|MD5)SUMS|.*\.(crc|lock|md|ya?ml|md5|sha256)",
    re.IGNORECASE,
)


def is_parquet(url: str) -> bool:
    """Tell whether a file is read as Parquet.

    Args:
        url: Its name or URL, in any letter case.

    Returns:
        Whether it has one of the endings in `PARQUET`.
    """
    return url.lower().endswith(PARQUET)


def is_workbook(url: str) -> bool:
    """Tell whether a file is read as an Excel or ODS workbook.

    Args:
        url: Its name or URL, in any letter case.

    Returns:
        Whether it has one of the endings in `WORKBOOKS`.
    """
    return url.lower().endswith(WORKBOOKS)


def is_text(url: str) -> bool:
    """Tell whether a file is read as delimited text.

    Args:
        url: Its name or URL, in any letter case.

    Returns:
        True for all but Parquet and workbooks, so that a file such as `labs.dat` can be named.
    """
    return not (is_parquet(url) or is_workbook(url))


def other_format(url: str) -> str | None:
    """Recognise a format that ehrscale does not read.

    Args:
        url: A file's name or URL, in any letter case.

    Returns:
        Words such as "a Stata file", or None for a table or an unknown ending.
    """
    if url.lower().endswith(TABLES):
        return None
    for words, endings in _OTHER_FORMATS.items():
        if re.search(rf"\.({endings})(\.(gz|bz2|xz|zst))?$", url, re.IGNORECASE):
            return words
    return None


def is_debris(relative_path: str) -> bool:
    """Tell whether a file is known to hold no records, as a README or `_SUCCESS` is.

    Args:
        relative_path: Its path below the folder that the user named.

    Returns:
        Whether its name, or that of a folder on this path, is such a name.
    """
    return any(map(_DEBRIS.fullmatch, relative_path.split("/")))


def stem(url: str) -> str:
    """Take the bare name of a table.

    Args:
        url: A path or URL, with either kind of slash.

    Returns:
        `labs` for `data/labs.csv.gz`. An ending that is not a table's stays.
    """
    name = url.replace("\\", "/").rstrip("/").rpartition("/")[2]
    endings = list(filter(name.lower().endswith, TABLES))
    return name[: -len(max(endings, key=len))] if endings else name
