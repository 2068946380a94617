"""The API reference, made from signatures and docstrings."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ehrscale
from ehrscale import features, models
from ehrscale.core import errors
from ehrscale.core.spec import Spec, is_built_in
from ehrscale.features.panels import Panel, ReportedBlock
from ehrscale.kernels.series import Series
from ehrscale.manual.docstrings import as_markdown
from ehrscale.query.arrays import ArrayBatch, BinnedArrays
from ehrscale.query.diff import Difference
from ehrscale.query.events import EventSet
from ehrscale.query.features import FeatureSet
from ehrscale.query.model import Model
from ehrscale.store.jobs import Job, JobStatus
from ehrscale.store.matrix import FeatureBatch
from ehrscale.store.upkeep import GcResult, VerifyResult
from ehrscale.studies.results import StudyResults
from ehrscale.studies.significance import Tests


@dataclass(frozen=True)
class _ClassEntry:
    """How much of a class the page shows. A name that the class lacks is an error.

    Attributes:
        kind: The class.
        has_constructor: Whether users call the class themselves, and so need its parameters.
        only: The methods and properties to show. None means all that are public.
        without: Public ones that are meant only for ehrscale's own use.
    """

    kind: type
    has_constructor: bool = False
    only: Sequence[str] | None = None
    without: Sequence[str] = ()


@dataclass(frozen=True)
class _Chapter:
    title: str
    introduction: str
    entries: Sequence[_ClassEntry | Callable[..., Any]]


_INTRODUCTION = """# Python API

`make docs` generates this page from signatures and docstrings. The examples \
assume `import ehrscale`, `import polars as pl`, and the store that `ehrscale demo` makes.

