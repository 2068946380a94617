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
    """The text's tree of nodes, which know their lines, and its value. Errors name `place`."""
    # Only the round-trip loader finds a repeated key beside a merged mapping.
    yaml = YAML(typ="rt")
    yaml.Resolver = _TextResolver
    try:
        if (root := yaml.compose(text)) is None:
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
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        hint = " Put a glob that starts with * in quotes." if "alias" in str(error) else ""
        hint += " Indent with spaces, not tabs." if r"'\t'" in str(error) else ""
        line = f", line {mark.line + 1}" if mark else ""
        raise SpecError(f"{place}{line}: not valid YAML: {problem}.{hint}") from None


def dump_yaml(value: Any, *, width: int = 88, inline: bool = False, quoted: bool = False) -> str:
    """YAML in the value's own order. Innermost lists and mappings, or with `inline` all, flow."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = True if inline else None
    yaml.default_style = '"' if quoted else None  # type: ignore[assignment]
    yaml.width = sys.maxsize if inline else width
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(value, text)
    return text.getvalue()


def _plain(value: Any) -> Any:
    """Without the comments and styles that the round-trip loader keeps."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value is None else str(value)


def _check_nodes(root: Node, place: str) -> None:
    """Refuse tags, and aliases that multiply or loop."""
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
            waiting += [(each, depth + 1) for pair in node.value for each in pair]
    raise SpecError(f"{place} holds more than {_MOST_VALUES:,} values.")
