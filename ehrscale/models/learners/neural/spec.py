"""The autoencoders of De Oliveira et al. (2022), and the networks that they are compared with."""

from abc import abstractmethod
from importlib.util import find_spec
from typing import Annotated, Literal

import polars as pl
from pydantic import Field

from ehrscale.core.errors import SpecError
from ehrscale.core.spec import STORED, Count, Share
from ehrscale.core.terms import LabelType
from ehrscale.models.archive import unpack_arrays
from ehrscale.models.calibration import CalibrationMethod
from ehrscale.models.predictor import Predictor
from ehrscale.models.search_space import Range
from ehrscale.models.spec import Threshold
from ehrscale.models.streaming import Streaming
from ehrscale.models.training import OnRound, Trained, TrainingData
lazy from ehrscale.models.learners.neural.fitting import fit
lazy from ehrscale.models.learners.neural.layers import (
    AutoencoderModule,
    ClassifierModule,
    PathwayModule,
)
lazy from ehrscale.models.learners.neural.predictor import NetworkPredictor


class Neural(Streaming):
    """A neural network on counts by code and time. It needs the `neural` extra."""

    max_columns: Count = 48_000
    """The most columns that the network reads, which is codes times bins. Past that, the rarest
    codes are left out whole."""
    scaling: Literal["max", "binary"] = "max"
    """How counts are brought between 0 and 1. `max` divides by the code's largest count in training
    and cuts off at 1. `binary` says only whether the code occurs, for when repeats mean little."""
    width: Annotated[int, Field(ge=1, le=4096)] = 32
    """The number of units in each hidden layer."""
    learning_rate: Share = 0.001
    """The step size of the Adam optimiser. Lower it if training diverges. De Oliveira et al. use
    0.0001."""
    batch_size: Annotated[int, Field(ge=2, le=4096)] = 64
    """How many rows each training step takes. Only so many are ever held as a dense matrix."""
    epochs: Count | None = None
    """The most passes over the training rows. By default 5,000, or 100 without early stopping."""
    early_stopping: Count | None = 25
    calibrate: CalibrationMethod | None = "sigmoid"

    suffix = "npz"
    label_types = ("boolean",)
    can_join_ensemble = False  # It chooses columns in its own way.
    search_space = {
        "learning_rate": Range(low=1e-4, high=1e-2, log=True),
        "width": Range(low=8, high=128, log=True),
    }

    @abstractmethod
    def build_module(self, codes: int, windows: int) -> PathwayModule:
        """Make the architecture.

        Args:
            codes: How many the input has.
            windows: How many each code has.

        Returns:
            A Flax module, without weights.
        """

    def check_labels(self, label_type: LabelType) -> None:
        _require_extra()
        super().check_labels(label_type)

    def choose_columns(self, columns: pl.DataFrame) -> pl.DataFrame:
        """Choose the most prevalent codes, each with all its bins."""
        bin_lists = columns.group_by("block", "code").agg("window")["window"].unique()
        are_counts = columns["aggregation"].is_in(["count", "present"]).all()
        if len(bin_lists) > 1 or not are_counts or not all(map(_are_bins, bin_lists)):
            raise SpecError(
                f"model: {self.kind} reads counts by code and time, so every block must be "
                "windowed, with the same two or more bins and one aggregation, as in "
                "{kind: windowed, lookback: 720d, step: 30d, aggregations: count}."
            )
        if columns.is_empty():
            return columns
        most_codes = max(self.max_columns // len(bin_lists[0]), 1)
        codes = columns.group_by("block", "code", maintain_order=True).agg(pl.sum("prevalence"))
        kept = codes.sort("prevalence", descending=True, maintain_order=True).head(most_codes)
        return columns.join(kept, on=["block", "code"], how="semi", maintain_order="left")

    def fit(self, data: TrainingData, on_round: OnRound) -> Trained:
        _require_extra()
        return fit(self, data.columns["window"].n_unique(), data.training, data.tuning, on_round)

    @classmethod
    def load(cls, content: bytes, threads: int) -> Predictor:
        _require_extra()
        arrays = unpack_arrays(content)
        spec = cls.model_validate_json(str(arrays["spec"]), context=STORED)
        return NetworkPredictor.from_arrays(arrays, spec.build_module, spec.batch_size)


class Autoencoder(Neural):
    """A network that learns to give back the counts by code and time of a row with the outcome, and
    to blank or invert anyone else's. It shows which events matter, and when."""

    kind: Literal["autoencoder"] = "autoencoder"
    variant: Literal["plain", "denoising", "variational"] = "plain"
    """The kind of autoencoder. `plain` is the simplest and fastest. `denoising` flips random input
    cells in training, and `variational` adds noise to the latent layer. Try either against
    overfitting."""
    objective: Literal["inverse", "filter"] = "filter"
    """What it learns to give for a row without the outcome. `filter` gives zeros, which shows the
    timing of events more sharply. `inverse` gives one minus the input, which De Oliveira et al.
    prefer and may predict a little better."""
    latent: Annotated[int, Field(ge=1, le=4096)] = 8
    """The number of units in the narrowest layer, through which each row is squeezed."""
    noise: Annotated[float, Field(gt=0, le=0.5)] = 0.001
    """With `variant: denoising`, the share of input cells that are flipped in training."""
    threshold: Threshold = "gini"

    def idle_options(self) -> dict[str, str]:
        return {} if self.variant == "denoising" else {"noise": "`variant: denoising`"}

    def build_module(self, codes: int, windows: int) -> PathwayModule:
        return AutoencoderModule(
            codes, windows, self.width, self.latent, self.variant, self.objective, self.noise
        )


class Network(Neural):
    """A dense or recurrent classifier on counts by code and time, with batch normalisation."""

    kind: Literal["network"] = "network"
    layer: Literal["dense", "lstm", "gru", "bilstm", "bigru"] = "gru"
    """The layer that combines the bins of time. `dense` weighs each bin separately, and is fastest.
    `gru` and the larger `lstm` read the bins from oldest to newest. `bigru` and `bilstm` read them
    both ways, for when early events matter as much as late ones."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The share of units that are switched off at random in each training step. Raise it if the
    network overfits."""

    def build_module(self, codes: int, windows: int) -> PathwayModule:
        return ClassifierModule(codes, windows, self.width, self.layer, self.dropout)


def _are_bins(windows: pl.Series) -> bool:
    """A bin is named by its two edges, as in `30-60d`, and a cumulative window by one."""
    return len(windows) > 1 and windows.is_unique().all() and windows.str.contains("-").all()


def _require_extra() -> None:
    if not all(map(find_spec, ("jax", "flax", "optax"))):
        raise SpecError("This model needs JAX, Flax and Optax. Install ehrscale[neural].")
