"""Specs: the typed, immutable settings of which a pipeline is made.

This module has their base class, the lookup of a subclass by its `kind` or `format` (its tag),
and the types that their fields share.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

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
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema

from ehrscale.core import durations, source_code
from ehrscale.core.errors import SpecError, StoreError, unknown_name_message
from ehrscale.core.locations import absolute
from ehrscale.core.plugins import LOAD_ORDER

ItemT = TypeVar("ItemT")
# The validation context for a spec that is read back from a version. It may have idle options.
STORED = {"stored": True}
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")


if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class _RaisingSpecErrors(ModelMetaclass):
    """Makes a spec that is built in Python raise the same errors as a pipeline file does."""

    def __call__(cls, **fields: Any) -> Any:
        try:
            return super().__call__(**fields)
        except ValidationError as error:
            lines = []
            for fault in error.errors():
                keys, message = explain(fault)
                lines.append(": ".join(filter(None, (cls.__name__, ".".join(keys), message))))
            raise SpecError("\n".join(lines)) from None


def explain(fault: ErrorDetails) -> tuple[list[str], str]:
    """Put one of pydantic's errors into a user's words.

    Args:
        fault: An item of `ValidationError.errors()`.

    Returns:
        The keys that lead to the faulty value, outermost first, and what is wrong with it.
    """
    keys = [str(key) for key in fault["loc"] if key != "[key]"]
    message = fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "at_key":
        keys.append(str(fault["ctx"]["key"]))
    elif fault["type"] == "missing":
        message = "this key is missing."
    elif fault["type"] in ("model_type", "dict_type"):
        message = "this needs keys and values of its own, as in {kind: ...} or {format: ...}."
    elif fault["type"] != "value_error":
        given = fault["input"]
        message += f", not '{given}'." if isinstance(given, str | int | float) else "."
    return keys, message


class Spec(BaseModel, metaclass=_RaisingSpecErrors):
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
                raise _at_key(key, unknown_name_message("key", str(key), cls.model_fields))
        fields = {plain_key(key): value for key, value in given.items()}
        if len(fields) < len(given):
            raise ValueError("a key is given twice, in two spellings. Remove one.")
        return fields

    @model_validator(mode="after")
    def _refuse_idle_options(self, info: ValidationInfo) -> Self:
        if info.context == STORED:
            return self
        fields = type(self).model_fields
        # A full dump sets every key. There, a key at its default is not one that the user chose.
        is_dump = self.model_fields_set == set(fields)
        for key, needs in self.idle_options().items():
            is_default = getattr(self, key) == fields[key].default
            if key in self.model_fields_set and not (is_dump and is_default):
                raise _at_key(key, f"this has no effect without {needs}. Remove it.")
        return self

    def idle_options(self) -> dict[str, str]:
        """Name the options that the other settings leave without effect. Giving one is an error.

        Returns:
            For each such key, what it needs: the end of "this has no effect without ...".
        """
        return {}

    @model_serializer(mode="wrap")
    def _as_written(self, dump: SerializerFunctionWrapHandler) -> Any:
        """With `exclude_unset`, keep the tag, without which a spec cannot be read back."""
        tags = {tag: getattr(self, tag) for tag in ("format", "kind") if hasattr(self, tag)}
        return tags | dump(self)

    @classmethod
    def __pydantic_init_subclass__(cls, **_: Any) -> None:
        """Keep a plugin from taking the name of a built-in kind or format."""
        if is_built_in(cls):
            return
        for tag in {"kind", "format"} & inspect.get_annotations(cls).keys():
            name = cls.model_fields[tag].default
            if is_built_in(tagged_subclasses(Spec, tag).get(name, cls)):
                raise SpecError(f"{cls.__name__}: the {tag} '{name}' is built in. Choose another.")

    def as_base[SpecT: Spec](self, kind: type[SpecT]) -> SpecT:
        """Extract the settings that come from one of its base classes.

        Args:
            kind: That base.

        Returns:
            An instance of the base, with this spec's values.
        """
        return kind(**{name: getattr(self, name) for name in kind.model_fields})


def plain_key(key: Any) -> str:
    """Spell a key as its field is spelt.

    Args:
        key: As the user wrote it, such as `Min-Prevalence`.

    Returns:
        The key in lower case, with `_` for spaces and hyphens.
    """
    return str(key).strip().lower().replace(" ", "_").replace("-", "_")


def one_of(base: type[Spec], tag: str) -> BeforeValidator:
    """Let a field hold any subclass of a spec, a plugin's included.

    Args:
        base: The class that the field is annotated with.
        tag: The key that names the subclass: `kind` or `format`.

    Returns:
        A validator for `Annotated`, which reads a mapping as the subclass that it names.
    """

    def as_subclass(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        classes = tagged_subclasses(base, tag)
        key = next((key for key in given if plain_key(key) == tag), None)
        if key is None:
            raise ValueError(f"'{tag}' is missing. Choose from: {', '.join(classes)}.")
        name = plain_key(given[key])
        if name not in classes:
            message = unknown_name_message(tag, str(given[key]), classes)
            if LOAD_ORDER:  # A plugin's class may have forgotten to declare its tag.
                message += f' A class of your own needs {tag}: Literal["{name}"] = "{name}".'
            raise _at_key(key, message)
        subclass = classes[name]
        if lacking := sorted(subclass.__abstractmethods__):
            raise _at_key(key, f"the class {subclass.__name__} lacks {' and '.join(lacking)}.")
        return subclass.model_validate(given | {key: name})

    return BeforeValidator(as_subclass)


def is_built_in(spec: type) -> bool:
    """Say whether a class is part of ehrscale.

    Args:
        spec: Usually a spec's class, and never an instance.

    Returns:
        False for a user's own class.
    """
    return source_code.is_built_in_module(spec.__module__)


def subclasses[SpecT: Spec](base: type[SpecT]) -> list[type[SpecT]]:
    """List a class and all that have been derived from it so far.

    Args:
        base: It comes first.

    Returns:
        The classes, depth first. One with several bases may appear more than once.
    """
    classes = [base]
    for child in base.__subclasses__():
        classes += subclasses(child)
    return classes


def tagged_subclasses[SpecT: Spec](base: type[SpecT], tag: str) -> dict[str, type[SpecT]]:
    """List the kinds that a pipeline can name. Defining a class is what registers it.

    Args:
        base: Such as `Family`.
        tag: `kind` or `format`. A subclass counts if it declares that field, with a default.

    Returns:
        The subclasses by that default, in alphabetical order. Where two share a name, a built-in
        class wins, and otherwise the plugin that was loaded last.
    """

    def precedence(spec: type[Spec]) -> tuple[bool, int]:
        return is_built_in(spec), LOAD_ORDER.get(spec.__module__, 0)

    tagged = [spec for spec in subclasses(base)[1:] if tag in inspect.get_annotations(spec)]
    by_name = {}
    for spec in sorted(tagged, key=precedence):
        field = spec.model_fields[tag]
        if not field.is_required():
            by_name[field.default] = spec
    return dict(sorted(by_name.items()))


def stored_kind[SpecT: Spec](base: type[SpecT], kind: str) -> type[SpecT]:
    """Find the class of a spec that a version holds.

    Args:
        base: Such as `Family`.
        kind: The stored spec's `kind`.

    Returns:
        The subclass of that name.

    Raises:
        StoreError: If it belongs to a plugin that has not been loaded.
    """
    classes = tagged_subclasses(base, "kind")
    if kind not in classes:
        raise StoreError(
            f"This version has the kind '{kind}', which is not built in. Load its file: with "
            "--plugin, under `plugins` in a pipeline, or by ehrscale.load_plugin()."
        )
    return classes[kind]


def short_for(key: str, short: Any) -> Shorthand:
    """Let a bare value stand for a spec that has only one key set.

    Args:
        key: The key that gets the value. With `version`, `risk@3` means `{version: risk@3}`.
        short: The type of the bare value, for the JSON Schema.

    Returns:
        An annotation for `Annotated`.
    """

    def expand(given: Any) -> Any:
        return given if isinstance(given, dict | Spec | None) else {key: given}

    return Shorthand(expand, short=short)


@dataclass(frozen=True)
class Shorthand:
    """An annotation that lets a field's value be written in a shorter way.

    Attributes:
        expand: Turns what the user wrote into the full form, before validation.
        short: The type of the short form, for the JSON Schema. None means one item of a list.
    """

    expand: Callable[[Any], Any]
    short: Any = None

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return core_schema.no_info_before_validator_function(self.expand, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        full_form = handler(schema)
        if not self.short:
            return {"anyOf": [full_form["items"], full_form]}
        # The handler ignores the outermost annotation of the type that it is given. So the type
        # is wrapped in a list, and taken out again.
        wrapped = core_schema.list_schema(TypeAdapter(self.short).core_schema)
        return {"anyOf": [handler(wrapped)["items"], full_form]}


def _at_key(key: Any, message: str) -> PydanticCustomError:
    """An error about one key, from a validator that sees the whole mapping."""
    return PydanticCustomError("at_key", "{message}", {"key": key, "message": message})


def check_name(name: str) -> str:
    """Refuse a name that could not safely be a folder, or the first part of a feature's name.

    Args:
        name: That of a pipeline, a block, a table or a tag.

    Returns:
        The same name, as a pydantic validator must.

    Raises:
        ValueError: If it is not valid.
    """
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"'{name}' is not a valid name. Use up to 100 letters, digits, '_', '-' and '.', "
            "and start with neither of the last two."
        )
    return name


def _as_list(given: Any) -> Any:
    return given if isinstance(given, list | tuple | set | None) else [given]


def _as_text(given: Any) -> Any:
    """Spell a number or a boolean from Python as it would be written in a YAML file."""
    return str(given).lower() if isinstance(given, bool | int | float) else given


def _check_signed_duration(text: str) -> str:
    durations.signed_microseconds(text)
    return text


Name = Annotated[str, AfterValidator(check_name)]
Text = Annotated[str, BeforeValidator(_as_text)]
Duration = Annotated[Text, AfterValidator(durations.normalised)]
SignedDuration = Annotated[
    Text, AfterValidator(_check_signed_duration)
]  # It may be zero or negative.
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(gt=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Location = Annotated[str, BeforeValidator(absolute)]
OneOrMore = Annotated[tuple[ItemT, ...], Shorthand(_as_list)]
