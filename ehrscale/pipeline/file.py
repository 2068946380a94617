"""Pipeline files: strict YAML, overrides, and errors that name the line."""

import json
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from ehrscale.core.errors import SpecError
from ehrscale.core.locations import absolute, cause_of, is_io_error, resolve
from ehrscale.core.spec import Spec, explain, plain_key
from ehrscale.core.yaml_text import parse_yaml
from ehrscale.pipeline.spec import Pipeline
from ehrscale.sources.readers.files import encoding_of

_MOST_BYTES = 1 << 22
_MOST_ERRORS_SHOWN = 10
# The spaces that give YAML its structure: an indent, or those after a colon, comma or dash.
_LAYOUT_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \xa0]+", re.MULTILINE)
# In JSON text: a lone surrogate, which stands for a byte that could not be decoded, or a NUL.
_NO_CHARACTER = re.compile(r"[\ud800-\udfff]|(?<!\\)\\u0000")

# The fields of a spec, or the path of a YAML file that has them.
FieldsOrPath = Mapping[str, Any] | str | os.PathLike[str]


def load_pipeline(
    source: Pipeline | FieldsOrPath,
    overrides: Mapping[str, Any] | None = None,
    place: str | None = None,
) -> Pipeline:
    """Read and validate a pipeline. It is `load_spec` for that kind.

    Args:
        source: The path of a YAML file, a mapping of fields, or a pipeline.
        overrides: Values that replace its own, by dotted key such as `events.subjects`.
        place: What errors call a source that is no file.

    Returns:
        The pipeline, with the overrides applied.
    """
    return load_spec(Pipeline, source, overrides, place)


