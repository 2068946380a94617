"""Commands that compute."""

from typing import Annotated, Literal

from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, Settings, StoreUrl
from ehrscale.cli.output import report


def run(
    pipeline: Annotated[str, Argument(help="A YAML file.")],
    until: Annotated[
        Literal["events", "cohort", "features", "model"], Option(help="The last stage to run.")
    ] = "model",
    settings: Settings = None,
    workers: Annotated[int | None, Option(help="Threads to use here. Default: all cores.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    store: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Ingest events, build the cohort and its features, train, and publish a version."""
    from ehrscale.pipeline.file import parse_overrides

    result = ehrscale.run(
        pipeline,
        store=store,
        scheduler=scheduler,
        workers=workers,
        until=until,
        overrides=parse_overrides(settings or []),
    )
    report(result.summary(), str(result), as_json)
