"""Tables about codes: what each means, and which lie above it."""

from collections.abc import Sequence

import polars as pl

from ehrscale.errors import DataError
from ehrscale.sources.base import Source
from ehrscale.sources.columns import columns_in_words
from ehrscale.sources.layout import Layout
from ehrscale.sources.rules import Rules
from ehrscale.sources.templates import Templates
from ehrscale.sources.values import exact_ids, locator, texts_of
from ehrscale.spec import Location, OneOrMore


class Dictionary(Rules):
    """A table about codes. Only the rows of stored codes are kept, so it may be of any size."""

    path: Location
    """A file, folder or glob."""
    code: Templates = ("code",)
    """Its column or template."""
    description: Templates | None = ("description",)
    """What the code means. Used if present."""
    parent: Templates | None = ("parent",)
    """A code above it. Used if present."""
    under: OneOrMore[str] = ()
    """Prefixes, such as `[DRUG, CONDITION]`, under each of which its codes stand."""
    skip_bad_rows: bool = False
    """Pass over rows with the wrong number of cells, which otherwise stop the run."""

    @property
    def layout(self) -> Layout:
        return Layout(self.roles(["code"], ["description", "parent"]), self.part(Rules))

    def files(self, role: str | None = None) -> list[str]:
        """Those that have a description or a parent, if that is asked for."""
        layout, found = self.layout, list[str]()
        for piece in layout.pieces(self.path, "path"):
            header = layout.header(piece.url)
            if len(present := layout.present(piece.url, header)) < 2:
                raise DataError(
                    f"{piece.url} has no column 'parent' or 'description'. "
                    f"{columns_in_words(piece.url, header)} "
                    "Name the right one with the option of that name."
                )
            found += piece.read if role in (None, *present) else ()
        return found

    def look_up(self, codes: pl.Series, role: str) -> pl.DataFrame:
        """`code` and its `description` or `parent`, in as many rows as the table has."""
        asked = codes.alias("asked").unique().to_frame()
        asked = pl.concat(
            asked.filter(pl.col("asked").str.starts_with(prefix)).with_columns(
                prefix=pl.lit(prefix), code=pl.col("asked").str.strip_prefix(prefix)
            )
            for prefix in [f"{name}//" for name in self.under] or [""]
        )
        layout, found = self.layout, [pl.DataFrame(schema={"code": pl.String, role: pl.String})]
        for piece in layout.pieces(self.path, "path") if len(asked) and self.files(role) else ():
            for batch in layout.read(piece):
                if not self.skip_bad_rows:
                    batch.refuse_faults(
                        "Correct it, or set `skip_bad_rows: true` on the dictionary."
                    )
                rows = layout.with_roles(batch.rows, ["code", role])
                if role not in rows:
                    continue
                code = exact_ids(rows["code"], "code", locator(rows))
                rows = rows.select(texts_of(code), texts_of(rows[role]))
                answer = pl.col("prefix") + pl.col(role) if role == "parent" else pl.col(role)
                found.append(rows.join(asked, on="code").select(code="asked", **{role: answer}))
        return pl.concat(found).drop_nulls().unique()


def look_up(dictionaries: Sequence[Dictionary], codes: pl.Series, role: str) -> pl.DataFrame:
    empty = pl.DataFrame(schema={"code": pl.String, role: pl.String})
    return pl.concat([empty, *(each.look_up(codes, role) for each in dictionaries)])


def parents_in(table: Source | Dictionary, codes: pl.Series) -> pl.DataFrame:
    """Each `code` with each `parent`. `LAB//1//mg/dL` lies below a `LAB//1` that the table has."""
    stems = codes.alias("code").to_frame()
    stems = stems.with_columns(stem=pl.col("code").str.extract(r"(?s)^(.*)//")).drop_nulls()
    found = table.look_up(pl.concat([codes.alias("code"), stems["stem"].alias("code")]), "parent")
    stems = stems.join(found, on="code", how="anti")
    described = table.look_up(stems["stem"].unique(), "description")
    known = pl.concat([found["code"], found["parent"], described["code"]])
    stems = stems.filter(pl.col("stem").is_in(known.implode()))
    return pl.concat(
        [
            found.filter(pl.col("code").is_in(codes.implode())),
            stems.rename({"stem": "parent"}),
            stems.join(found, left_on="stem", right_on="code").drop("stem"),
        ]
    ).unique()
