"""What the typed specs of a pipeline have in common."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

import xxhash
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_serializer,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema, to_jsonable_python

from ehrscale.core import durations
from ehrscale.core.errors import SpecError, StoreError, unknown
from ehrscale.core.locations import absolute
from ehrscale.core.plugins import LOADED_AT

Item = TypeVar("Item")
Part = TypeVar("Part", bound="Spec")
STORED = {"stored": True}  # The context in which a spec is read from a version.


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class _Explaining(ModelMetaclass):
    """Makes a spec that is built in Python raise as a pipeline file does."""

    def __call__(cls, **fields: Any) -> Any:
        try:
            return super().__call__(**fields)
        except ValidationError as error:
            faults = (explain(fault) for fault in error.errors())
            lines = [
                ": ".join(filter(None, (cls.__name__, ".".join(at), why))) for at, why in faults
            ]
            raise SpecError("\n".join(lines)) from None


def explain(fault: ErrorDetails) -> tuple[list[str], str]:
    """The keys that lead to a fault, and the fault in a user's words."""
    steps = [str(step) for step in fault["loc"] if step != "[key]"]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "at_key":
        steps.append(str(fault["ctx"]["key"]))
    elif fault["type"] == "missing":
        message = "this key is missing."
    elif fault["type"] in ("model_type", "dict_type"):
        message = "this needs keys and values of its own, as in {kind: ...} or {format: ...}."
    elif fault["type"] != "value_error":
        given = fault["input"]
        message += f", not '{given}'." if isinstance(given, str | int | float) else "."
    return steps, message


