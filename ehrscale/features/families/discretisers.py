"""Cutting values into levels. Level 0 is the lowest, and a value on a cut goes up."""

from typing import Annotated, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, FiniteFloat, model_validator
from scipy.special import ndtri

from ehrscale.core.errors import SpecError
from ehrscale.core.globs import matches
from ehrscale.core.spec import OneOrMore, Spec, short_for
from ehrscale.kernels.jit import Array

CUTS = pl.Schema({"code": pl.String(), "cuts": pl.List(pl.Float64)})
MOST_LEVELS = 26
Method = Literal["quantiles", "equal_width", "sax", "ucpd", "expert"]
_KEPT_VARIANCE, _FEWEST_CLUSTERS, _MOST_CLUSTERS, _NEIGHBOURS = 0.9, 3, 6, 10


def breakpoints(levels: int) -> Array:
    """SAX's: those that cut a standard normal into equal shares."""
    return np.asarray(ndtri(np.arange(1, levels) / levels))


class Discretiser(Spec):
    """Cuts values into levels. A value on a cut goes up."""

    method: Method = "quantiles"
    """`quantiles`, `equal_width`, `sax`, `ucpd` or `expert`."""
    levels: Annotated[int, Field(ge=2, le=MOST_LEVELS)] = 3
    """How many."""
    cuts: dict[
        str, Annotated[OneOrMore[FiniteFloat], Field(min_length=1, max_length=MOST_LEVELS - 1)]
    ] = Field(default={})
    """An expert's, by code or glob. They come before the method."""

    @model_validator(mode="after")
    def _check_cuts(self) -> Self:
        if self.method == "expert" and not self.cuts:
            raise ValueError("an expert's cuts go under `cuts`, as in {pH: [7.35, 7.45]}.")
        return self

    def idle_options(self) -> dict[str, str]:
        return {"levels": "a method that learns cuts"} if self.method == "expert" else {}

    def fit(self, values: pl.DataFrame) -> pl.DataFrame:
        """Each code's cuts, from training rows of `code` and `value`, and for UCPD of `step`."""
        by_code = values.group_by("code").agg(pl.col("value").sort()).sort("code")
        joint = _ucpd(values) if self.method == "ucpd" and len(values) else {}
        found = []
        for code, own, cuts in zip(*by_code, self.given(by_code["code"]), strict=True):
            if cuts is None and self.method != "expert":
                numbers = own.to_numpy()
                cuts = joint[code] if code in joint else self._cuts(numbers)
                cuts = cuts[cuts.astype(np.float32) > numbers[0]]  # A lower one parts nothing.
            if cuts is not None:
                # Values are float32, in which a stored 7.35 lies below the number 7.35.
                found.append((code, np.unique(cuts.astype(np.float32)).tolist()))
        return pl.DataFrame(found, CUTS, orient="row")

    def given(self, codes: pl.Series) -> list[Array | None]:
        """The expert's cuts of each code."""
        fits = {glob: matches(codes, [glob, f"{glob}//*"]) for glob in self.cuts}
        return [
            next((np.array(self.cuts[glob]) for glob in fits if fits[glob][place]), None)
            for place in range(len(codes))
        ]

    def _cuts(self, ordered: Array) -> Array:
        shares = np.arange(1, self.levels) / self.levels
        if self.method == "sax":
            return np.asarray(ordered.mean() + ordered.std() * breakpoints(self.levels))
        if self.method == "equal_width":
            return np.asarray(ordered[0] + (ordered[-1] - ordered[0]) * shares)
        # Where most values are the least, as with a dose of 0, the cut goes just above that.
        second = ordered[min(np.searchsorted(ordered, ordered[0], "right"), len(ordered) - 1)]
        cuts = np.quantile(ordered, shares)
        return np.where(cuts > ordered[0], cuts, second)


AnyDiscretiser = Annotated[Discretiser, short_for("method", Method)]


def cut_table(cuts: pl.DataFrame, codes: pl.Series) -> Array:
    """A row of cuts for each of these codes, filled up with NaN."""
    own = (
        codes.alias("code")
        .to_frame()
        .join(cuts.select(list(CUTS)), "code", "left", maintain_order="left")
    )
    places = range(np.max(own["cuts"].list.len().fill_null(0).to_numpy(), initial=0))
    table = np.full((len(codes), len(places)), np.nan)
    for place in places:
        table[:, place] = own["cuts"].list.get(place, null_on_oob=True).to_numpy()
    return table


def _ucpd(values: pl.DataFrame) -> dict[str, Array]:
    """Cuts that keep correlations (Mehta, Parthasarathy and Yang 2005), from complete steps."""
    from sklearn.cluster import KMeans

    wide = (
        values.pivot(
            "code", index="step", values="value", aggregate_function="min", sort_columns=True
        )
        .drop("step")
        .drop_nulls()
    )
    if len(wide) < _NEIGHBOURS:
        raise SpecError(
            f"ucpd needs steps in which all {wide.width} codes have a value, and training has "
            f"{len(wide)}. Name fewer `codes`, take longer steps, or use quantiles."
        )
    table = wide.sort(pl.all()).to_numpy()
    ranges = np.ptp(table, axis=0)
    if not ranges.any():
        return {}
    centred = (table - table.mean(axis=0)) / np.where(ranges > 0, ranges, 1)
    left, sizes, _ = np.linalg.svd(centred, full_matrices=False)
    count = int(np.searchsorted(np.cumsum(sizes**2) / (sizes**2).sum(), _KEPT_VARIANCE - 1e-12)) + 1
    scores, shares = left[:, :count], sizes[:count] ** 2 / (sizes[:count] ** 2).sum()
    nearest = []
    for own, share in zip(scores.T, shares, strict=True):
        clusters = min(
            int(_FEWEST_CLUSTERS + share * (_MOST_CLUSTERS - _FEWEST_CLUSTERS)),
            len(np.unique(own.round(9))),
        )
        start = np.quantile(own, (np.arange(clusters) + 0.5) / clusters)[:, None]
        centres = np.sort(KMeans(clusters, init=start).fit(own[:, None]).cluster_centers_.ravel())
        cuts = (centres[1:] + centres[:-1]) / 2
        nearest.append(
            np.argsort(np.abs(own - cuts[:, None]).round(9), kind="stable")[:, :_NEIGHBOURS]
        )
    follows = np.abs(centred.T @ scores).argmax(axis=1)
    return {code: table[nearest[follows[i]], i].mean(axis=1) for i, code in enumerate(wide.columns)}
