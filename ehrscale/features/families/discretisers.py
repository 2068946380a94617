"""Cutting values into levels. Level 0 is the lowest, and a value on a cut goes up."""

from typing import Annotated, Literal, Self

import numpy as np
import polars as pl
from pydantic import Field, FiniteFloat, model_validator
lazy from scipy.special import ndtri
lazy from sklearn.cluster import KMeans

from ehrscale.core.errors import SpecError
from ehrscale.core.globs import matches
from ehrscale.core.spec import OneOrMore, Spec, short_for
from ehrscale.kernels.jit import Array

CUTS = pl.Schema({"code": pl.String(), "cuts": pl.List(pl.Float64)})
MOST_LEVELS = 26  # A level can be written as a letter.
Method = Literal["quantiles", "equal_width", "sax", "ucpd", "expert"]

# The settings of UCPD: unsupervised correlation-preserving discretisation.
_KEPT_VARIANCE = 0.9
_FEWEST_CLUSTERS = 3
_MOST_CLUSTERS = 6
_NEIGHBOURS = 10


class Discretiser(Spec):
    """Cuts each code's values into levels. A value on a cut goes up."""

    method: Method = "quantiles"
    """How cuts are learned from training values. `quantiles` gives each level an equal share of
    them, and suits skewed values. `equal_width` divides their range equally. `sax` gives equal
    shares of a normal curve with their mean and deviation. `ucpd` keeps the correlations between
    codes that are measured together. `expert` learns nothing, and uses only `cuts`."""
    levels: Annotated[int, Field(ge=2, le=MOST_LEVELS)] = 3
    """The number of levels that a code's values are cut into. `ucpd` chooses its own."""
    cuts: dict[
        str, Annotated[OneOrMore[FiniteFloat], Field(min_length=1, max_length=MOST_LEVELS - 1)]
    ] = Field(default={})
    """Fixed cuts by code or glob, as in `{pH: [7.35, 7.45]}`. For those codes they replace what
    the method would learn."""

    @model_validator(mode="after")
    def _check_cuts(self) -> Self:
        if self.method == "expert" and not self.cuts:
            raise ValueError("an expert's cuts go under `cuts`, as in {pH: [7.35, 7.45]}.")
        return self

    def idle_options(self) -> dict[str, str]:
        if self.method in ("expert", "ucpd"):
            return {"levels": "the method quantiles, equal_width or sax"}
        return {}

    def fit(self, values: pl.DataFrame) -> pl.DataFrame:
        """Find each code's cuts.

        Args:
            values: Training values: `code` and `value`. UCPD also needs `step`, which is the same
                for values that were measured together.

        Returns:
            `code` and its ascending `cuts`, sorted by code. A code whose values are all equal has
            an empty list. With `expert`, a code that has no fixed cuts has no row.
        """
        by_code = values.group_by("code").agg(pl.col("value").sort()).sort("code")
        joint_cuts = _ucpd(values) if self.method == "ucpd" and len(values) else {}
        fixed = self.fixed_cuts(by_code["code"])
        rows = []
        for code, series, cuts in zip(by_code["code"], by_code["value"], fixed, strict=True):
            if cuts is None:
                if self.method == "expert":
                    continue
                ascending = series.to_numpy()
                cuts = joint_cuts[code] if code in joint_cuts else self._learn_cuts(ascending)
                # A cut at or below the least value separates nothing.
                cuts = cuts[cuts.astype(np.float32) > ascending[0]]
            # Values are float32, in which a stored 7.35 lies below the number 7.35.
            rows.append((code, np.unique(cuts.astype(np.float32)).tolist()))
        return pl.DataFrame(rows, CUTS, orient="row")

    def fixed_cuts(self, codes: pl.Series) -> list[Array | None]:
        """Look codes up in the option `cuts`. A key also matches its code in any unit.

        Args:
            codes: Any codes.

        Returns:
            For each, the cuts of the first key that matches it, or None.
        """
        fixed: list[Array | None] = [None] * len(codes)
        for glob, cuts in reversed(self.cuts.items()):  # So that the first key wins.
            for position in matches(codes, [glob, f"{glob}//*"]).arg_true():
                fixed[position] = np.array(cuts)
        return fixed

    def _learn_cuts(self, ascending: Array) -> Array:
        if self.method == "sax":
            return np.asarray(ascending.mean() + ascending.std() * breakpoints(self.levels))
        shares = np.arange(1, self.levels) / self.levels
        least = ascending[0]
        if self.method == "equal_width":
            return np.asarray(least + (ascending[-1] - least) * shares)
        # Where most values are the least, as with a dose of 0, the cut goes just above that.
        next_up = ascending[min(np.searchsorted(ascending, least, "right"), len(ascending) - 1)]
        cuts = np.quantile(ascending, shares)
        return np.where(cuts > least, cuts, next_up)


