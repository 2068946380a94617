"""Reuse keys. A stored result is used again only under the key of the step that made it.

A key covers all that could change the result:

- the source of the step, and of each spec among its inputs, with all that those import;
- the versions of the libraries that compute;
- each spec's settings, and which of them the user gave;
- the content of each part and table that the step reads, and never a part's file name.

Only the libraries are listed by hand, so a step only has to pass in what it reads.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import metadata
from typing import Any

import xxhash
lazy import polars as pl

from ehrscale.core.errors import SpecError
from ehrscale.core.fingerprints import fingerprint
from ehrscale.core.source_code import (
    code_fingerprint,
    has_source,
    imported_packages,
    is_built_in_module,
)
from ehrscale.core.spec import Spec
from ehrscale.store.records import Record, content_of

_LIBRARIES = (
    "ehrscale",
    "dask",
    "distributed",
    "numba",
    "numpy",
    "polars",
    "pyarrow",
    "scikit-learn",
    "scipy",
    "xgboost",
    "xgboost-cpu",
)
# These count only for the code that imports them, so that colleagues with and without an extra
# still share most results. The keys are the names that are imported.
LIBRARIES_OF_SOME_STEPS = {
    "charset_normalizer": "charset-normalizer",
    "deltalake": "deltalake",
    "flax": "flax",
    "jax": "jax",
    "openpyxl": "openpyxl",
    "optax": "optax",
    "optuna": "optuna",
    "python_calamine": "python-calamine",
    "skops": "skops",
    "statsmodels": "statsmodels",
}


def reuse_key(step: Any, *inputs: Any) -> str:
    """Make the key under which a step's result is recorded.

    Args:
        step: The function or class that does the work. It stands for its module's code.
        inputs: All that it reads: specs, records, parts, tables, classes, dataclasses, and
            plain data, also in lists and mappings.

    Returns:
        A hash that is the same in every process.

    Raises:
        SpecError: If one of the classes has no source file.

    Example:
        `receipts.once(reuse_key(train, learner, cohort.parts), ModelRecord, compute)`
    """
    code = step.__qualname__, _code_of(step.__module__)
    return fingerprint(code, list(library_versions().values()), _describe(inputs))


def plugin_key(kind: type) -> str:
    """Fingerprint the user's own code behind a class, and none of ehrscale's.

    Args:
        kind: A class from a plugin.

    Returns:
        A hash that an upgrade of ehrscale leaves as it is.
    """
    return fingerprint([code_fingerprint(name, with_built_in=False) for name in _modules(kind)])


@cache
def library_versions() -> dict[str, str]:
    """Look up the libraries whose versions can change a result.

    Returns:
        The version of each that is installed, by name.
    """
    return {name: version for name in _LIBRARIES if (version := _version_of(name))}


def versions_for_some_steps() -> dict[str, str]:
    """Look up the libraries that only some steps use, such as JAX.

    Returns:
        The version of each that is installed, by name.
    """
    names = LIBRARIES_OF_SOME_STEPS.values()
    return {name: version for name in names if (version := _version_of(name))}


@cache
def _version_of(library: str) -> str | None:
    distribution = next(iter(metadata.distributions(name=library)), None)
    return distribution.version if distribution else None


def _code_of(module: str) -> tuple[str, list[str | None]]:
    """A fingerprint of a module's source, and the versions of the further libraries it imports."""
    imported = sorted(imported_packages(module) & LIBRARIES_OF_SOME_STEPS.keys())
    versions = [_version_of(LIBRARIES_OF_SOME_STEPS[name]) for name in imported]
    return code_fingerprint(module), versions


def _describe(value: Any) -> Any:
    """An input as plain data."""
    if isinstance(value, Spec):
        return value.model_dump(mode="json"), list(_kinds_in(value))
    if isinstance(value, Record):
        return content_of(value)
    if isinstance(value, type):
        # A plugin's class also uses the libraries of the built-in classes that it extends.
        bases = [base.__module__ for base in value.__mro__ if is_built_in_module(base.__module__)]
        return value.__qualname__, [_code_of(name) for name in (*_modules(value), *bases)]
    if isinstance(value, pl.DataFrame):
        cells = value.select(pl.all().to_physical()).write_csv()
        return str(value.schema), xxhash.xxh3_128_hexdigest(cells.encode())
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return _describe([type(value), *fields])
    if isinstance(value, Mapping):
        return [_describe(item) for item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, list | tuple):
        return [_describe(item) for item in value]
    return value


def _kinds_in(value: Any) -> Iterator[Any]:
    """The code of each spec at any depth, and the keys that it was given.

    A default may differ from the same value given outright. Tuning varies only the former.
    """
    if isinstance(value, Spec):
        yield _describe(type(value)), sorted(value.model_fields_set)
        yield from _kinds_in([setting for _, setting in value])
    elif isinstance(value, Mapping):
        yield list(value)  # A dump loses their order when it is hashed.
        yield from _kinds_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _kinds_in(item)


def _modules(kind: type) -> list[str]:
    """A class's module, and those that a plugin loads with no import statement."""
    if not has_source(kind.__module__):
        raise SpecError(
            f"The class {kind.__name__} has no source file, so a change to it could go unnoticed "
            "and stale results be reused. Move it to a .py file, and list that under `plugins`."
        )
    return [kind.__module__, *getattr(kind, "depends_on", ())]