def load_spec[SpecT: Spec](
    kind: type[SpecT],
    source: SpecT | FieldsOrPath,
    overrides: Mapping[str, Any] | None = None,
    place: str | None = None,
) -> SpecT:
    """Read and validate a pipeline or a study.

    Args:
        kind: `Pipeline` or `Study`.
        source: The path of a YAML file, a mapping of fields, or such a spec. Relative paths in a
            file start from its folder.
        overrides: Values that replace its own, by dotted key such as `events.subjects`.
        place: What errors call a source that is no file. By default, "The pipeline" or "The study".

    Returns:
        The spec, with the overrides applied.

    Raises:
        SpecError: If it cannot be read or is not valid. Each fault is named by its key and line.
    """
    if isinstance(source, kind) and not overrides:
        return source
    overrides = overrides or {}
    noun = kind.__name__.lower()
    place = place or f"The {noun}"
    root = None  # The file's YAML tree, which knows the line of each key.
    if isinstance(source, Spec):
        fields = source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        fields = dict(source)
    else:
        place = os.fspath(source)
        url = absolute(source)
        root, fields = parse_yaml(_read_text(url), place)
        if not isinstance(fields, dict):
            raise SpecError(f"{place} is no {noun}: it needs keys such as `name`.")
        fields = _with_absolute_paths(posixpath.dirname(url), fields)
    fields = with_overrides(fields, overrides.items())
    if _NO_CHARACTER.search(json.dumps(fields, ensure_ascii=False, skipkeys=True, default=str)):
        raise SpecError(f"{place} holds a byte that is no character. Retype that value or name.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        faults = error.errors()[:_MOST_ERRORS_SHOWN]
        lines = [_located_message(fault, place, root, list(overrides)) for fault in faults]
        raise SpecError("\n".join(lines)) from None


def with_overrides(fields: Any, overrides: Iterable[tuple[str, Any]]) -> Any:
    """Set values in a spec's fields, before they are validated.

    Args:
        fields: Nested mappings and lists, which are left unchanged.
        overrides: Pairs of a dotted key and its value, applied in order. A number in a key picks an
            item of a list.

    Returns:
        A copy with the new values, and with any mappings that had to be added to hold them.

    Raises:
        SpecError: If a key leads into a single value, or past the end of a list.
    """
    for key, value in overrides:
        fields = _with_value_at(fields, key.split("."), value, key)
    return fields


def parse_overrides(settings: Sequence[str]) -> dict[str, Any]:
    """Read the `--set` options of a command.

    Args:
        settings: Texts of the form `KEY=VALUE`, whose values are YAML.

    Returns:
        The values, by dotted key.

    Raises:
        SpecError: If a text has no key or no `=`, or its value is not valid YAML.
    """
    overrides = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise SpecError(f"--set {setting}: write KEY=VALUE, as in --set events.subjects=5000.")
        if text.startswith("*"):  # To YAML this is an alias, but here it can only be a glob.
            value = text
        else:
            _, value = parse_yaml(text, f"--set {key}")
        overrides[key.strip()] = value
    return overrides


def _read_text(url: str) -> str:
    """Read a YAML file in whatever encoding an editor may have saved it."""
    filesystem, path = resolve(url)
    try:
        with filesystem.open(path, "rb") as file:
            content: bytes = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise SpecError(
                f"{url} is over {_MOST_BYTES >> 20} MiB, the limit for a pipeline file."
            )
        text = unicodedata.normalize("NFC", content.decode(encoding_of(content)).lstrip("\ufeff"))
        # Text that was copied from a web page has no-break spaces, which YAML takes for letters.
        return _LAYOUT_SPACES.sub(lambda spaces: " " * len(spaces[0]), text)
    except UnicodeError:
        raise SpecError(f"{url} is not text. Save the pipeline as UTF-8 YAML.") from None
    except Exception as error:
        if not is_io_error(error):
            raise
        cause = cause_of(error)
        raise SpecError(f"Cannot read the pipeline {url}: {cause}. Check the path.") from None


def _with_absolute_paths(folder: str, value: Any, key: str = "") -> Any:
    """Resolve the paths at any depth of `value` from the file's folder. `key` is its key."""
    is_path_key = plain_key(key.rpartition(".")[2]) == "path"
    if isinstance(value, list):
        return [_with_absolute_paths(folder, item, key) for item in value]
    if isinstance(value, dict):
        # In a study's grid, a dotted key such as `events.path` can map names to paths.
        holds_paths = is_path_key and "." in key
        return {
            name: _with_absolute_paths(folder, item, key if holds_paths else str(name))
            for name, item in value.items()
        }
    if not isinstance(value, str) or not value.strip():
        return value
    is_plugin_file = plain_key(key) == "plugins" and value.endswith(".py")
    return absolute(value, folder) if is_path_key or is_plugin_file else value


def _with_value_at(fields: Any, steps: list[str], value: Any, key: str) -> Any:
    """Copy `fields` with the value at the end of `steps`, which are what is left of `key`."""
    if not steps:
        return value
    step, *rest = steps
    if isinstance(fields, Spec):
        fields = fields.model_dump(exclude_unset=True)
    if isinstance(fields, list | tuple) and step.isdecimal() and int(step) < len(fields):
        items = list(fields)
        items[int(step)] = _with_value_at(items[int(step)], rest, value, key)
        return items
    if fields is None:
        fields = {}
    if not isinstance(fields, dict):
        raise SpecError(f"--set {key}: the pipeline has no '{step}' there. Set the whole value.")
    # The file may spell the key in its own way, such as `Max Codes`.
    name = next((name for name in fields if plain_key(name) == step), step)
    return {**fields, name: _with_value_at(fields.get(name), rest, value, key)}


def _located_message(
    error: ErrorDetails, place: str, root: Node | None, overridden_keys: list[str]
) -> str:
    """Word a validation error, and say whether its value came from `--set` or from which line."""
    steps, message = explain(error)
    key = ".".join(steps)
    if any(f"{key}.".startswith(f"{prefix}.") for prefix in overridden_keys):
        place = "--set"
    elif root and steps:
        place += f", line {_line_of(root, steps)}"
    return f"{place}: {key}: {message}" if key else f"{place}: {message}"


def _line_of(node: Node, steps: Sequence[str]) -> int:
    """Find the line of the key at these steps, or of the nearest one above it, counted from 1."""
    line: int = node.start_mark.line
    for step in steps:
        children = _children(node)
        if step not in children:
            break
        key_node, node = children[step]
        line = key_node.start_mark.line
    return line + 1


def _children(node: Node) -> dict[str, tuple[Node, Node]]:
    """Give the nodes of each child's key and value, by step. A list's item is its own key."""
    if isinstance(node, MappingNode):
        as_written = {key.value: (key, value) for key, value in node.value}
        return as_written | {plain_key(name): child for name, child in as_written.items()}
    if isinstance(node, SequenceNode):
        return {str(i): (item, item) for i, item in enumerate(node.value)}
    return {}
