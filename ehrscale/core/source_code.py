"""Fingerprints of the source code that a module runs, found by following its imports.

Reuse keys and numba's disk cache both go by these, so that neither serves what older code made.
"""

import importlib.util
import re
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import xxhash
lazy import psutil

PACKAGE = "ehrscale"
_THIS_PROCESS = uuid.uuid4().bytes
# The plugin files that have been run, by module name. They are never read from disk again.
PLUGIN_SOURCES: dict[str, bytes] = {}

# Parsing the package with `ast` takes longer than a small job does. A false match, as in a
# docstring, names no module or one more, and does no harm.
_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*(?:lazy[ \t]+)?(?:from[ \t]+(?P<package>[\w.]+)[ \t]+)?"
    r"import\b[ \t]*(?P<names>\([^)]*\)|[^;\n]*)",
    re.MULTILINE,
)
_NOT_A_NAME = re.compile(r"#.*|\sas\s+\w+")


@dataclass(frozen=True)
class _Module:
    digest: str
    imports: frozenset[str]  # Some of them name a function or a class, and no module.
    is_installed: bool


# A user's module is read once for each import or reload, since that is the code that runs.
_users_modules: dict[str, tuple[object, _Module | None]] = {}


def is_built_in_module(module: str) -> bool:
    """Say whether a module is part of ehrscale.

    Args:
        module: A module's full name.

    Returns:
        False for plugins and libraries.
    """
    return module.partition(".")[0] == PACKAGE


def has_source(module: str) -> bool:
    """Say whether a module's source can be read.

    Args:
        module: A module's full name.

    Returns:
        False for code that was typed into a notebook or a prompt.
    """
    return _read(module) is not None


def code_fingerprint(module: str, *, with_built_in: bool = True) -> str:
    """Fingerprint a module and all that it imports, at any depth.

    A library that a plugin imports counts by the named file alone. ehrscale's own libraries do
    not count, since keys have their versions.

    Args:
        module: A module's full name.
        with_built_in: Whether ehrscale's own modules count.

    Returns:
        A hash that is the same on any machine with the same files.
    """
    if is_built_in_module(module):
        return _built_in_fingerprint(module) if with_built_in else ""
    digests = []
    for name, source in _reachable(module).items():
        if not is_built_in_module(name):
            digests.append(source.digest)
        elif with_built_in:
            digests.append(_built_in_fingerprint(name))
    return _digest(" ".join(sorted(digests)).encode())


@cache
def imported_packages(module: str) -> frozenset[str]:
    """Name the packages that one of ehrscale's modules imports, at any depth.

    Args:
        module: A module's full name.

    Returns:
        Top-level names, such as `jax`. A plugin's module has none.
    """
    sources = _reachable(module).values() if is_built_in_module(module) else ()
    return frozenset(name.partition(".")[0] for source in sources for name in source.imports)


@cache
def _built_in_fingerprint(module: str) -> str:
    digests = sorted(source.digest for source in _reachable(module).values())
    return _digest(" ".join(digests).encode())


def _reachable(root: str) -> dict[str, _Module]:
    """The modules that a root imports. A walk from a plugin stops at libraries and at ehrscale."""
    reached: dict[str, _Module] = {}
    waiting = [root]
    while waiting:
        name = waiting.pop()
        if name in reached or (source := _read(name)) is None:
            continue
        reached[name] = source
        if is_built_in_module(root):
            waiting += filter(is_built_in_module, source.imports)
        elif not is_built_in_module(name):
            is_of_plugin = name.partition(".")[0] == root.partition(".")[0]
            if is_of_plugin or not source.is_installed:
                waiting += source.imports
    return reached


def _read(name: str) -> _Module | None:
    if is_built_in_module(name):
        return _read_built_in(name)
    if name.partition(".")[0] in sys.stdlib_module_names:
        return None
    loaded_as = getattr(sys.modules.get(name), "__spec__", None)
    if name not in _users_modules or _users_modules[name][0] is not loaded_as:
        _users_modules[name] = loaded_as, _parse(name)
    return _users_modules[name][1]


@cache
def _read_built_in(name: str) -> _Module | None:
    return _parse(name)


def _parse(name: str) -> _Module | None:
    if name in PLUGIN_SOURCES:
        path = None
        content = PLUGIN_SOURCES[name]
        package = ""
        is_installed = False
    elif path := _file_of(name):
        content = path.read_bytes()
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    else:
        return None
    imports = frozenset(_imports(content.decode(errors="replace"), package))
    if path and not is_installed and not is_built_in_module(name) and _is_newer_than_process(path):
        # Python may be running what the file held before. So no other process may take this
        # one's results for those of the file's code.
        content += _THIS_PROCESS
    return _Module(_digest(content), imports, is_installed)


def _is_newer_than_process(path: Path) -> bool:
    return bool(path.stat().st_mtime > psutil.Process().create_time())


def _file_of(name: str) -> Path | None:
    """Find a module's file without importing it, or the packages above it."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
        return Path(file) if file and Path(file).is_file() else None
    top, *below = name.split(".")
    if top in sys.modules:
        folders = getattr(sys.modules[top], "__path__", ())
    elif not top.isidentifier() or (spec := importlib.util.find_spec(top)) is None:
        return None
    elif not below:
        return Path(spec.origin) if spec.origin and spec.has_location else None
    else:
        folders = spec.submodule_search_locations or ()
    stems = [Path(folder, *below) for folder in folders]
    files = [file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py"))]
    return next(filter(Path.is_file, files), None)


def _imports(text: str, package: str) -> Iterator[str]:
    """The names that a module imports. Relative ones start from its `package`."""
    for statement in _IMPORT.finditer(text.replace("\r", "").replace("\\\n", " ")):
        names = re.findall(r"\w[\w.]*", _NOT_A_NAME.sub("", statement["names"]))
        origin = statement["package"]
        if origin is None:
            yield from names
            continue
        try:
            origin = importlib.util.resolve_name(origin, package)
        except ImportError:
            continue
        yield origin
        yield from (f"{origin}.{name}" for name in names)


def _digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)
