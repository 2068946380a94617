"""Migrating estimators that were stored with older releases of scikit-learn and SciPy.

scikit-learn 1.10 gave trees categorical splits, and SciPy 1.18 put a spline inside a wrapper.
Neither loads what it wrote before. A skops file is a zip of arrays and of `schema.json`, which
describes every object. So those descriptions are brought up to date, in memory.
"""

import io
import json
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy from sklearn.tree._tree import NODE_DTYPE, TREE_LEAF

from ehrscale.kernels.jit import Array

# An object as `schema.json` describes it.
type _Description = dict[str, Any]
type _ArchiveFiles = dict[str, bytes]

_SCHEMA = "schema.json"
_OLD_TREE_ARGUMENTS = 3
_NUMERIC_SPLIT = 0
_NO_SPLIT = -1
_NOT_CATEGORICAL = -1
# A tree estimator that was fitted with no categorical feature has None for each of these.
_CATEGORICAL_ATTRIBUTES = (
    "categorical_features",
    "is_categorical_",
    "_categorical_encoder",
    "_categorical_counts",
    "_preprocessor",
)
_NONE = {"__class__": "str", "__module__": "builtins", "__loader__": "JsonNode", "content": "null"}


def migrate_estimator(content: bytes) -> bytes:
    """Bring the trees and splines in a skops file up to date.

    Args:
        content: The file.

    Returns:
        A file that gives the same predictions. It is the same file if nothing in it is old.
    """
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        schema = json.loads(archive.read(_SCHEMA))
        objects = list(_objects_in(schema))
        tree_estimators = list(filter(_has_old_tree, objects))
        splines = list(filter(_is_old_spline, objects))
        transformers = list(filter(_is_old_spline_transformer, objects))
        if not (tree_estimators or splines or transformers):
            return content
        files = {name: archive.read(name) for name in archive.namelist()}
    for estimator in tree_estimators:
        _migrate_tree(estimator, files)
    for spline in splines:
        _migrate_spline(spline, files)
    for transformer in transformers:
        _migrate_spline_transformer(transformer, files)
    files[_SCHEMA] = json.dumps(schema).encode()
    migrated = io.BytesIO()
    with zipfile.ZipFile(migrated, "w") as archive:
        for name, file in files.items():
            archive.writestr(name, file)
    return migrated.getvalue()


def _objects_in(value: Any) -> Iterator[_Description]:
    """The objects, at any depth, whose state is a dict of attributes."""
    if isinstance(value, dict):
        is_object = value.get("__loader__") == "ObjectNode"
        if is_object and value.get("content", {}).get("__loader__") == "DictNode":
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects_in(item)


def _has_old_tree(estimator: _Description) -> bool:
    tree = _attributes_of(estimator).get("tree_", {})
    if tree.get("__loader__") != "TreeNode":
        return False
    return len(tree["__reduce__"]["args"]["content"]) == _OLD_TREE_ARGUMENTS


def _migrate_tree(estimator: _Description, files: _ArchiveFiles) -> None:
    """Say that every feature and every split is numeric."""
    attributes = _attributes_of(estimator)
    _set_attributes(estimator, attributes | dict.fromkeys(_CATEGORICAL_ATTRIBUTES, _NONE))
    tree = attributes["tree_"]

    nodes_file = _attributes_of(tree)["nodes"]["file"]
    old_nodes = np.load(io.BytesIO(files[nodes_file]))
    nodes = np.zeros(len(old_nodes), NODE_DTYPE)
    for field in old_nodes.dtype.names:
        nodes[field] = old_nodes[field]
    nodes["split_kind"] = np.where(nodes["left_child"] == TREE_LEAF, _NO_SPLIT, _NUMERIC_SPLIT)
    _store_array(nodes, nodes_file, files)

    arguments = tree["__reduce__"]["args"]["content"]
    feature_count = int(arguments[0]["content"])
    categories = np.full(feature_count, _NOT_CATEGORICAL)
    arguments.append(_store_array(categories, f"categories_{feature_count}.npy", files))


def _is_old_spline(spline: _Description) -> bool:
    return bool(spline["__class__"] == "BSpline" and spline["__module__"].startswith("scipy."))


def _migrate_spline(spline: _Description, files: _ArchiveFiles) -> None:
    """A wrapper's state is the spline itself, and an empty array that names the array library."""
    old = _attributes_of(spline)
    inner = {
        "__class__": "_BSpline",
        "__module__": spline["__module__"],
        "__loader__": "ObjectNode",
    }
    # SciPy 1.17 began the names of the knots and the coefficients with an underscore.
    attributes = {name.lstrip("_"): old[name] for name in old if name != "_asarray"}
    _set_attributes(inner, attributes)
    state = [inner, _store_array(np.empty(0), "empty.npy", files)]
    spline["content"] = _built_in("tuple", "TupleNode") | {"content": state}


def _is_old_spline_transformer(transformer: _Description) -> bool:
    attributes = _attributes_of(transformer)
    return "bsplines_" in attributes and "_unique_knot_mask" not in attributes


def _migrate_spline_transformer(transformer: _Description, files: _ArchiveFiles) -> None:
    """It now skips the features that a mask marks as constant. It used to skip none."""
    attributes = _attributes_of(transformer)
    feature_count = len(attributes["bsplines_"]["content"])
    mask = _store_array(np.zeros(feature_count, bool), f"mask_{feature_count}.npy", files)
    _set_attributes(transformer, attributes | {"_unique_knot_mask": mask})


def _attributes_of(description: _Description) -> dict[str, _Description]:
    return dict(description["content"]["content"])


def _set_attributes(description: _Description, attributes: dict[str, _Description]) -> None:
    key_types = [_built_in("str", "TypeNode")] * len(attributes)
    description["content"] = _built_in("dict", "DictNode") | {
        "content": attributes,
        "key_types": _built_in("list", "ListNode") | {"content": key_types},
    }


def _built_in(kind: str, loader: str) -> _Description:
    return {"__class__": kind, "__module__": "builtins", "__loader__": loader}


def _store_array(array: Array, name: str, files: _ArchiveFiles) -> _Description:
    file = io.BytesIO()
    np.save(file, array)
    files[name] = file.getvalue()
    kind = {"__class__": "ndarray", "__module__": "numpy", "__loader__": "NdArrayNode"}
    return kind | {"type": "numpy", "file": name}
