"""A plugin's fingerprint follows its imports, without running them."""

import os
import sys

import pytest

from ehrscale.core import source_code


@pytest.mark.parametrize(
    ("statement", "file", "is_followed"),
    [
        ("import lazy_helper", "lazy_helper.py", True),
        ("from lazy_package import helper", "lazy_package/helper.py", True),
        ("from . import lazy_helper", "lazy_helper.py", False),  # It is in no package.
    ],
)
def test_an_edit_to_what_is_imported_only_later(project, monkeypatch, statement, file, is_followed):
    plugin = project.write("lazy_plugin.py", f"def later():\n    {statement}\n")
    monkeypatch.syspath_prepend(project.folder)
    fingerprints = []
    for content in ("SCALE = 1", "SCALE = 1", "SCALE = 2"):
        for path in (plugin, project.write(file, content)):
            os.utime(path, (0, 0))
        monkeypatch.setattr(source_code, "_users_modules", {})  # As in a new process.
        fingerprints.append(source_code.code_fingerprint("lazy_plugin"))
    first, same, edited = fingerprints
    assert same == first
    assert (edited != first) == is_followed
    assert not {"lazy_plugin", "lazy_helper", "lazy_package"} & sys.modules.keys()