AnyDiscretiser = Annotated[Discretiser, short_for("method", Method)]


def breakpoints(levels: int) -> Array:
    """Cut a standard normal into equal shares, as SAX does.

    Args:
        levels: The number of shares.

    Returns:
        The `levels - 1` cuts, ascending.
    """
    return np.asarray(ndtri(np.arange(1, levels) / levels))


def cut_table(cuts: pl.DataFrame, codes: pl.Series) -> Array:
    """Lay cuts out as the kernel `to_levels` takes them.

    Args:
        cuts: What `Discretiser.fit` returned.
        codes: The codes of a history.

    Returns:
        A row of cuts for each code, padded with NaN.
    """
    wanted = codes.alias("code").to_frame()
    lists = wanted.join(cuts.select(list(CUTS)), "code", "left", maintain_order="left")["cuts"]
    most_cuts = np.max(lists.list.len().fill_null(0).to_numpy(), initial=0)
    table = np.full((len(codes), most_cuts), np.nan)
    for position in range(most_cuts):
        table[:, position] = lists.list.get(position, null_on_oob=True).to_numpy()
    return table


def _ucpd(values: pl.DataFrame) -> dict[str, Array]:
    """Cuts that keep correlations (Mehta, Parthasarathy and Yang 2005).

    The leading principal components are each cut between their clusters. A code follows the
    component that it loads on most: its cuts are its means over the steps nearest to those cuts.
    """
    complete_steps = (
        values.pivot(
            "code", index="step", values="value", aggregate_function="min", sort_columns=True
        )
        .drop("step")
        .drop_nulls()
    )
    if len(complete_steps) < _NEIGHBOURS:
        raise SpecError(
            f"ucpd needs steps in which all {complete_steps.width} codes have a value, and "
            f"training has {len(complete_steps)}. Name fewer `codes`, take longer steps, or use "
            "quantiles."
        )
    table = complete_steps.sort(pl.all()).to_numpy()
    ranges = np.ptp(table, axis=0)
    if not ranges.any():
        return {}
    centred = (table - table.mean(axis=0)) / np.where(ranges > 0, ranges, 1)
    scores, variance_shares = _leading_components(centred)
    nearest_steps = list(map(_steps_nearest_to_cuts, scores.T, variance_shares, strict=True))
    component_of = np.abs(centred.T @ scores).argmax(axis=1)
    return {
        code: table[nearest_steps[component_of[column]], column].mean(axis=1)
        for column, code in enumerate(complete_steps.columns)
    }


def _leading_components(centred: Array) -> tuple[Array, Array]:
    """The scores of the leading components, and each one's share of their joint variance."""
    scores, singular_values, _ = np.linalg.svd(centred, full_matrices=False)
    variances = singular_values**2
    explained = np.cumsum(variances) / variances.sum()
    count = int(np.searchsorted(explained, _KEPT_VARIANCE - 1e-12)) + 1
    return scores[:, :count], variances[:count] / variances[:count].sum()


def _steps_nearest_to_cuts(scores: Array, variance_share: float) -> Array:
    """For each cut of one component, the positions of the nearest steps.

    A component with a greater share of the variance gets more cuts.
    """
    clusters = int(_FEWEST_CLUSTERS + variance_share * (_MOST_CLUSTERS - _FEWEST_CLUSTERS))
    clusters = min(clusters, len(np.unique(scores.round(9))))
    start = np.quantile(scores, (np.arange(clusters) + 0.5) / clusters)[:, None]
    centres = np.sort(KMeans(clusters, init=start).fit(scores[:, None]).cluster_centers_.ravel())
    cuts = (centres[1:] + centres[:-1]) / 2
    distances = np.abs(scores - cuts[:, None]).round(9)
    return np.argsort(distances, kind="stable")[:, :_NEIGHBOURS]
