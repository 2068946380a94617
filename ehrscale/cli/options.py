"""Arguments and options that several commands take."""

from typing import Annotated

from typer import Argument, Option

Reference = Annotated[
    str, Argument(metavar="NAME[@VERSION]", help="A bare name is the latest version.")
]
StoreUrl = Annotated[
    str | None,
    Option("--store", metavar="URL", help="Default: EHRSCALE_STORE, then ./ehrscale-store."),
]
AsJson = Annotated[bool, Option("--json", help="Print JSON, for programs.")]
OutputOption = Annotated[
    str | None, Option("--output", "-o", metavar="FILE", help="Write .parquet, .csv or .json.")
]
SplitName = Annotated[str | None, Option("--split", help="train, tuning or held_out.")]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in events.subjects=5000."),
]
