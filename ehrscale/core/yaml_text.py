"""YAML as pipelines are written in it: every scalar is text, and no key is given twice."""

import io
import re
import sys
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.resolver import BaseResolver

from ehrscale.core.errors import SpecError

_MOST_VALUES = 500_000
_DEEPEST = 20
_TAG = "tag:yaml.org,2002:"
_ALLOWED_TAGS = [_TAG + name for name in ("str", "seq", "map", "null", "merge")]


class _TextResolver(BaseResolver):
    """Leaves scalars as text for the specs to read, so that the code 250.00 keeps its zeros."""

    processing_version = (1, 2)

    def __init__(self, version: Any = None, loader: Any = None) -> None:
        super().__init__(loader)


_TextResolver.add_implicit_resolver(_TAG + "null", re.compile(r"^(~|null|Null|NULL|)$"), None)
_TextResolver.add_implicit_resolver(_TAG + "merge", re.compile(r"^<<$"), None)


def parse_yaml(text: str, place: str) -> tuple[Node | None, Any]:
    """Read one YAML document.

    Args:
        text: The document.
        place: The name of its file, for messages.

    Returns:
        Its tree of nodes, which know their lines, and its value as dicts, lists, text and None.
        Both are None for an empty document.

    Raises:
        SpecError: If it is not valid, repeats a key, has a tag, or is too deep or too large.
    """
    # Only the round-trip loader finds a repeated key beside a merged mapping.
    yaml = YAML(typ="rt")
    yaml.Resolver = _TextResolver
    try:
        root = yaml.compose(text)
        if root is None:
            return None, None
        _check_nodes(root, place)
        return root, _plain(yaml.constructor.construct_document(root))
    except RecursionError:
        raise SpecError(f"{place} is nested more than {_DEEPEST} deep.") from None
    except DuplicateKeyError as error:
        key = re.sub(
            r'(?s)^found duplicate (?:merge )?key "(.*?)"(?: with value.*)?$', r"\1", error.problem
        )
        line = f"{place}, line {error.problem_mark.line + 1}"
        raise SpecError(f"{line}: '{key}' is given twice. Rename or remove one.") from None
    except (YAMLError, ValueError, AssertionError) as error:
        raise SpecError(_explain_syntax_error(error, place)) from None


def dump_yaml(value: Any, *, width: int = 88, inline: bool = False, quoted: bool = False) -> str:
    """Write YAML, with keys in their own order and the innermost collections in brackets.

    Args:
        value: Dicts, lists and scalars.
        width: The column at which lines are wrapped.
        inline: Write it all on one line.
        quoted: Put every scalar in double quotes.

    Returns:
        The text, which ends in a line break.
    """
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = True if inline else None
    yaml.default_style = '"' if quoted else None  # type: ignore[assignment]
    yaml.width = sys.maxsize if inline else width
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    text = io.StringIO()
    yaml.dump(value, text)
    return text.getvalue()


def _explain_syntax_error(error: Exception, place: str) -> str:
    if mark := getattr(error, "problem_mark", None):
        place += f", line {mark.line + 1}"
    message = f"{place}: not valid YAML: {getattr(error, 'problem', error)}."
    if "alias" in str(error):
        message += " Put a glob that starts with * in quotes."
    if r"'\t'" in str(error):
        message += " Indent with spaces, not tabs."
    return message


def _plain(value: Any) -> Any:
    """The value without the comments and styles that the round-trip loader attaches."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value is None else str(value)


def _check_nodes(root: Node, place: str) -> None:
    """Refuse tags, and aliases that loop or that expand to a huge document."""
    waiting = [(root, 0)]
    for _ in range(_MOST_VALUES):
        if not waiting:
            return
        node, depth = waiting.pop()
        line = f"{place}, line {node.start_mark.line + 1}"
        if depth > _DEEPEST:
            raise SpecError(f"{place} is nested more than {_DEEPEST} deep.")
        if node.tag not in _ALLOWED_TAGS:
            raise SpecError(f"{line}: not valid YAML here: remove the tag that starts with !.")
        if isinstance(node, SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]
        elif isinstance(node, MappingNode):
            if not all(isinstance(key, ScalarNode) for key, _ in node.value):
                raise SpecError(f"{line}: a key must be a word.")
            waiting += [(child, depth + 1) for pair in node.value for child in pair]
    raise SpecError(f"{place} holds more than {_MOST_VALUES:,} values.")
