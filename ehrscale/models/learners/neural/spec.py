"""The autoencoders of De Oliveira et al. (2022), and the networks that they are compared with."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Annotated, Literal

import polars as pl
from pydantic import Field

from ehrscale.core.errors import SpecError
from ehrscale.core.schema import LabelType
from ehrscale.core.spec import Count, Share
from ehrscale.models.calibration import Method, Optimum
from ehrscale.models.spec import (
    Feed,
    Predictor,
    Range,
    Resources,
    Size,
    Streaming,
    Target,
    Trained,
)


class Neural(Streaming):
    """A network on counts by code and time. It needs the `neural` extra."""

    max_columns: Count = 48_000
    """Past so many columns, the rarest codes are left out."""
    scaling: Literal["max", "binary"] = "max"
    """Counts are divided by the code's `max` in training, and cut off at 1. Or `binary`."""
    width: Annotated[int, Field(ge=1, le=4096)] = 32
    """Of the hidden layers."""
    learning_rate: Share = 0.001
    """Adam's. The paper's is 0.0001."""
    batch_size: Annotated[int, Field(ge=2, le=4096)] = 64
    """Rows in a step."""
    epochs: Count | None = None
    """The most. By default 5,000, or 100 without early stopping."""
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
        from ehrscale.models.learners.neural.fitting import fit

        return fit(self, columns["window"].n_unique(), training, tuning, on_round)

    @classmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        _require_extra()
        from ehrscale.models.learners.neural.predictor import NetworkPredictor

        return NetworkPredictor.unpack(cls, content)


class Autoencoder(Neural):
    """It learns to give back a case's pathway, and to blank or invert anyone else's."""

    kind: Literal["autoencoder"] = "autoencoder"
    variant: Literal["plain", "denoising", "variational"] = "plain"
    """`plain`, `variational` or `denoising`."""
    objective: Literal["inverse", "filter"] = "filter"
    """`filter`, or `inverse`, which the paper prefers."""
    latent: Annotated[int, Field(ge=1, le=4096)] = 8
    """The size of the latent layer."""
    noise: Annotated[float, Field(gt=0, le=0.5)] = 0.001
    """The share of cells that `denoising` flips in training."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | Optimum = "gini"

    def idle_options(self) -> dict[str, str]:
        return {} if self.variant == "denoising" else {"noise": "`variant: denoising`"}


class Network(Neural):
    """A dense or recurrent classifier, with batch normalisation."""

    kind: Literal["network"] = "network"
    layer: Literal["dense", "lstm", "gru", "bilstm", "bigru"] = "gru"
    """`dense`, `lstm`, `gru`, `bilstm` or `bigru`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The share of units that are dropped in training."""


def _are_bins(windows: pl.Series) -> bool:
    return len(windows) > 1 and windows.is_unique().all() and windows.str.contains("-").all()


def _require_extra() -> None:
    if not all(map(find_spec, ("jax", "flax", "optax"))):
        raise SpecError("This model needs JAX, Flax and Optax. Install ehrscale[neural].")
