"""Keep a TLS scheduler running here, with its workers as SLURM jobs, until it is interrupted."""

import argparse
import signal
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Security

TLS_PRELOAD = "ehrscale.cluster.tls"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tls", type=Path, required=True, help="From `ehrscale certificates`.")
    parser.add_argument(
        "--interface",
        required=True,
        help="The cluster's private network, such as ib0. XGBoost's traffic is not encrypted.",
    )
    parser.add_argument("--scheduler-file", default="scheduler.json")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--cores", type=int, default=8, help="Per job, each with a worker.")
    parser.add_argument("--walltime", default="08:00:00")
    parser.add_argument("--queue")
    parser.add_argument("--account")
    options = parser.parse_args()

    tls = options.tls.resolve()
    files = {
        f"tls_{role}_{kind}": str(tls / f"{role}.{suffix}")
        for role in ("scheduler", "worker", "client")
        for kind, suffix in (("cert", "pem"), ("key", "key"))
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with SLURMCluster(
        n_workers=options.jobs * options.cores,
        cores=options.cores,
        processes=options.cores,
        memory=f"{3 * options.cores}GB",
        walltime=options.walltime,
        queue=options.queue,
        account=options.account,
        interface=options.interface,
        protocol="tls://",
        security=Security(require_encryption=True, tls_ca_file=str(tls / "ca.pem"), **files),
        scheduler_options={
            "scheduler_file": options.scheduler_file,
            "preload": [TLS_PRELOAD],
            "dashboard": False,
            "dashboard_address": "127.0.0.1:0",
        },
        # No other user's job may share a node, and so reach XGBoost's ports from within it.
        job_extra_directives=["--exclusive=user"],
        # Dask owns the cores.
        job_script_prologue=["export POLARS_MAX_THREADS=1"],
        worker_extra_args=[
            "--no-dashboard",
            "--dashboard-address=127.0.0.1:0",
            f"--preload={TLS_PRELOAD}",
            f"--preload-nanny={TLS_PRELOAD}",
        ],
    ) as cluster:
        # A job that reaches its wall time is replaced.
        cluster.adapt(minimum_jobs=options.jobs, maximum_jobs=options.jobs)
        try:
            print(f"Waiting for SLURM to start a worker for {cluster.scheduler_address}.")
            cluster.wait_for_workers(1)
            print("Ready for jobs.", flush=True)
            while True:
                signal.pause()
        except KeyboardInterrupt:
            print("Cancelling the workers' jobs.")


if __name__ == "__main__":
    main()
