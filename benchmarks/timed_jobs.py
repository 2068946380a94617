"""The rows of the timing table: every source, cohort, family, aggregation, export and model."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ehrscale
from ehrscale.features.families.aggregation import AGGREGATIONS

MILLION = 1_000_000


@dataclass(frozen=True)
class Job:
    """The last stage of `pipeline` is timed; or with `call`, only what reads its version."""

    name: str
    shape: str
    pipeline: dict[str, Any] = field(default_factory=dict)
    form: str = "meds"
    subjects: int = MILLION
    command: str = "run {scratch}/p.yaml"
    call: Callable[[ehrscale.Store, Path], object] | None = None

    @property
    def title(self) -> str:
        return f"{self.name}, {self.shape}"


LABELS = {"cohort": {"kind": "labels", "path": "labels"}}
WINDOWS = {"icu": ["6h", "all"], "claims": ["90d", "2y", "all"], "hourly": ["3h", "all"]}
SMALL = {"kind": "windowed", "windows": "all", "aggregations": ["count", "mean", "last"]}
BINS = {"kind": "windowed", "lookback": "10y", "step": "1y", "aggregations": "count"}


def sources() -> Iterator[Job]:
    def source(form: str, shape: str, **events: Any) -> Job:
        return Job(f"source: {form}", shape, {"events": events}, form)

    yield from (Job("source: meds", shape) for shape in WINDOWS)
    yield source("long CSV", "claims", format="table", tables={"path": "events.csv"})
    wide = {"path": "events.csv", "columns": "*"}
    yield source("wide CSV", "hourly", format="table", tables=wide)
    for form, shape in {"mimic": "hourly", "omop": "claims", "physionet2012": "hourly"}.items():
        yield source(form, shape, format=form, path=".")


def cohorts() -> Iterator[Job]:
    stay = {"index": "ADMISSION", "outcome": "MEDS_DEATH", "until": "DISCHARGE"}
    kidneys = {"creatinine": "Creatinine", "admission": "ADMISSION", "discharge": "DISCHARGE"}
    later = {"index": "DX//A*", "outcome": "DX//B*", "horizon": "1y", "follow_up": "complete"}
    for kind, shape, settings in (
        ("labels", "hourly", LABELS["cohort"]),
        ("outcome", "icu", stay | {"offset": "24h"}),
        ("outcome", "claims", later | {"take": "first", "include": {"age": {"min": 42}}}),
        ("outcome", "hourly", stay | {"offset": "1h", "step": "1h"}),
        ("adverse_drug_event", "claims", {"target": "H91.9"}),
        ("acute_kidney_injury", "icu", kidneys | {"offset": "12h"}),
    ):
        yield Job(f"cohort: {kind}", shape, {"cohort": settings | {"kind": kind}})


def families() -> Iterator[Job]:
    years, day = {"lookback": "10y", "step": "1y"}, {"lookback": "24h", "step": "4h"}
    for name, shape, settings in (
        ("demographics", "claims", {}),
        *(("windowed", shape, {"windows": own}) for shape, own in WINDOWS.items()),
        ("windowed, ICD ancestors", "claims", {"windows": "all", "hierarchy": "icd10"}),
        ("weighted", "claims", {"bins": ["90d", "1y", "3y", "10y"]}),
        ("weighted", "hourly", {"bins": ["1h", "3h", "12h"]}),
        ("weighted, learned", "claims", {"bins": ["1y", "3y", "10y"], "weights": "learned"}),
        ("symbolic", "icu", {"lookback": "24h"}),
        ("trend", "icu", day),
        ("trend", "hourly", {"lookback": "6h", "step": "1h", "trends": "global"}),
        ("patterns", "icu", day | {"codes": ["HR", "SysABP", "Temp", "BUN", "pH"]}),
        ("patterns", "claims", years | {"support": 0.02}),
        ("intervals", "icu", day | {"codes": ["HR", "SysABP", "Temp"]}),
    ):
        block = {"kind": name.partition(",")[0], **settings}
        yield Job(f"family: {name}", shape, LABELS | {"features": {"b": block}})
    for name in AGGREGATIONS:
        block = {"kind": "windowed", "windows": WINDOWS["icu"], "aggregations": name}
        yield Job(f"aggregation: {name}", "icu", LABELS | {"features": {"b": block}})


def exports() -> Iterator[Job]:
    def export(name: str, command: str, call: Callable[..., object], shape: str = "icu") -> Job:
        block = SMALL if shape == "icu" else BINS | {"max_codes": 200}
        model = {"model": {"kind": "xgboost", "rounds": 50}} if shape == "icu" else {}
        pipeline = LABELS | {"features": {"b": block}} | model
        return Job(f"export: {name}", shape, pipeline, command=command, call=call)

    for suffix in ("parquet", "csv", "json"):
        yield export(
            suffix,
            f"query p -o {{scratch}}/out.{suffix}",
            lambda s, to, suffix=suffix: s.features("p").write(to / f"out.{suffix}"),
        )
    yield export(
        "long parquet",
        "query p --long -o {scratch}/out.parquet",
        lambda s, to: s.features("p").write(to / "out.parquet", long=True),
        "claims",
    )
    yield export(
        "Matrix Market",
        "query p --sparse {scratch}/out",
        lambda s, to: s.features("p").write_sparse(to / "out"),
        "claims",
    )
    yield export(
        "MEDS",
        "export p --meds {scratch}/out",
        lambda s, to: s.events("p").to_meds(to / "out"),
        "claims",
    )
    yield export(
        "point in time",
        "query p --at {scratch}/labels -o {scratch}/out.parquet",
        lambda s, to: s.features("p").at(to / "labels"),
    )
    yield export(
        "predictions", "predict p -o {scratch}/out.parquet", lambda s, _: s.model("p").predict()
    )
    yield export("report", "report p -o {scratch}/out.html", lambda s, _: s.report("p"))
    yield export(
        "profile of codes", "describe p --codes", lambda s, _: s.events("p").profile(), "claims"
    )
    for name in ("to_scipy", "to_numpy", "to_polars", "to_pandas", "to_arrow"):
        yield export(name, "", lambda s, _, name=name: getattr(s.features("p"), name)())
    yield export("to_dask", "", lambda s, _: s.features("p").to_dask().count().compute())
    yield export(
        "arrays", "", lambda s, _: deque(s.features("p").arrays("b").batches(), 0), "claims"
    )


def models() -> Iterator[Job]:
    """Rounds and epochs are fixed, so that ten times the subjects is ten times the work."""
    from sklearn.linear_model import SGDClassifier

    for kind, shape, subjects, settings in (
        ("xgboost", "icu", MILLION, {"rounds": 100, "early_stopping": None}),
        ("xgboost", "claims", MILLION, {"rounds": 100, "early_stopping": None}),
        ("logistic", "claims", MILLION, {}),
        ("naive_bayes", "icu", MILLION, {}),
        ("estimator", "icu", 100_000, {"estimator": SGDClassifier("log_loss", max_iter=20)}),
        ("decision_tree", "icu", 100_000, {}),
        ("random_forest", "icu", 100_000, {"trees": 50}),
        ("weighted_forest", "claims", 100_000, {"trees": 50}),
        ("perceptron", "icu", 100_000, {"epochs": 10}),
        ("ensemble", "icu", 100_000, {"members": [{"kind": "logistic"}, {"kind": "naive_bayes"}]}),
        ("ripper", "icu", 100_000, {}),
        ("c45", "icu", 100_000, {}),
        ("autoencoder", "claims", 100_000, {"epochs": 2}),
        ("network", "claims", 100_000, {"epochs": 2}),
        ("svm", "icu", 10_000, {}),
        ("nearest_neighbours", "icu", 10_000, {}),
    ):
        block = SMALL if shape == "icu" else BINS | {"max_codes": 200}
        pipeline = LABELS | {"features": {"b": block}, "model": {"kind": kind, **settings}}
        command = {"command": ""} if kind == "estimator" else {}
        yield Job(f"model: {kind}", shape, pipeline, subjects=subjects, **command)


JOBS = {job.title: job for kind in (sources, cohorts, families, exports, models) for job in kind()}