In the types, `PathLike` is text or a path object, `Moment` is a date, a datetime or text such as \
`"2024-03-01 08:30"`, `Array` is a NumPy array, and the `Summary` of a version is a plain dict."""

_CHAPTERS = (
    _Chapter(
        "Running",
        "`ehrscale.DEMO` is the path of the pipeline that `ehrscale demo` runs.",
        [
            ehrscale.run,
            _ClassEntry(ehrscale.Result),
            ehrscale.init,
            ehrscale.load_plugin,
        ],
    ),
    _Chapter(
        "The store",
        "[The store](store.md) explains versions, reuse and erasing a patient.",
        [
            _ClassEntry(ehrscale.Store, has_constructor=True),
            _ClassEntry(Difference),
            _ClassEntry(VerifyResult),
            _ClassEntry(GcResult),
        ],
    ),
    _Chapter(
        "Events and features",
        "[Queries](queries.md) shows these at work.",
        [
            _ClassEntry(EventSet),
            _ClassEntry(FeatureSet, without=["of", "at_least_one_batch"]),
            _ClassEntry(FeatureBatch),
            _ClassEntry(BinnedArrays),
            _ClassEntry(ArrayBatch),
        ],
    ),
    _Chapter(
        "Models",
        "[Models](models.md) explains training, and [New data](new-data.md) explains scoring.",
        [_ClassEntry(Model)],
    ),
    _Chapter(
        "Studies",
        "[Studies](studies.md) explains the grid, the folds and the tests.",
        [
            ehrscale.compare,
            _ClassEntry(StudyResults, only=["table", "folds", "predictions", "tests", "summary"]),
            _ClassEntry(Tests),
            _ClassEntry(ehrscale.FeatureTransformer, has_constructor=True),
        ],
    ),
    _Chapter(
        "Jobs",
        "[Clusters](clusters.md) explains how to start one, and what becomes of a job.",
        [
            ehrscale.submit,
            _ClassEntry(Job, only=["status", "follow", "wait", "cancel"]),
            _ClassEntry(JobStatus, only=["is_over"]),
        ],
    ),
    _Chapter(
        "Errors",
        "`ehrscale.EhrscaleError` catches them all. Its subclasses are in `ehrscale.core.errors`.",
        [
            _ClassEntry(errors.EhrscaleError),
            _ClassEntry(errors.SpecError),
            _ClassEntry(errors.DataError),
            _ClassEntry(errors.StoreError),
            _ClassEntry(errors.ClusterError),
        ],
    ),
    _Chapter(
        "Plugins",
        "[Adding a family](own-family.md) has two whole examples. Import what a family is made of "
        "from `ehrscale.features`, and `Panel` from `ehrscale.features.panels`. `State` is a "
        "mapping of names to Polars tables. `Window` is the type of an option that takes a "
        "duration, `all` or `stay`. To add to a report, give a family a method `panels(block)`, "
        "which takes a `ReportedBlock` and yields each `Panel`. A method `in_words(column)` "
        "takes a row of the table of columns, and gives the phrase that a report shows for it.",
        [
            _ClassEntry(
                features.Family,
                only=[
                    "measures",
                    "window_names",
                    "extract",
                    "fit",
                    "needs_labels",
                ],
            ),
            _ClassEntry(features.OfSeries, only=["series"]),
            _ClassEntry(features.Measure, has_constructor=True),
            _ClassEntry(features.Cells),
            _ClassEntry(features.History, only=[]),
            _ClassEntry(Series),
            _ClassEntry(features.Training),
            _ClassEntry(features.Sample),
            _ClassEntry(ReportedBlock),
            _ClassEntry(Panel, has_constructor=True),
        ],
    ),
    _Chapter(
        "Learners",
        "[Models](models.md#a-learner-of-your-own) has an example. Import these from "
        "`ehrscale.models`.",
        [
            _ClassEntry(models.InMemory, only=["fit", "predict"]),
            _ClassEntry(models.Prepared),
            _ClassEntry(models.Streaming, only=["fit"]),
            _ClassEntry(models.TrainingData),
            _ClassEntry(models.Undersampling, only=[], has_constructor=True),
            _ClassEntry(models.FitCache),
            _ClassEntry(models.Learner, only=["train", "load", "save"]),
            _ClassEntry(models.Trainer),
            _ClassEntry(models.Trained, has_constructor=True),
            _ClassEntry(models.Predictor),
        ],
    ),
)


def api_page() -> str:
    """Write the API reference.

    Returns:
        The Markdown of `docs/api.md`.
    """
    blocks = [_INTRODUCTION, _contents()]
    for chapter in _CHAPTERS:
        blocks += [f"## {chapter.title}", chapter.introduction]
        for entry in chapter.entries:
            if isinstance(entry, _ClassEntry):
                blocks += _class_section(entry)
            else:
                blocks += [f"### {entry.__name__}", *_function(entry, f"ehrscale.{entry.__name__}")]
    return "\n\n".join([*blocks, *_specs_chapter()]) + "\n"


def _contents() -> str:
    rows = ["| Chapter | Names |", "|---|---|"]
    for chapter in _CHAPTERS:
        names = [
            entry.kind.__name__ if isinstance(entry, _ClassEntry) else entry.__name__
            for entry in chapter.entries
        ]
        links = ", ".join(_link(name) for name in names)
        rows.append(f"| {chapter.title} | {links} |")
    rows.append("| [Specs](#specs) | `Pipeline`, `Study` and their parts |")
    return "\n".join(rows)


def _specs_chapter() -> list[str]:
    exports = [getattr(ehrscale, name) for name in sorted(dir(ehrscale), key=str.lower)]
    specs = [export for export in exports if isinstance(export, type) and issubclass(export, Spec)]
    return [
        "## Specs",
        "A pipeline can be built in Python from these classes, which `ehrscale` exports. Their "
        "keyword arguments are the keys of a pipeline file, which [Options](options.md) lists.",
        ", ".join(_link(spec.__name__, "options.md") for spec in specs),
    ]


def _link(name: str, page: str = "") -> str:
    return f"[`{name}`]({page}#{name.lower()})"


def _class_section(entry: _ClassEntry) -> list[str]:
    kind = entry.kind
    blocks = [f"### {kind.__name__}"]
    types = _types_as_written(kind)
    if entry.has_constructor:
        blocks.append(_code(f"{kind.__name__}({_parameters(kind)})"))
    hidden_sections = [] if entry.has_constructor else ["Args"]
    # `inspect.getdoc` would fall back on the docstring of a library's base class.
    blocks += as_markdown(inspect.cleandoc(kind.__doc__ or ""), types, without=hidden_sections)
    for name in _member_names(entry):
        member = getattr(kind, name)
        blocks.append(f"#### {kind.__name__}.{name}")
        if isinstance(member, property | cached_property):
            blocks += _property(member, name)
        else:
            blocks += _function(member, name)
    return blocks


def _member_names(entry: _ClassEntry) -> Sequence[str]:
    """Unless they are listed, in the order of the source, with inherited ones last."""
    if entry.only is not None:
        return entry.only
    names = [
        name
        for base in _built_in_bases(entry.kind)
        for name, member in vars(base).items()
        if not name.startswith("_") and _is_method_or_property(member)
    ]
    names = list(dict.fromkeys(names))
    for name in entry.without:
        names.remove(name)
    return names


def _is_method_or_property(member: Any) -> bool:
    if isinstance(member, property | cached_property | classmethod):
        return True
    # scikit-learn adds methods of its own to an estimator's class.
    return inspect.isfunction(member) and member.__module__.startswith("ehrscale.")


def _built_in_bases(kind: type) -> list[type]:
    """The class and those of its bases that are not a library's."""
    return [base for base in kind.__mro__ if is_built_in(base)]


