"""The autoencoders of De Oliveira et al. (2022), and the networks that they are compared with."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Annotated, Literal

import polars as pl
from pydantic import Field

from ehrscale.errors import SpecError
from ehrscale.models.calibration import Method, Optimum
from ehrscale.models.spec import (
    Count,
    Feed,
    Predictor,
    Range,
    Resources,
    Share,
    Size,
    Streaming,
    Target,
    Trained,
)
from ehrscale.schema import LabelType


class Neural(Streaming):
    """Its columns are whole codes, each with the same bins, nearest first."""

    max_columns: Count = 48_000
    scaling: Literal["max", "binary"] = "max"
    width: Annotated[int, Field(ge=1, le=4096)] = 32
    learning_rate: Share = 0.001
    batch_size: Annotated[int, Field(ge=2, le=4096)] = 64
    epochs: Count | None = None
    early_stopping: Count | None = 25
    calibrate: Method | None = "sigmoid"

    suffix = "npz"
    label_types = ("boolean",)
    is_collective = False
    search_space = {
        "learning_rate": Range(low=1e-4, high=1e-2, log=True),
        "width": Range(low=8, high=128, log=True),
    }

    def check_labels(self, label_type: LabelType) -> None:
        _require_extra()
        super().check_labels(label_type)

    def choose_columns(self, columns: pl.DataFrame) -> pl.DataFrame:
        bins = columns.group_by("block", "code").agg("window")["window"].unique()
        is_count = columns["aggregation"].is_in(["count", "present"]).all()
        if len(bins) > 1 or not is_count or not all(map(_are_bins, bins)):
            raise SpecError(
                f"model: {self.kind} reads counts by code and time, so every block must be "
                "windowed, with the same two or more bins and one aggregation, as in "
                "{kind: windowed, lookback: 720d, step: 30d, aggregations: count}."
            )
        if columns.is_empty():
            return columns
        totals = columns.group_by("block", "code", maintain_order=True).agg(pl.sum("prevalence"))
        kept = totals.sort("prevalence", descending=True, maintain_order=True)
        kept = kept.head(max(self.max_columns // len(bins[0]), 1))
        return columns.join(kept, on=["block", "code"], how="semi", maintain_order="left")

    def train(
        self,
        target: Target,
        columns: pl.DataFrame,
        size: Size,
        training: Feed,
        tuning: Feed | None,
        resources: Resources,
        on_round: Callable[[], None],
    ) -> Trained:
        _require_extra()
        from ehrscale.models.neural.fitting import fit

        return fit(self, columns["window"].n_unique(), training, tuning, on_round)

    @classmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        _require_extra()
        from ehrscale.models.neural.predictor import Fitted

        return Fitted.unpack(cls, content)


class Autoencoder(Neural):
    """It learns to give back a case's pathway, and to blank or invert anyone else's."""

    kind: Literal["autoencoder"] = "autoencoder"
    variant: Literal["plain", "denoising", "variational"] = "plain"
    objective: Literal["inverse", "filter"] = "filter"
    latent: Annotated[int, Field(ge=1, le=4096)] = 8
    noise: Annotated[float, Field(gt=0, le=0.5)] = 0.001
    threshold: Annotated[float, Field(gt=0, lt=1)] | Optimum = "gini"


class Network(Neural):
    kind: Literal["network"] = "network"
    layer: Literal["dense", "lstm", "gru", "bilstm", "bigru"] = "gru"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2


def _are_bins(windows: pl.Series) -> bool:
    return len(windows) > 1 and windows.is_unique().all() and windows.str.contains("-").all()


def _require_extra() -> None:
    if not all(map(find_spec, ("jax", "flax", "optax"))):
        raise SpecError("This model needs JAX, Flax and Optax. Install ehrscale[neural].")
