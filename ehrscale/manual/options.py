"""The JSON Schema and the page of options. Both come from the specs and their docstrings."""

import ast
import inspect
import json
import re
from functools import cache
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import to_jsonable_python

from ehrscale.cohorts import Cohort
from ehrscale.cohorts.selectors import Bounds, Selector
from ehrscale.core.spec import Spec, is_built_in, subclasses, tagged_subclasses
from ehrscale.features import Family
from ehrscale.models import Learner
from ehrscale.pipeline.spec import Pipeline
from ehrscale.sources import Source
from ehrscale.sources.mapping.rules import Rules
from ehrscale.sources.parsing.spelling import Spelling
from ehrscale.studies.spec import Study

_TAGS: dict[type[Spec], str] = {Source: "format", Cohort: "kind", Family: "kind", Learner: "kind"}
_SHARED = (*_TAGS, Rules, Spelling, Selector, Bounds)
_CHAPTERS = {
    "Pipelines": ("pipeline",),
    "Sources": ("sources",),
    "Cohorts": ("cohorts",),
    "Features": ("features",),
    "Models": ("models",),
    "Studies": ("studies", "evaluation"),
}
_INTRODUCTION = """# Options

Every key of a pipeline or a study. `ehrscale schema --markdown` generates this page from the \
specs, whose Python names are the headings. Wherever a list is taken, so is one value. A duration \
is a number and one of `us`, `ms`, `s`, `min`, `h`, `d`, `w` and `y` (365 days).
"""


class _AsYamlIsRead(GenerateJsonSchema):
    def str_schema(self, schema: Any) -> Any:
        """An editor takes the code 250.00 for a number."""
        return super().str_schema(schema) | {"type": ["string", "number", "boolean"]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(root: type[Spec]) -> dict[str, Any]:
    specs = {spec.__name__: spec for spec in _specs()}
    kinds = {
        base: {name: own for name, own in tagged_subclasses(base, tag).items() if own in _specs()}
        for base, tag in _TAGS.items()
    }
    wanted = [root, *(own for found in kinds.values() for own in found.values())]
    _, schema = models_json_schema(
        [(spec, "validation") for spec in wanted], schema_generator=_AsYamlIsRead
    )
    definitions = schema["$defs"]
    for name, definition in definitions.items():
        for key, own in definition["properties"].items():
            own["description"] = _meaning(specs[name], key)
    for base, tag in _TAGS.items():
        branches = [
            {
                "if": {"properties": {tag: {"const": name}}, "required": [tag]},
                "then": {"$ref": f"#/$defs/{own.__name__}"},
            }
            for name, own in kinds[base].items()
        ]
        # A plugin may bring any other.
        choice = {tag: {"anyOf": [{"enum": list(kinds[base])}, {"type": "string"}]}}
        definitions[base.__name__] = {"properties": choice, "required": [tag], "allOf": branches}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, "$ref": f"#/$defs/{root.__name__}", "$defs": definitions}


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for chapter, packages in _CHAPTERS.items():
        lines.append(f"## {chapter}\n")
        for spec in _specs():
            if spec.__module__.split(".")[1] in packages and _has_section(spec):
                lines += _section(spec)
    return "\n".join(lines)


@cache
def _specs() -> list[type[Spec]]:
    """Bases first, and else in the order of the source."""
    own = {spec for spec in subclasses(Spec)[1:] if is_built_in(spec)}
    first = (Pipeline, Study, *_TAGS)
    return sorted(own, key=lambda s: (s not in first, s.__module__, inspect.getsourcelines(s)[1]))


def _has_section(spec: type[Spec]) -> bool:
    return spec in _SHARED or not any(map(is_built_in, spec.__subclasses__()))


def _own_keys(spec: type[Spec]) -> list[str]:
    """With those of the bases that have no section."""
    bases = [base for base in spec.__mro__ if base is spec or base not in _SHARED]
    keys = [key for base in bases if base in _specs() for key in inspect.get_annotations(base)]
    return [key for key in dict.fromkeys(keys) if key in spec.model_fields]


def _section(spec: type[Spec]) -> list[str]:
    tags = [key for key in _own_keys(spec) if key in _TAGS.values()]
    named = [f"`{t}: {spec.model_fields[t].default}`." for t in tags if spec not in _TAGS]
    bases = [_link(base) for base in spec.__mro__[1:] if base in _SHARED]
    also = [f"It also takes the keys of {', '.join(bases)}."] if bases else []
    rows = [
        f"| `{key}` | {_default(spec, key)} | {_in_a_cell(spec, key)} |"
        for key in _own_keys(spec)
        if key not in tags
    ]
    table = ["| Key | Default | Meaning |", "|---|---|---|", *rows, ""] if rows else []
    return [f"### {spec.__name__}\n", " ".join([*named, _flat(spec.__doc__), *also]) + "\n", *table]


def _default(spec: type[Spec], key: str) -> str:
    field = spec.model_fields[key]
    if field.is_required():
        return "required"
    value = field.default
    value = value.model_dump(exclude_unset=True) if isinstance(value, Spec) else value
    value = value[0] if isinstance(value, tuple) and len(value) == 1 else value
    text = json.dumps(to_jsonable_python(value)).replace('"', "")
    return "" if text in ("null", "[]", "{}") else f"`{text}`"


def _in_a_cell(spec: type[Spec], key: str) -> str:
    inner = set(re.findall(r"ehrscale[\w.]*\.(\w+)", str(spec.model_fields[key].annotation)))
    links = [_link(own) for own in _specs() if own.__name__ in inner]
    return _meaning(spec, key).replace("|", r"\|") + f" See {', '.join(links)}." * bool(links)


def _link(spec: type[Spec]) -> str:
    return f"[{spec.__name__}](#{spec.__name__.lower()})"


def _meaning(spec: type[Spec], key: str) -> str:
    """A key that only has a new default keeps its base's words."""
    known = (_docstrings(base) for base in spec.__mro__ if base in _specs())
    return next((own[key] for own in known if key in own), _flat(spec.__doc__))


@cache
def _docstrings(spec: type[Spec]) -> dict[str, str]:
    """Pydantic can read these too, but would do so on every import."""
    (definition,) = ast.parse(inspect.getsource(spec)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): _flat(ast.literal_eval(below.value))
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }


def _flat(text: str | None) -> str:
    return " ".join((text or "").split())
