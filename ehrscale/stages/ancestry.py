"""Which of the stored codes lie below which, by the tables that say so."""

from collections.abc import Sequence

import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.core.globs import matches, naming, require_matches
from ehrscale.core.vocabularies import chapter_title
from ehrscale.features import Family
from ehrscale.features.hierarchy import ANCESTRY, counted_pairs, structural_pairs
from ehrscale.sources.base import Source
from ehrscale.sources.mapping.dictionaries import Dictionary, parents_in


def descendants_of(source: Source, codes: pl.Series, globs: Sequence[str], place: str) -> list[str]:
    pairs = _closure(codes, [source])
    if pairs.is_empty():
        raise SpecError(f"{place}.descendants: the source has no hierarchy for any of its codes.")
    stems = codes.str.extract(r"(?s)^(.*//.*)//").drop_nulls()
    require_matches(pl.concat([codes, stems, pairs["parent"]]).unique(), globs, place, "codes")
    below = pairs.filter(naming(pairs["parent"], globs))["code"]
    with_units = codes.filter(matches(codes, [f"{glob}//*" for glob in globs]))
    return pl.concat([below, with_units]).unique().sort().to_list()


def find_ancestry(
    family: Family, source: Source, codes: pl.Series, place: str | None = None
) -> pl.DataFrame:
    """Each code with each ancestor that it counts under, and what that ancestor means.

    With the block's `place` in a pipeline, its globs are checked against codes and ancestors.
    """
    dictionaries = [each for each in family.hierarchy if isinstance(each, Dictionary)]
    tables: list[Source | Dictionary] = [*dictionaries, *[source] * ("source" in family.hierarchy)]
    ancestors = [codes]

    def ancestors_of(some: pl.Series) -> pl.DataFrame:
        found = _closure(some, tables, family)
        ancestors.append(found["parent"].unique())
        return found

    pairs = counted_pairs(family, codes, ancestors_of)
    if place:
        family.check_codes(pl.concat(ancestors).unique().sort(), place)
    parents = pairs["parent"].unique().sort()
    titles = pl.Series([chapter_title(code) for code in parents], dtype=pl.String)
    described = source.describe(parents).with_columns(pl.col("description").fill_null(titles))
    own = [each.look_up(parents, "description") for each in dictionaries]
    described = pl.concat([*(frame.sort("description") for frame in own), described])
    described = described.drop_nulls().unique("code", keep="first").rename({"code": "parent"})
    return pairs.join(described, on="parent", how="left").select(list(ANCESTRY)).sort(pl.all())


def _closure(
    codes: pl.Series, tables: Sequence[Source | Dictionary], family: Family | None = None
) -> pl.DataFrame:
    """A table may list only parents, or every ancestor. A loop in it does no harm."""
    edges = pl.DataFrame(schema={"code": pl.String, "parent": pl.String})
    asked = new = codes.alias("code")
    while len(new):
        found = [parents_in(table, new) for table in tables]
        # Structure gives every ancestor at once, and ATC's C07 must not then pass for ICD.
        by_structure = [structural_pairs(family, new)] if family else []
        edges = pl.concat([edges, *found, *by_structure]).unique()
        parents = pl.concat([edges.clear(), *found])["parent"].alias("code")
        new = parents.filter(~parents.is_in(asked.implode())).unique()
        asked = pl.concat([asked, new])
    pairs = reached = edges.filter(pl.col("code").is_in(codes.implode()))
    while len(reached):
        above = reached.join(edges, left_on="parent", right_on="code")
        above = above.select("code", parent="parent_right").unique()
        reached = above.join(pairs, on=["code", "parent"], how="anti")
        pairs = pl.concat([pairs, reached])
    return pairs.filter(pl.col("code") != pl.col("parent"))
