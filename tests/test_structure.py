"""What keeps the package readable. import-linter holds the layers, and these hold the rest."""

import ast
import importlib
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import grimp

from tests.support import REPOSITORY

MODULES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text(encoding="utf-8"))
    )
    for path in sorted((REPOSITORY / "ehrscale").rglob("*.py"))
    if path.stem != "__main__"
}


def test_no_circle_of_imports_joins_any_files():
    graph = grimp.build_graph("ehrscale", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_no_type_name_has_two_meanings():
    homes = defaultdict(list)
    for module, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
            elif isinstance(node, ast.Assign) and is_alias(ast.unparse(node.targets[0])):
                homes[ast.unparse(node.targets[0]).lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


def test_all_that_is_public_has_a_docstring_with_its_parameters_and_result():
    gaps = []
    for module, tree in MODULES.items():
        for name, node in [(module, tree), *public_definitions(module, tree)]:
            gaps += [f"{name} lacks {what}" for what in missing_from_docstring(module, node)]
    assert gaps == []


def public_definitions(module, tree):
    """Classes, functions and methods. A method that overrides another shares its docstring."""
    for node in filter(is_public, tree.body):
        yield f"{module}.{node.name}", node
        if isinstance(node, ast.ClassDef):
            bases = getattr(importlib.import_module(module), node.name).__mro__[1:]
            for method in filter(is_public, node.body):
                if not any(hasattr(base, method.name) for base in bases):
                    yield f"{module}.{node.name}.{method.name}", method


def is_alias(name):
    """Whether a name is in a type's letter case. A type variable ends in T, and may recur."""
    return re.fullmatch(r"_?([A-Z][a-z]+)+", name)


def is_public(node):
    return isinstance(node, ast.ClassDef | ast.FunctionDef) and not node.name.startswith("_")


def missing_from_docstring(module, node):
    decorators = " ".join(map(ast.unparse, getattr(node, "decorator_list", ())))
    if "overload" in decorators:
        return []
    text = ast.get_docstring(node)
    if not text:
        return ["a docstring"]
    # A command's docstring is its help, and its options describe themselves.
    is_command = module.startswith("ehrscale.cli") and "Args:" not in text
    if not isinstance(node, ast.FunctionDef) or "property" in decorators or is_command:
        return []
    parameters = [part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)]
    missing = [
        f"the parameter {name}"
        for name in parameters
        if name not in ("self", "cls") and not re.search(rf"^ +[\w*, ]*\b{name}\b.*:", text, re.M)
    ]
    has_result = ast.unparse(node.returns) not in ("None", "NoReturn", "Iterator[None]")
    if has_result and not re.search(r"^(Returns|Yields):", text, re.M):
        missing.append("its result")
    return missing
