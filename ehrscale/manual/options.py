"""The JSON Schema and the page of options. Both come from the specs and their docstrings."""

import inspect
import json
from collections.abc import Iterator
from typing import Any, get_args

from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import to_jsonable_python

from ehrscale.cohorts import Cohort
from ehrscale.cohorts.selectors import Bounds, Selector
from ehrscale.core.spec import Spec, is_built_in, subclasses, tagged_subclasses
from ehrscale.features import Family
from ehrscale.manual.docstrings import description, option_text
from ehrscale.models import Learner
from ehrscale.pipeline.spec import Pipeline
from ehrscale.sources import Source
from ehrscale.sources.mapping.rules import RowOptions
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.studies.spec import Study

# The bases whose subclass a pipeline chooses, each with the key that names the choice.
_TAGS: dict[type[Spec], str] = {Source: "format", Cohort: "kind", Family: "kind", Learner: "kind"}
# A chapter has its leading spec, then that spec's kinds by name, then the specs that those use.
_CHAPTERS: dict[str, type[Spec]] = {
    "Pipelines": Pipeline,
    "Sources": Source,
    "Cohorts": Cohort,
    "Features": Family,
    "Models": Learner,
    "Studies": Study,
}
# The bases whose keys are listed once, in a section of their own. The keys of any other base are
# repeated in the section of each spec that has them.
_SHARED_BASES = (*_TAGS, RowOptions, Spelling, Selector, Bounds)
_INTRODUCTION = """# Options

Every key of a pipeline or a study. `ehrscale schema --markdown` generates this page from the \
specs, whose Python names are the headings. Wherever a list is taken, so is one value. A duration \
is a number and one of `us`, `ms`, `s`, `min`, `h`, `d`, `w` and `y` (365 days).
"""


def json_schema(root: type[Spec]) -> dict[str, Any]:
    """Make the JSON Schema with which an editor checks and completes a YAML file.

    Args:
        root: `Pipeline` or `Study`.

    Returns:
        A schema of draft 2020-12, in which each key has its option's text.
    """
    specs = [root]
    for base in _TAGS:
        specs += _kinds(base).values()
    _, schema = models_json_schema(
        [(spec, "validation") for spec in specs], schema_generator=_YamlSchemaGenerator
    )
    definitions = schema["$defs"]
    specs_by_name = {spec.__name__: spec for spec in subclasses(Spec) if is_built_in(spec)}
    for name, definition in definitions.items():
        for key, option in definition["properties"].items():
            option["description"] = option_text(specs_by_name[name], key)
    for base in _TAGS:
        definitions[base.__name__] = _choice_of_kind(base)
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "$ref": f"#/$defs/{root.__name__}",
        "$defs": definitions,
    }


def options_page() -> str:
    """Write the page of options.

    Returns:
        The Markdown of `docs/options.md`.
    """
    blocks = [_INTRODUCTION]
    placed = set(_CHAPTERS.values())
    for title, leading in _CHAPTERS.items():
        specs = [leading]
        if leading in _TAGS:
            specs += sorted(_kinds(leading).values(), key=lambda spec: spec.__name__.lower())
        placed.update(specs)
        blocks.append(f"## {title}\n")
        for spec in specs:  # The list grows as its specs link to others.
            blocks += _section(spec)
            linked = [other for other in _linked_from(spec) if other not in placed]
            specs += linked
            placed.update(linked)
    return "\n".join(blocks)


class _YamlSchemaGenerator(GenerateJsonSchema):
    def str_schema(self, schema: Any) -> Any:
        """ehrscale reads every scalar as text, but an editor takes the code 250.00 for a number."""
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _kinds(base: type[Spec]) -> dict[str, type[Spec]]:
    kinds = tagged_subclasses(base, _TAGS[base])
    return {name: spec for name, spec in kinds.items() if is_built_in(spec)}


def _choice_of_kind(base: type[Spec]) -> dict[str, Any]:
    """A schema that hands over to that of the kind which the tag names."""
    tag = _TAGS[base]
    kinds = _kinds(base)
    branches = [
        {
            "if": {"properties": {tag: {"const": name}}, "required": [tag]},
            "then": {"$ref": f"#/$defs/{spec.__name__}"},
        }
        for name, spec in kinds.items()
    ]
    # The built-in names are offered, and any other is allowed, since a plugin may define it.
    names = {"anyOf": [{"enum": list(kinds)}, {"type": "string"}]}
    return {"properties": {tag: names}, "required": [tag], "allOf": branches}


def _section(spec: type[Spec]) -> list[str]:
    sentences = []
    rows = []
    for key in _listed_keys(spec):
        if key not in _TAGS.values():
            rows.append(f"| `{key}` | {_default(spec, key)} | {_meaning(spec, key)} |")
        elif spec not in _TAGS:
            sentences.append(f"`{key}: {spec.model_fields[key].default}`.")
    sentences.append(description(spec))
    if bases := _shared_bases(spec):
        sentences.append(f"It also takes the keys of {_links(bases)}.")
    blocks = [f"### {spec.__name__}\n", " ".join(sentences) + "\n"]
    if rows:
        blocks += ["| Key | Default | Meaning |", "|---|---|---|", *rows, ""]
    return blocks


def _shared_bases(spec: type[Spec]) -> list[type[Spec]]:
    return [base for base in spec.__mro__[1:] if base in _SHARED_BASES]


def _listed_keys(spec: type[Spec]) -> list[str]:
    """The keys that it declares, then those of its bases that no shared base's section covers."""
    covered = {ancestor for base in _shared_bases(spec) for ancestor in base.__mro__}
    keys: list[str] = []
    for base in spec.__mro__:
        if base not in covered:
            keys += inspect.get_annotations(base)
    return [key for key in dict.fromkeys(keys) if key in spec.model_fields]


def _default(spec: type[Spec], key: str) -> str:
    """The default as it would be written in YAML, or nothing if it is empty."""
    field = spec.model_fields[key]
    if field.is_required():
        return "required"
    value = field.default
    if isinstance(value, Spec):
        value = value.model_dump(exclude_unset=True)
    elif isinstance(value, tuple) and len(value) == 1:
        value = value[0]
    text = json.dumps(to_jsonable_python(value)).replace('"', "")
    return "" if text in ("null", "[]", "{}") else f"`{text}`"


def _meaning(spec: type[Spec], key: str) -> str:
    text = option_text(spec, key).replace("|", r"\|")
    if nested := _nested_specs(spec, key):
        text += f" See {_links(nested)}."
    return text


def _linked_from(spec: type[Spec]) -> list[type[Spec]]:
    """The specs to which its section links, in the order of the links."""
    linked = _shared_bases(spec)
    for key in _listed_keys(spec):
        linked += _nested_specs(spec, key)
    return list(dict.fromkeys(linked))


def _nested_specs(spec: type[Spec], key: str) -> list[type[Spec]]:
    return list(dict.fromkeys(_specs_in(spec.model_fields[key].annotation)))


def _specs_in(annotation: Any) -> Iterator[type[Spec]]:
    if isinstance(annotation, type) and issubclass(annotation, Spec):
        yield annotation
    for argument in get_args(annotation):
        yield from _specs_in(argument)


def _links(specs: list[type[Spec]]) -> str:
    return ", ".join(f"[{spec.__name__}](#{spec.__name__.lower()})" for spec in specs)
