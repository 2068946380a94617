"""Pipeline files: strict YAML, overrides, and errors that name the line."""

import json
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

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
_LAYOUT_SPACES = re.compile(r"(?:^|(?<=[:,-]))[ \xa0]+", re.MULTILINE)
_NO_CHARACTER = re.compile(r"[\ud800-\udfff]|(?<!\\)\\u0000")

Given = Mapping[str, Any] | str | os.PathLike[str]
Kind = TypeVar("Kind", bound=Spec)


def load_pipeline(
    source: Pipeline | Given, overrides: Mapping[str, Any] | None = None, place: str | None = None
) -> Pipeline:
    return load_spec(Pipeline, source, overrides, place)


def load_spec(
    kind: type[Kind],
    source: Kind | Given,
    overrides: Mapping[str, Any] | None = None,
    place: str | None = None,
) -> Kind:
    """A pipeline or a study from a file, a mapping or itself. Overrides have dotted keys."""
    what, root = kind.__name__.lower(), None
    place = place or f"The {what}"
    if isinstance(source, kind) and not overrides:
        return source
    if isinstance(source, Spec):
        fields = source.model_dump(exclude_unset=True)
    elif isinstance(source, Mapping):
        fields = dict(source)
    else:
        place, url = os.fspath(source), absolute(source)
        root, fields = parse_yaml(_read(url), place)
        if not isinstance(fields, dict):
            raise SpecError(f"{place} is no {what}: it needs keys such as `name`.")
        fields = _with_paths_from(posixpath.dirname(url), fields)
    fields = overridden(fields, (overrides or {}).items())
    if _NO_CHARACTER.search(json.dumps(fields, ensure_ascii=False, skipkeys=True, default=str)):
        raise SpecError(f"{place} holds a byte that is no character. Retype that value or name.")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        lines = [_explained(e, place, root, list(overrides or {})) for e in error.errors()]
        raise SpecError("\n".join(lines[:10])) from None


def overridden(fields: Any, overrides: Iterable[tuple[str, Any]]) -> Any:
    for key, value in overrides:
        fields = _overridden(fields, key.split("."), value, key)
    return fields


def parse_overrides(settings: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts, whose values are YAML."""
    overrides = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise SpecError(f"--set {setting}: write KEY=VALUE, as in --set events.subjects=5000.")
        # To YAML, a leading star is an alias. Here it can only be a glob.
        value = text if text.startswith("*") else parse_yaml(text, f"--set {key}")[1]
        overrides[key.strip()] = value
    return overrides


def _read(url: str) -> str:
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


def _with_paths_from(folder: str, value: Any, key: str = "") -> Any:
    """In a study's grid, a key such as `events.path` has a list or a mapping of paths."""
    is_path = plain_key(key.rpartition(".")[2]) == "path"
    is_path |= plain_key(key) == "plugins" and isinstance(value, str) and value.endswith(".py")
    if isinstance(value, list):
        return [_with_paths_from(folder, item, key) for item in value]
    if isinstance(value, dict):
        inherits = is_path and "." in key
        return {
            k: _with_paths_from(folder, v, key if inherits else str(k)) for k, v in value.items()
        }
    return (
        absolute(value, folder) if is_path and isinstance(value, str) and value.strip() else value
    )


def _overridden(fields: Any, steps: list[str], value: Any, key: str) -> Any:
    if not steps:
        return value
    step, *rest = steps
    if isinstance(fields, Spec):
        fields = fields.model_dump(exclude_unset=True)
    if isinstance(fields, list | tuple) and step.isdecimal() and int(step) < len(fields):
        changed = _overridden(fields[int(step)], rest, value, key)
        return [changed if i == int(step) else item for i, item in enumerate(fields)]
    if not isinstance(fields, dict | None):
        raise SpecError(f"--set {key}: the pipeline has no '{step}' there. Set the whole value.")
    step = next((name for name in fields or () if plain_key(name) == step), step)
    return {**(fields or {}), step: _overridden((fields or {}).get(step), rest, value, key)}


def _explained(error: ErrorDetails, place: str, root: Node | None, settings: list[str]) -> str:
    steps, message = explain(error)
    key = ".".join(steps)
    if any(f"{key}.".startswith(f"{setting}.") for setting in settings):
        place = "--set"
    elif root and steps:
        place += f", line {_line_of(root, steps)}"
    return f"{place}: {key}: {message}" if key else f"{place}: {message}"


def _line_of(node: Node, steps: Sequence[str]) -> int:
    """The line of the key at these steps, or of the nearest one above it."""
    line: int = node.start_mark.line
    for step in steps:
        if isinstance(node, MappingNode):
            children = {key.value: (key, value) for key, value in node.value}
            children |= {plain_key(name): child for name, child in children.items()}
        elif isinstance(node, SequenceNode):
            children = {str(i): (item, item) for i, item in enumerate(node.value)}
        else:
            break
        if step not in children:
            break
        line, node = children[step][0].start_mark.line, children[step][1]
    return line + 1
