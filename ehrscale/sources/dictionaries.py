"""Tables about codes: what each means, and which lie above it."""

from collections.abc import Sequence

import polars as pl

from ehrscale.errors import DataError
from ehrscale.sources.layout import Layout
from ehrscale.sources.rules import Rules
from ehrscale.sources.templates import Templates, as_text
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
                    f"{piece.url} has no column 'parent' or 'description'. Its columns are: "
                    f"{', '.join(header[:40])}. Name the right one with the option of that name."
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
        for piece in layout.pieces(self.path, "path") if self.files(role) else ():
            for batch in layout.read(piece):
                rows = layout.with_roles(batch.rows, ["code", role])
                rows = rows.select(as_text(name, rows[name].dtype) for name in ("code", role))
                answer = pl.col("prefix") + pl.col(role) if role == "parent" else pl.col(role)
                found.append(rows.join(asked, on="code").select(code="asked", **{role: answer}))
        return pl.concat(found).drop_nulls().unique()


def look_up(dictionaries: Sequence[Dictionary], codes: pl.Series, role: str) -> pl.DataFrame:
    empty = pl.DataFrame(schema={"code": pl.String, role: pl.String})
    return pl.concat([empty, *(each.look_up(codes, role) for each in dictionaries)])