class Spec(BaseModel, metaclass=_Explaining):
    """An immutable part of a pipeline, which refuses keys that it does not know."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if plain_key(key) not in cls.model_fields:
                raise _at_key(key, unknown("key", str(key), cls.model_fields))
        if len(fields := {plain_key(key): value for key, value in given.items()}) < len(given):
            raise ValueError("a key is given twice, in two spellings. Remove one.")
        return fields

    @model_validator(mode="after")
    def _refuse_idle_options(self, info: ValidationInfo) -> Self:
        if info.context == STORED:
            return self
        fields = type(self).model_fields
        is_dump = self.model_fields_set == set(fields)  # That lists every default too.
        for key, needs in self.idle_options().items():
            is_default = getattr(self, key) == fields[key].default
            if key in self.model_fields_set and not (is_dump and is_default):
                raise _at_key(key, f"this has no effect without {needs}. Remove it.")
        return self

    def idle_options(self) -> dict[str, str]:
        """The keys that its other settings leave unused, each with what would make it count."""
        return {}

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> Any:
        """With `exclude_unset`, keep the tag, without which a spec cannot be read back."""
        tags = {tag: getattr(self, tag) for tag in ("format", "kind") if hasattr(self, tag)}
        return tags | dump(self)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        if not is_built_in(cls) and "kind" in inspect.get_annotations(cls):
            kind = cls.model_fields["kind"].default
            if is_built_in(tagged_subclasses(Spec, "kind").get(kind, cls)):
                raise SpecError(f"{cls.__name__}: the kind '{kind}' is built in. Choose another.")

    def part(self, kind: type[Part]) -> Part:
        """Just the settings of one of its bases."""
        return kind(**{name: getattr(self, name) for name in kind.model_fields})


def plain_key(key: Any) -> str:
    """A key without the letter case and spacing in which people differ."""
    return str(key).strip().lower().replace(" ", "_").replace("-", "_")


def one_of(base: type[Spec], tag: str) -> BeforeValidator:
    """Read a mapping as the subclass of `base` that its `tag` key names."""

    def choose(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        classes = tagged_subclasses(base, tag)
        if (key := next((key for key in given if plain_key(key) == tag), None)) is None:
            raise ValueError(f"'{tag}' is missing. Choose from: {', '.join(classes)}.")
        if (name := plain_key(given[key])) not in classes:
            hint = f' A class of your own needs {tag}: Literal["{name}"] = "{name}".'
            raise _at_key(key, unknown(tag, str(given[key]), classes) + hint * bool(LOADED_AT))
        if lacking := sorted(classes[name].__abstractmethods__):
            raise _at_key(key, f"the class {classes[name].__name__} lacks {' and '.join(lacking)}.")
        return classes[name].model_validate(given | {key: name})

    return BeforeValidator(choose)


def is_built_in(spec: type[Spec]) -> bool:
    return spec.__module__.startswith("ehrscale.")


def subclasses(base: type[Part]) -> list[type[Part]]:
    return [base, *(each for own in base.__subclasses__() for each in subclasses(own))]


def tagged_subclasses(base: type[Part], tag: str) -> dict[str, type[Part]]:
    """By their own default for `tag`. Of two plugins, the one loaded last wins."""
    named = [own for own in subclasses(base)[1:] if tag in inspect.get_annotations(own)]
    named.sort(key=lambda own: (is_built_in(own), LOADED_AT.get(own.__module__, 0)))
    fields = {own: own.model_fields[tag] for own in named}
    return dict(
        sorted({f.default: own for own, f in fields.items() if not f.is_required()}.items())
    )


def stored_kind(base: type[Part], kind: str) -> type[Part]:
    if found := tagged_subclasses(base, "kind").get(kind):
        return found
    raise StoreError(
        f"This version has the kind '{kind}', which is not built in. Load its file: with --plugin, "
        "under `plugins` in a pipeline, or by ehrscale.load_plugin()."
    )


def short_for(key: str, short: Any) -> "Shorthand":
    """A value that is no mapping stands for `{key: value}`."""
    return Shorthand(
        lambda given: given if isinstance(given, dict | Spec | None) else {key: given}, short=short
    )


@dataclass(frozen=True)
class Shorthand:
    """Expands a shorter way to write a value, and tells the JSON Schema its type."""

    expand: Callable[[Any], Any]
    short: Any = None  # By default, one item of the list.

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_before_validator_function(self.expand, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        whole = handler(schema)
        if not self.short:
            return {"anyOf": [whole["items"], whole]}
        # The handler would skip what the outermost of this type's own annotations say.
        wrapped = core_schema.list_schema(TypeAdapter(self.short).core_schema)
        return {"anyOf": [handler(wrapped)["items"], whole]}


def _at_key(key: Any, message: str) -> PydanticCustomError:
    return PydanticCustomError("at_key", "{message}", {"key": key, "message": message})


def check_name(name: str) -> str:
    """Names become paths and the first part of feature names."""
    word = name.replace("_", "a").replace("-", "a").replace(".", "a")
    if not (word.isascii() and word.isalnum()) or name[0] in ".-" or len(name) > 100:
        raise ValueError(
            f"'{name}' is not a valid name. Use up to 100 letters, digits, '_', '-' and '.', "
            "and start with neither of the last two."
        )
    return name


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple | set | None) else [given]


def _as_text(given: Any) -> Any:
    """A number or a boolean from Python, as YAML would have given it."""
    return str(given).lower() if isinstance(given, bool | int | float) else given


def _signed(text: str) -> str:
    durations.signed(text)
    return text


Name = Annotated[str, AfterValidator(check_name)]
Text = Annotated[str, BeforeValidator(_as_text)]
Duration = Annotated[Text, AfterValidator(durations.normalised)]
Signed = Annotated[Text, AfterValidator(_signed)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Location = Annotated[str, BeforeValidator(absolute)]
OneOrMore = Annotated[tuple[Item, ...], Shorthand(_as_list)]


def fingerprint(*values: Any) -> str:
    """XXH3-128 of the values as JSON: the same in every process."""
    text = json.dumps(to_jsonable_python(values), sort_keys=True)
    return xxhash.xxh3_128_hexdigest(text.encode())
