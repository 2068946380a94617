"""Finding codes and features anywhere in a store."""

from collections.abc import Iterable, Iterator

import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.store.manifest import AnyManifest
from ehrscale.store.parts import Parts

_COLUMNS = pl.Schema(
    {
        "version": pl.String,
        "kind": pl.String,
        "name": pl.String,
        "description": pl.String,
        "events": pl.Int64,
        "prevalence": pl.Float64,
    }
)


def search(parts: Parts, versions: Iterable[AnyManifest], text: str) -> pl.DataFrame:
    """Search the names and descriptions of some versions' codes and features.

    Args:
        parts: The store's parts.
        versions: Where to look.
        text: Words, all of which must occur, in any letter case.

    Returns:
        The table that `Store.search` describes.
    """
    words = text.lower().split()
    if not words:
        raise SpecError("Give a word to search for, such as potassium.")
    searched = pl.concat_str("name", "description", separator=" ", ignore_nulls=True)
    has_words = [searched.str.to_lowercase().str.contains(word, literal=True) for word in words]
    found = [pl.DataFrame(schema=_COLUMNS)]
    for version in versions:
        for kind, table in _tables_of(parts, version):
            found.append(
                table.filter(has_words).with_columns(
                    version=pl.lit(version.reference), kind=pl.lit(kind)
                )
            )
    return pl.concat(found, how="diagonal_relaxed").sort(
        "kind", "events", "prevalence", descending=[False, True, True], maintain_order=True
    )


def _tables_of(parts: Parts, version: AnyManifest) -> Iterator[tuple[str, pl.DataFrame]]:
    manifest = version.as_pipeline()
    yield "code", parts.read_frame(manifest.events.codes).rename({"code": "name"})
    for block in manifest.features.values():
        yield "feature", parts.read_frame(block.columns, ["name", "description", "prevalence"])
