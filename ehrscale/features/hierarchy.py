"""Which ancestors a block counts each code under."""

from collections.abc import Callable

import polars as pl

from ehrscale.core.globs import matches, matches_ancestors
from ehrscale.core.vocabularies import structural_ancestors
from ehrscale.features.selection import CodeOptions, chosen_codes

ANCESTRY = {"code": pl.String, "parent": pl.String, "description": pl.String}
_CONCEPT = r"^(CONDITION|PROCEDURE|DRUG|DEVICE|MEASUREMENT|OBSERVATION)//\d+(//|$)"


def look_like_concept_ids(codes: pl.Series) -> bool:
    """Say whether some codes must be OMOP's concepts: no code of ICD-9 has over five digits.

    Args:
        codes: The events' codes.

    Returns:
        True if a condition has six digits or more.
    """
    return bool(codes.str.contains(r"^CONDITION//\d{6,}$").any())


def structural_pairs(options: CodeOptions, codes: pl.Series) -> pl.DataFrame:
    """Find the ancestors that the structure of ICD and ATC codes gives.

    Args:
        options: A block, whose `hierarchy` names the systems.
        codes: Any codes.

    Returns:
        A row for each `code` and each of its ancestors, as `parent`.
    """
    any_prefix = options.codes != ("*",) or bool(options.descendants and options.groups)
    if options.concept_ids:
        codes = codes.filter(~codes.str.contains(_CONCEPT))
    pairs = [
        (code, parent)
        for system in options.hierarchy
        if isinstance(system, str) and system != "source"
        for code in codes
        for parent in structural_ancestors(code, system, any_prefix)
    ]
    return pl.DataFrame(pairs, {"code": pl.String, "parent": pl.String}, orient="row")


def counted_pairs(
    options: CodeOptions, codes: pl.Series, ancestors_of: Callable[[pl.Series], pl.DataFrame]
) -> pl.DataFrame:
    """Narrow a hierarchy to the ancestors and groups under which a block counts each code.

    Args:
        options: The block's options.
        codes: The events' codes.
        ancestors_of: Gives each `code` with each `parent` that the hierarchy has, for some codes.

    Returns:
        A row for each `code` and each ancestor or group, as `parent`.
    """
    # A run settles this as true or false. It is None in a version that was fitted without it.
    if not options.descendants:
        return ancestors_of(codes.filter(chosen_codes(options, codes)))
    pairs = ancestors_of(codes.filter(~matches(codes, options.exclude)))
    of_chosen = pairs.filter(chosen_codes(options, pairs["code"]))
    # Below a chosen ancestor, a code counts under that and under all that lies above it.
    others = pairs.filter(~chosen_codes(options, pairs["code"]))
    named = others.filter(
        chosen_codes(options, others["parent"]) & matches_ancestors(others["parent"], options.codes)
    )
    above = ancestors_of(named["parent"].unique()).rename({"code": "parent", "parent": "above"})
    inherited = named.join(above, on="parent").select("code", parent="above")
    in_groups = [
        pairs.filter(matches_ancestors(pairs["parent"], globs)).with_columns(parent=pl.lit(name))
        for name, globs in options.groups.items()
    ]
    inherited = inherited.join(pairs, on=["code", "parent"], how="semi")
    return pl.concat([of_chosen, named, inherited, *in_groups]).unique()
