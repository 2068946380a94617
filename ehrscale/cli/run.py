"""Commands that compute, or prepare a cluster to."""

from typing import Annotated, Literal

from typer import Argument, Option

import ehrscale
from ehrscale.cli.options import AsJson, SetOption, StoreUrl
from ehrscale.cli.output import print_json, print_result
lazy from ehrscale.cluster.certificates import make_certificates
lazy from ehrscale.pipeline.file import parse_overrides

PipelineFile = Annotated[str, Argument(help="A YAML file.")]
Until = Annotated[
    Literal["events", "cohort", "features", "model"], Option(help="The last stage to run.")
]
Workers = Annotated[int | None, Option(help="Threads to use here. Default: all cores.")]
_SCHEDULER = Option(metavar="ADDRESS", help="A Dask scheduler's address, or its scheduler file.")
Tls = Annotated[
    str | None, Option(metavar="FOLDER", help="The cluster's certificates. Default: EHRSCALE_TLS.")
]


def run(
    pipeline: PipelineFile,
    until: Until = "model",
    settings: SetOption = None,
    workers: Workers = None,
    scheduler: Annotated[str | None, _SCHEDULER] = None,
    tls: Tls = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Ingest events, build the cohort and its features, train, and publish a version."""
    result = ehrscale.run(
        pipeline,
        store=store_url,
        scheduler=scheduler,
        tls=tls,
        workers=workers,
        until=until,
        overrides=parse_overrides(settings or []),
    )
    print_result(result.summary(), str(result), as_json)


def compare(
    study: PipelineFile,
    settings: SetOption = None,
    workers: Workers = None,
    scheduler: Annotated[str | None, _SCHEDULER] = None,
    tls: Tls = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Compare a grid of pipelines under the same folds, and publish the results."""
    overrides = parse_overrides(settings or [])
    results = ehrscale.compare(
        study, store=store_url, scheduler=scheduler, tls=tls, workers=workers, overrides=overrides
    )
    if as_json:
        print_json(results.summary())
    else:
        print(results)


def submit(
    pipeline: PipelineFile,
    scheduler: Annotated[str, _SCHEDULER],
    tls: Tls = None,
    until: Until = "model",
    settings: SetOption = None,
    store_url: StoreUrl = None,
    as_json: AsJson = False,
) -> None:
    """Hand a pipeline to a cluster, and print the job's id."""
    overrides = parse_overrides(settings or [])
    job = ehrscale.submit(
        pipeline, store=store_url, scheduler=scheduler, tls=tls, until=until, overrides=overrides
    )
    print_result({"id": job.id}, job.id, as_json)


def certificates(
    folder: Annotated[str, Argument(help="A new folder.")],
    hosts: Annotated[
        list[str] | None, Option("--host", help="A further name or address of the S3 server.")
    ] = None,
    days: Annotated[int, Option(min=1, max=36500, help="How long they are valid.")] = 365,
) -> None:
    """Make the certificates for one cluster's mutual TLS."""
    make_certificates(folder, hosts=hosts or [], days=days)
    print(f"Wrote {folder}, valid for {days} days. Its keys admit anyone to the cluster.")
