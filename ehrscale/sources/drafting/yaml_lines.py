"""Writing a draft's settings as lines of YAML, with comments."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ehrscale.core.yaml_text import dump_yaml


@dataclass(frozen=True)
class Commented:
    """A setting's value, with a remark for the end of its line."""

    value: Any
    comment: str


def setting_lines(settings: Mapping[str, Any], indent: str = "  ") -> list[str]:
    """Write settings, one on each line.

    Args:
        settings: By key, a plain value or a `Commented` one.
        indent: What each line starts with.

    Returns:
        Lines such as `  time: charttime`, in the order of the keys.
    """
    lines = []
    for key, setting in settings.items():
        if isinstance(setting, Commented):
            lines.append(f"{indent}{key}: {inline(setting.value)}    # {setting.comment}")
        else:
            lines.append(f"{indent}{key}: {inline(setting)}")
    return lines


def inline(value: Any) -> str:
    """Write a value on one line, so that no column's name can break out of a value or a comment.

    Args:
        value: Plain data, such as a name or a list of names.

    Returns:
        YAML, quoted where it needs to be.
    """
    if isinstance(value, Mapping):
        pairs = (f"{inline(key)}: {inline(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    items = value if isinstance(value, list) else [value]
    breaks_lines = re.search(r"[\x00-\x1f\x85\u2028\u2029]", "".join(map(str, items)))
    in_brackets = dump_yaml([value], inline=True, quoted=bool(breaks_lines)).strip()
    return in_brackets[1:-1]


def relative_path(path: str, folder: str) -> str:
    """Write a path as a pipeline file would.

    Args:
        path: An absolute path or a URL.
        folder: Where the pipeline is to lie.

    Returns:
        The path from that folder, or as it was if it is a URL or lies three or more folders up.
    """
    if "://" in path or "://" in folder:
        return path
    relative = os.path.relpath(path, folder)
    return path if relative.startswith("../../../") else relative
