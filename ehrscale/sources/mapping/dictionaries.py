"""Tables about codes: what each means, and which lie above it."""

from collections.abc import Iterator, Sequence

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.spec import Location, OneOrMore
from ehrscale.sources.base import Source
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.rules import Rules
from ehrscale.sources.mapping.templates import Templates
from ehrscale.sources.parsing.values import exact_ids, locator, texts_of
from ehrscale.sources.readers.headers import columns_in_words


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
        found = [pl.DataFrame(schema={"code": pl.String, role: pl.String})]
        for rows in self._read(role) if len(asked) and self.files(role) else ():
            answer = pl.col("prefix") + pl.col(role) if role == "parent" else pl.col(role)
            found.append(rows.join(asked, on="code").select(code="asked", **{role: answer}))
        answers = pl.concat(found).drop_nulls().unique()
        if role == "parent":
            self._refuse_retyped(answers["parent"])
        return answers

    def _read(self, role: str) -> Iterator[pl.DataFrame]:
        """Frames with `code` and the role as text, from the files that have the role."""
        layout = self.layout
        for piece in layout.pieces(self.path, "path"):
            for batch in layout.read(piece):
                if not self.skip_bad_rows:
                    batch.refuse_faults(
                        "Correct it, or set `skip_bad_rows: true` on the dictionary."
                    )
                rows = layout.with_roles(batch.rows, ["code", role])
                if role in rows:
                    code = exact_ids(rows["code"], "code", locator(rows))
                    yield rows.select(texts_of(code), texts_of(rows[role]))

    def _refuse_retyped(self, parents: pl.Series) -> None:
        """`Salt` and `SALT.` are likely one parent. Read codes differ so, but each has a row."""
        parent = pl.col("parent")
        folded = parent.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(". ")
        alike = parents.unique().sort().to_frame().with_columns(folded=folded)
        alike = alike.filter(pl.col("folded").is_duplicated())
        if alike.is_empty():
            return
        listed = pl.concat(rows["code"] for rows in self._read("parent"))
        listed = pl.concat([f"{name}//" + listed for name in self.under] or [listed])
        unlisted = alike.filter(~parent.is_in(listed.implode()))
        if len(unlisted):
            first, second, *_ = alike.filter(folded=unlisted["folded"][0])["parent"]
            raise DataError(
                f"{self.path} has the parents '{first}' and '{second}'. Spell them alike if they "
                "are one. If they are two, give each a row of its own as a code."
            )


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
