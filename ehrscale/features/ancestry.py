"""Which of the stored codes lie below which, by the tables that say so."""

from collections.abc import Sequence

import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.core.globs import matches, matches_ancestors, require_matches
from ehrscale.core.vocabularies import chapter_title
from ehrscale.features.base import Family
from ehrscale.features.hierarchy import ANCESTRY, counted_pairs, structural_pairs
from ehrscale.features.selection import CodeOptions, hierarchy_tables
from ehrscale.sources.base import Source
from ehrscale.sources.mapping.dictionaries import Dictionary, parents_in


def descendants_of(source: Source, codes: pl.Series, globs: Sequence[str], place: str) -> list[str]:
    """Find the stored codes that lie below some others in the source's vocabulary.

    Args:
        source: The source, which looks up parents.
        codes: The events' codes.
        globs: The ancestors.
        place: Where the pipeline names them, for a message.

    Returns:
        Their descendants, and their own codes with a unit, in order.
    """
    pairs = _closure(codes, [source])
    if pairs.is_empty():
        raise SpecError(f"{place}.descendants: the source has no hierarchy for any of its codes.")
    stems = codes.str.extract(r"(?s)^(.*//.*)//").drop_nulls()
    require_matches(pl.concat([codes, stems, pairs["parent"]]).unique(), globs, place, "codes")
    below = pairs.filter(matches_ancestors(pairs["parent"], globs))["code"]
    with_units = codes.filter(matches(codes, [f"{glob}//*" for glob in globs]))
    return pl.concat([below, with_units]).unique().sort().to_list()


def find_ancestry(
    family: Family, source: Source, codes: pl.Series, place: str | None = None
) -> pl.DataFrame:
    """Look up the ancestors under which a block counts some codes.

    Args:
        family: The block's settings.
        source: The source, for `hierarchy: source` and for descriptions.
        codes: The events' codes.
        place: The block's place in a pipeline. With it, the block's globs must match something.

    Returns:
        A row for each `code` and each `parent`, with the parent's `description`.
    """
    dictionaries = hierarchy_tables(family)
    tables: list[Source | Dictionary] = [*dictionaries]
    if "source" in family.hierarchy:
        tables.append(source)
    codes_and_ancestors = [codes]

    def ancestors_of(some: pl.Series) -> pl.DataFrame:
        pairs = _closure(some, tables, family)
        codes_and_ancestors.append(pairs["parent"].unique())
        return pairs

    pairs = counted_pairs(family, codes, ancestors_of)
    if place:
        family.check_codes(pl.concat(codes_and_ancestors).unique().sort(), place)
    described = _describe(pairs["parent"].unique().sort(), dictionaries, source)
    return pairs.join(described, on="parent", how="left").select(list(ANCESTRY)).sort(pl.all())


def extend_ancestry(fitted: pl.DataFrame, found: pl.DataFrame) -> pl.DataFrame:
    """Add the ancestors of new codes. A code that the fit had keeps those that it had then.

    Args:
        fitted: The ancestry of a fitted block.
        found: That of other events' codes.

    Returns:
        The ancestry of both.
    """
    return pl.concat([fitted, found.join(fitted, on="code", how="anti")])


def _describe(
    parents: pl.Series, dictionaries: Sequence[Dictionary], source: Source
) -> pl.DataFrame:
    """A block's own tables come first, then the source, and then the titles of chapters."""
    by_tables = [
        table.look_up(parents, "description").sort("description") for table in dictionaries
    ]
    titles = pl.Series([chapter_title(code) for code in parents], dtype=pl.String)
    by_source = source.describe(parents).with_columns(pl.col("description").fill_null(titles))
    described = pl.concat([*by_tables, by_source]).drop_nulls()
    return described.unique("code", keep="first").rename({"code": "parent"})


def _closure(
    codes: pl.Series, tables: Sequence[Source | Dictionary], options: CodeOptions | None = None
) -> pl.DataFrame:
    """Each `code` with each ancestor, as `parent`.

    A table may list only parents, or every ancestor. A loop in it does no harm.
    """
    edges = pl.DataFrame(schema={"code": pl.String, "parent": pl.String})
    asked = new = codes.alias("code")
    while len(new):
        found = [parents_in(table, new) for table in tables]
        # Structure gives every ancestor at once, and ATC's C07 must not then pass for ICD.
        by_structure = [structural_pairs(options, new)] if options else []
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
