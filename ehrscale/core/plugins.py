"""Users' own modules, whose families and learners a pipeline can then name."""

import importlib.util
import itertools
import sys
import traceback
from pathlib import Path

import xxhash

from ehrscale.core.errors import EhrscaleError, SpecError
from ehrscale.core.locations import cause_of
from ehrscale.core.source_code import PLUGIN_SOURCES, code_fingerprint

LOADED_AT: dict[str, int] = {}
_clock = itertools.count(1)


def load_plugin(plugin: str | Path) -> str:
    """Import a `.py` file or a module, and return its module name. Its kinds then come first."""
    name = str(plugin)
    try:
        if name.endswith(".py"):
            path = Path(plugin).expanduser().absolute()
            source = path.read_bytes()
            # The name holds a hash of the source, so that an edit makes a new module.
            name = f"ehrscale_plugin_{xxhash.xxh3_64_hexdigest(source)}"
            execute(name, source, path)
        else:
            importlib.import_module(name)
    except EhrscaleError:
        raise
    except Exception as error:
        own = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        line = f", line {own[0].lineno}" if own else ""
        raise SpecError(
            f"Cannot load the plugin {plugin}{line}: {type(error).__name__}: {cause_of(error)}. "
            "Give a .py file or an installed module that imports without error."
        ) from error
    code_fingerprint(name, with_built_in=False)  # This reads its imports before they can change.
    LOADED_AT[name] = next(_clock)
    return name


def execute(name: str, source: bytes, path: Path) -> None:
    if name in PLUGIN_SOURCES:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # From the bytes that were hashed: cached bytecode can miss an edit made within a second.
    exec(compile(source, path, "exec"), vars(module))
    PLUGIN_SOURCES[name] = source