def _function(function: Callable[..., Any], name: str) -> list[str]:
    types = _types_as_written(function)
    signature = f"{name}({_parameters(function)})"
    if types["return"] != "None":
        signature += f" -> {types['return']}"
    return [_code(signature), *as_markdown(inspect.getdoc(function) or "", types)]


def _property(member: property | cached_property[Any], name: str) -> list[str]:
    getter = member.fget if isinstance(member, property) else member.func
    signature = f"{name}: {_types_as_written(getter)['return']}"
    return [_code(signature), *as_markdown(inspect.getdoc(getter) or "", {})]


def _parameters(function: Callable[..., Any]) -> str:
    """Their names and defaults. Their types are shown beside their descriptions."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))[1:-1]


def _code(signature: str) -> str:
    lines = textwrap.wrap(signature, 96, subsequent_indent="    ")
    return "\n".join(["```py", *lines, "```"])


def _types_as_written(subject: Any) -> dict[str, str]:
    """The annotations of a function, or of a class's fields and constructor, by name.

    They are read from the source. At run time an alias such as `Array` has lost its name, and is
    printed differently by each release of Python and NumPy.
    """
    if isinstance(subject, type):
        types = {}
        for base in reversed(_built_in_bases(subject)):
            for node in _definition(base).body:
                if isinstance(node, ast.AnnAssign):
                    types[ast.unparse(node.target)] = _annotation(node.annotation)
                elif isinstance(node, ast.FunctionDef) and node.name == "__init__":
                    types |= _function_types(node)
        return types
    definition = _definition(subject)
    assert isinstance(definition, ast.FunctionDef)
    return _function_types(definition)


def _definition(subject: Any) -> ast.ClassDef | ast.FunctionDef:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(subject))).body
    assert isinstance(definition, ast.ClassDef | ast.FunctionDef)
    return definition


def _function_types(definition: ast.FunctionDef) -> dict[str, str]:
    annotations = {
        node.arg: node.annotation for node in ast.walk(definition.args) if isinstance(node, ast.arg)
    }
    annotations["return"] = definition.returns
    return {name: _annotation(node) for name, node in annotations.items() if node}


def _annotation(node: ast.expr) -> str:
    is_quoted = isinstance(node, ast.Constant) and isinstance(node.value, str)
    return str(ast.literal_eval(node)) if is_quoted else ast.unparse(node)
