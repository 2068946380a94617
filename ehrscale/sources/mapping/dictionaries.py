"""Tables about codes: what each means, and which lie above it."""

from collections.abc import Iterator, Sequence

import polars as pl

from ehrscale.core.errors import DataError
from ehrscale.core.spec import Location, OneOrMore
from ehrscale.sources.base import Source
from ehrscale.sources.mapping.layout import Layout
from ehrscale.sources.mapping.rules import RowOptions
from ehrscale.sources.mapping.templates import Templates
from ehrscale.sources.parsing.values import Locator, exact_ids, texts_of
from ehrscale.sources.readers.headers import columns_in_words


class Dictionary(RowOptions):
    """A table about codes. Only the rows of stored codes are kept, so it may be of any size."""

    path: Location
    """The file, folder or glob of the dictionary."""
    code: Templates = ("code",)
    """The column that holds the code, or a template that builds it, such as `LAB//{itemid}`."""
    description: Templates | None = ("description",)
    """The column or template that says what the code means. A file may lack the default column."""
    parent: Templates | None = ("parent",)
    """The column or template that gives a broader code, one level up in the hierarchy. A file may
    lack the default column."""
    under: OneOrMore[str] = ()
    """Prefixes that the events' codes have and the dictionary's lack. With `[DRUG, CONDITION]`, its
    row for `123` applies to `DRUG//123` and to `CONDITION//123`."""
    skip_bad_rows: bool = False
    """Pass over rows with the wrong number of cells, which otherwise stop the run."""

    @property
    def layout(self) -> Layout:
        """How its columns fill the roles `code`, `description` and `parent`."""
        return Layout(self.roles(["code"], ["description", "parent"]), self.as_base(RowOptions))

    def files(self, role: str | None = None) -> list[str]:
        """List the dictionary's files, and those of its joined tables.

        Args:
            role: `description` or `parent`, to list only the files that have it.

        Returns:
            Their URLs.

        Raises:
            DataError: If a file has neither a description nor a parent.
        """
        layout = self.layout
        urls: list[str] = []
        for piece in layout.pieces(self.path, "path"):
            header = layout.header(piece.url)
            present = layout.filled_roles(piece.url, header)
            if len(present) < 2:
                raise DataError(
                    f"{piece.url} has no column 'parent' or 'description'. "
                    f"{columns_in_words(piece.url, header)} "
                    "Name the right one with the option of that name."
                )
            if role is None or role in present:
                urls += piece.read
        return urls

    def look_up(self, codes: pl.Series, role: str) -> pl.DataFrame:
        """Read what the dictionary says of some codes.

        Args:
            codes: The codes as events have them, with any prefix of `under`.
            role: `description` or `parent`.

        Returns:
            Distinct rows of `code` and the role. A code may have several rows, or none.
        """
        distinct = codes.alias("asked").unique().to_frame()
        asked = pl.concat(
            distinct.filter(pl.col("asked").str.starts_with(prefix)).with_columns(
                prefix=pl.lit(prefix), code=pl.col("asked").str.strip_prefix(prefix)
            )
            for prefix in self._prefixes
        )
        answer = pl.col("prefix") + pl.col(role) if role == "parent" else pl.col(role)
        frames = [pl.DataFrame(schema={"code": pl.String, role: pl.String})]
        if len(asked) and self.files(role):
            for rows in self._read(role):
                frames.append(rows.join(asked, on="code").select(code="asked", **{role: answer}))
        answers = pl.concat(frames).drop_nulls().unique()
        if role == "parent":
            self._refuse_misspelt_parents(answers["parent"])
        return answers

    @property
    def _prefixes(self) -> list[str]:
        return [f"{name}//" for name in self.under] or [""]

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
                    code = exact_ids(rows["code"], "code", Locator(rows))
                    yield rows.select(texts_of(code), texts_of(rows[role]))

    def _refuse_misspelt_parents(self, parents: pl.Series) -> None:
        """Refuse parents such as `Salt` and `SALT.`, which are likely meant as one.

        Read codes do differ in just that way, so parents that have rows of their own are allowed.
        """
        parent = pl.col("parent")
        folded = parent.str.normalize("NFKC").str.to_lowercase().str.strip_chars_end(". ")
        alike = parents.unique().sort().to_frame().with_columns(folded=folded)
        alike = alike.filter(pl.col("folded").is_duplicated())
        if alike.is_empty():
            return
        listed = pl.concat(rows["code"] for rows in self._read("parent"))
        listed = pl.concat(prefix + listed for prefix in self._prefixes)
        unlisted = alike.filter(~parent.is_in(listed.implode()))
        if len(unlisted):
            first, second, *_ = alike.filter(folded=unlisted["folded"][0])["parent"]
            raise DataError(
                f"{self.path} has the parents '{first}' and '{second}'. Spell them alike if they "
                "are one. If they are two, give each a row of its own as a code."
            )


def look_up(dictionaries: Sequence[Dictionary], codes: pl.Series, role: str) -> pl.DataFrame:
    """Ask several dictionaries about some codes.

    Args:
        dictionaries: There may be none.
        codes: As for `Dictionary.look_up`.
        role: `description` or `parent`.

    Returns:
        The rows of `code` and the role from each dictionary in turn.
    """
    empty = pl.DataFrame(schema={"code": pl.String, role: pl.String})
    return pl.concat([empty, *(dictionary.look_up(codes, role) for dictionary in dictionaries)])


def parents_in(table: Source | Dictionary, codes: pl.Series) -> pl.DataFrame:
    """Find the codes that lie one level above some codes.

    A code with no parent of its own, such as `LAB//1//mg/dL`, lies below its stem `LAB//1`, if
    the table knows that stem.

    Args:
        table: What to ask.
        codes: The codes, as text.

    Returns:
        Distinct rows of `code` and `parent`. Such a code also gets the parents of its stem.
    """
    stems = codes.alias("code").to_frame()
    stems = stems.with_columns(stem=pl.col("code").str.extract(r"(?s)^(.*)//")).drop_nulls()
    links = table.look_up(pl.concat([codes.alias("code"), stems["stem"].alias("code")]), "parent")
    stems = stems.join(links, on="code", how="anti")
    described = table.look_up(stems["stem"].unique(), "description")
    known = pl.concat([links["code"], links["parent"], described["code"]])
    stems = stems.filter(pl.col("stem").is_in(known.implode()))
    return pl.concat(
        [
            links.filter(pl.col("code").is_in(codes.implode())),
            stems.rename({"stem": "parent"}),
            stems.join(links, left_on="stem", right_on="code").drop("stem"),
        ]
    ).unique()
