"""Reading docstrings: those of specs and their options, and those in Google's style."""

import ast
import inspect
import re
import textwrap
from collections.abc import Collection, Mapping
from functools import cache
from itertools import pairwise

from ehrscale.core.spec import Spec

_HEADING = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Example):\n", re.MULTILINE)
_LIST_TITLES = {"Args": "Parameters", "Attributes": "Attributes", "Raises": "Raises"}


def description(spec: type[Spec]) -> str:
    """Read what a spec says of itself.

    Args:
        spec: A built-in one.

    Returns:
        Its docstring, on one line.
    """
    return _one_line(spec.__doc__ or "")


def option_text(spec: type[Spec], key: str) -> str:
    """Read the string that stands below a field.

    Args:
        spec: A built-in one.
        key: One of its fields. If it only gives the field a new default, a base has the text.

    Returns:
        The text on one line. For a field that has none, such as `kind`, the spec's description.
    """
    for base in spec.__mro__:
        if issubclass(base, Spec) and key in _option_texts(base):
            return _option_texts(base)[key]
    return description(spec)


def as_markdown(
    docstring: str, types: Mapping[str, str], *, without: Collection[str] = ()
) -> list[str]:
    """Convert a docstring that has sections such as `Args` and `Returns`.

    Args:
        docstring: With its indentation removed, as `inspect.getdoc` gives it.
        types: The type to show beside each parameter or attribute, where it is known.
        without: The headings of sections to leave out, such as `Args`.

    Returns:
        Blocks of Markdown, to be joined by blank lines.
    """
    summary, *sections = _HEADING.split(docstring)
    blocks = _paragraphs(summary)
    for heading, indented in zip(sections[::2], sections[1::2], strict=True):
        if heading in without:
            continue
        body = textwrap.dedent(indented).strip()
        if heading in _LIST_TITLES:
            blocks += [f"**{_LIST_TITLES[heading]}**", _bullets(body, types)]
        elif heading == "Example":
            blocks += ["**Example**", _example(body)]
        else:
            first, *rest = _paragraphs(body)
            blocks += [f"**{heading}:** {first}", *rest]
    return blocks


@cache
def _option_texts(spec: type[Spec]) -> dict[str, str]:
    """Pydantic can read these too, but would do so on every import."""
    (definition,) = ast.parse(inspect.getsource(spec)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): _one_line(ast.literal_eval(below.value))
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _paragraphs(text: str) -> list[str]:
    """Join the lines of each paragraph. A list, or code that is indented, keeps its lines."""
    paragraphs = []
    for paragraph in re.split(r"\n\s*\n", text.strip()):
        if paragraph.startswith(("- ", "    ")):
            paragraphs.append(paragraph)
        elif paragraph:
            paragraphs.append(_one_line(paragraph))
    return paragraphs


def _bullets(body: str, types: Mapping[str, str]) -> str:
    """An entry is `name: text`, and the further lines of its text are indented."""
    bullets = []
    for entry in re.split(r"\n(?=\S)", body):
        name, _, text = _one_line(entry).partition(": ")
        annotation = types.get(name.lstrip("*"))
        label = f"`{name}` (`{annotation}`)" if annotation else f"`{name}`"
        bullets.append(f"- {label}: {text}")
    return "\n".join(bullets)


def _example(body: str) -> str:
    """The manual's tests run every block marked `python`, so these have other marks."""
    if body.startswith(">>>"):
        return f"```pycon\n{body}\n```"
    if body.startswith("```"):
        return body.replace("```python", "```py")
    if "`" in body:  # It is prose, or one line of code that has its own quotes.
        return "\n\n".join(_paragraphs(body))
    return f"```py\n{body}\n```"
