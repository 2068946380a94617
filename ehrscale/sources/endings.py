"""What a file's name says that it is."""

import re
from pathlib import PureWindowsPath

PARQUET = (".parquet", ".pq", ".parq", ".parquet.gzip", ".parquet.snappy")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_TEXTS = tuple(
    text + compression
    for text in (".csv", ".tsv", ".psv", ".txt")
    for compression in ("", *COMPRESSIONS)
)
TABLES = (*PARQUET, *_TEXTS, *WORKBOOKS)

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
# What operating systems, Office, Spark and publishers leave beside data.
_DEBRIS = re.compile(
    r"\..*|~\$.*|__MACOSX|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier"
    r"|_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_\w+)|.*_\$folder\$"
    r"|(README.*|LICEN[CS]E|CHANGELOG|(SHA\d+|MD5)SUMS|robots)\.txt|index\.html|.*manifest"
    r"|README|LICEN[CS]E|(SHA\d+|MD5)SUMS|.*\.(crc|lock|md|ya?ml|md5|sha256)",
    re.IGNORECASE,
)


def is_parquet(url: str) -> bool:
    return url.lower().endswith(PARQUET)


def is_workbook(url: str) -> bool:
    return url.lower().endswith(WORKBOOKS)


def is_text(url: str) -> bool:
    """A file that is named outright is read as text whatever its ending, as `labs.dat` is."""
    return not (is_parquet(url) or is_workbook(url))


def other_format(url: str) -> str | None:
    """What the file is, in words, if its ending is that of a format that is not read."""
    if url.lower().endswith(TABLES):
        return None
    for words, endings in _OTHER_FORMATS.items():
        if re.search(rf"\.({endings})(\.(gz|bz2|xz|zst))?$", url, re.IGNORECASE):
            return words
    return None


def is_debris(relative_path: str) -> bool:
    """Whether the file, or a folder above it, is known to hold no records."""
    return any(map(_DEBRIS.fullmatch, relative_path.split("/")))


def stem(url: str) -> str:
    """A file's name without its folder and without the endings of a table."""
    name = PureWindowsPath(url).name  # That takes both kinds of slash.
    endings = [ending for ending in TABLES if name.lower().endswith(ending)]
    return name[: -len(max(endings, key=len))] if endings else name
