"""Users' own modules, whose families, learners, cohorts and sources a pipeline can then name."""

import importlib.util
import itertools
import sys
import traceback
from pathlib import Path

import xxhash

from ehrscale.core.errors import EhrscaleError, SpecError
from ehrscale.core.locations import cause_of
from ehrscale.core.source_code import PLUGIN_SOURCES, code_fingerprint

# By module name, a number that rises with each load. The latest plugin's kinds take precedence.
LOAD_ORDER: dict[str, int] = {}
_load_numbers = itertools.count(1)
# By module name, the fingerprint of the user's code when the plugin was last loaded.
_fingerprints: dict[str, str] = {}


def load_plugin(plugin: str | Path) -> str:
    """Run a plugin, so that pipelines and stored versions can use the kinds that it defines.

    A store holds no code. So load a version's plugins before you score with it or report on it.
    If two plugins define the same kind, the one that was loaded last is used.

    Args:
        plugin: The path of a `.py` file, or the name of an installed module.

    Returns:
        The module's name in `sys.modules`.

    Raises:
        SpecError: If it cannot be read, or raises an error as it runs.
    """
    name = str(plugin)
    try:
        if name.endswith(".py"):
            path = Path(plugin).expanduser().absolute()
            source = path.read_bytes()
            # The name holds a hash of the source, so that an edit makes a new module.
            name = f"ehrscale_plugin_{xxhash.xxh3_64_hexdigest(source)}"
            _run_as_module(name, source, path)
        else:
            importlib.import_module(name)
    except EhrscaleError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        module_frames = [frame for frame in frames if frame.name == "<module>"]
        line = f", line {module_frames[0].lineno}" if module_frames else ""
        raise SpecError(
            f"Cannot load the plugin {plugin}{line}: {type(error).__name__}: {cause_of(error)}. "
            "Give a .py file or an installed module that imports without error."
        ) from error
    # Fingerprint the files that it imports now, while they still hold the code that was run.
    _fingerprints[name] = code_fingerprint(name, with_built_in=False)
    LOAD_ORDER[name] = next(_load_numbers)
    return name


def _run_as_module(name: str, source: bytes, path: Path) -> None:
    # After a module that it imports is reloaded, it must take that module's names again.
    has_run = name in PLUGIN_SOURCES
    if has_run and _fingerprints[name] == code_fingerprint(name, with_built_in=False):
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    # Run the very bytes that were hashed. Cached bytecode can miss an edit made within a second.
    exec(compile(source, path, "exec"), vars(module))
    PLUGIN_SOURCES[name] = source
