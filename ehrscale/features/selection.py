"""Which codes a block of features uses, and what else each of them counts as."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import polars as pl
from pydantic import BeforeValidator, Field, ValidationInfo

from ehrscale.core.errors import SpecError, unknown_name_message
from ehrscale.core.globs import matches
from ehrscale.core.spec import STORED, Count, OneOrMore, Spec
from ehrscale.core.vocabularies import System, fits_both_versions
from ehrscale.sources.mapping.dictionaries import Dictionary

_HIERARCHIES = ("icd", "icd9", "icd10", "atc", "source")


def _as_hierarchy(given: Any, info: ValidationInfo) -> Any:
    if not isinstance(given, str):
        table = Dictionary.model_validate(given)
        if info.context == STORED:
            # A stored block lists its defaults too, and a column that is named must be present.
            return Dictionary.model_validate(table.model_dump(exclude_defaults=True))
        return table
    if (name := given.lower().replace("-", "")) not in _HIERARCHIES:
        message = unknown_name_message("hierarchy", given, _HIERARCHIES)
        raise ValueError(f"{message} For a table, give {{path: ...}}.")
    return name


Hierarchy = Annotated[System | Literal["source"] | Dictionary, BeforeValidator(_as_hierarchy)]


class CodeOptions(Spec):
    """The settings by which every family chooses and groups its codes."""

    codes: Annotated[OneOrMore[str], Field(min_length=1)] = ("*",)
    """The codes that the block uses, or globs of them. Only `*` and `?` are special, and case
    matters."""
    exclude: OneOrMore[str] = ()
    """Codes or globs that the block leaves out, also from its groups and ancestors."""
    groups: dict[str, Annotated[OneOrMore[str], Field(min_length=1)]] = Field(default={})
    """Named lists of codes or globs. The events of each list count as one code of that name."""
    hierarchy: OneOrMore[Hierarchy] = ()
    """Count each event under its code's ancestors too. They come from the code's own structure
    (`icd`, `icd9`, `icd10`, `atc`), from the source's vocabulary (`source`), or from a table."""
    descendants: bool | None = None
    """With `hierarchy`, an ancestor that `codes` or a group names takes in the codes below it. On
    by default."""
    concept_ids: bool | None = None
    """Whether a code that ends in a plain number, as `CONDITION//80180` does, is a concept of OMOP
    and so has no ICD ancestors. By default, the source and its codes show that."""
    levels: bool | None = None
    """Count an event with a short text value under `code//text` too. On by default, except for
    MEDS."""
    min_prevalence: Annotated[float, Field(ge=0, le=1)] = 0
    """Keep only the codes that at least this share of training rows sees."""
    max_codes: Count | None = None
    """Keep at most this many codes: those that the most training rows see."""

    def idle_options(self) -> dict[str, str]:
        idle = super().idle_options()
        if not self.hierarchy:
            idle["descendants"] = idle["concept_ids"] = "`hierarchy`"
        return idle


def hierarchy_tables(options: CodeOptions) -> list[Dictionary]:
    """List the hierarchies that are given as tables.

    Args:
        options: The block's options.

    Returns:
        Those tables, in the order given.
    """
    return [table for table in options.hierarchy if isinstance(table, Dictionary)]


def chosen_codes(options: CodeOptions, codes: pl.Series) -> pl.Series:
    """Say which codes get columns of their own.

    With `groups`, a code does so only if `codes` names it.

    Args:
        options: The block's options.
        codes: Any codes.

    Returns:
        A boolean for each.
    """
    has_only_groups = options.groups and options.codes == ("*",)
    named = matches(codes, () if has_only_groups else options.codes)
    return named & ~matches(codes, options.exclude) if options.exclude else named


def common_codes(options: CodeOptions, counts: pl.DataFrame, rows: int) -> pl.DataFrame:
    """Apply `min_prevalence` and `max_codes`.

    Args:
        options: The block's options.
        counts: Each `code`, with the number of training `rows` that see it.
        rows: The number of training rows.

    Returns:
        The rows of `counts` that the block keeps, sorted by code.
    """
    # The slack keeps a limit as typed: 0.07 * 100 is a little over 7.
    kept = counts.filter(pl.col("rows") >= options.min_prevalence * rows - 1e-6, pl.col("rows") > 0)
    return (
        kept.sort("rows", "code", descending=[True, False])
        .head(options.max_codes or len(kept))
        .sort("code")
    )


def known_codes(
    options: CodeOptions, stored: pl.DataFrame, state: Mapping[str, pl.DataFrame]
) -> pl.DataFrame:
    """List all the codes that the block can give, but for the levels of texts.

    Args:
        options: The block's options.
        stored: The `code` and `description` of the events' codes.
        state: The block's tables, of which `ancestry` names its ancestors.

    Returns:
        `code` and `description`, with a row for each stored code, group and ancestor.
    """
    groups = pl.DataFrame({"code": list(options.groups), "description": None}, stored.schema)
    known = [stored, groups]
    if "ancestry" in state:
        known.append(state["ancestry"].select(code="parent", description="description"))
    return pl.concat(known).sort("description", nulls_last=True).unique("code", keep="first")


def refuse_ambiguous_icd(options: CodeOptions, codes: pl.Series, place: str) -> None:
    """Refuse `hierarchy: icd` on a code that both ICD-9 and ICD-10 have.

    Args:
        options: The block's options.
        codes: The events' codes.
        place: The block's place in the pipeline, for the message.
    """
    if "icd" not in options.hierarchy:
        return
    if code := next(filter(fits_both_versions, codes.filter(chosen_codes(options, codes))), None):
        raise SpecError(
            f"{place}.hierarchy: '{code}' could be ICD-9 or ICD-10. Name `icd9` or `icd10`, "
            "or put the version into the codes, as in DX//ICD//9//V58."
        )
