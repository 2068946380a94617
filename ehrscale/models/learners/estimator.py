"""Any scikit-learn estimator, passed in from Python and stored by skops, which runs no pickle."""

import pickle
import sys
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from typing import Any, Literal

import numpy as np
from pydantic import field_serializer, field_validator
from scipy.sparse import csr_matrix
lazy import cloudpickle
lazy import joblib
lazy import skops.io
lazy from sklearn.base import BaseEstimator, clone

from ehrscale.core.errors import SpecError, StoreError
from ehrscale.core.fingerprints import fingerprint
from ehrscale.core.source_code import code_fingerprint, has_source
from ehrscale.kernels.jit import Array
from ehrscale.models.archive import Arrays
from ehrscale.models.in_memory import InMemory, Prepared, stored_target
from ehrscale.models.learners.estimator_migration import migrate_estimator

# A stored estimator names classes and functions, and can call any of them. These say which are
# trusted. Only these libraries' modules are imported on its word:
_LEARNING_LIBRARIES = ("sklearn", "xgboost", "scipy")
# Classes that estimators are built from, such as trees and splines:
_MODULES_OF_PARTS = ("sklearn.", "xgboost.core", "scipy.interpolate.", "scipy.sparse.")
_MODULES_THAT_RUN_OR_WRITE = ("sklearn.externals", "sklearn.utils.parallel", "sklearn.utils._test")
# Functions that estimators take as settings:
_SCORING_MODULES = ("sklearn.feature_selection.", "sklearn.metrics.")
_HARMLESS = {
    f"numpy.{name}"
    for name in ("dtype", "asarray", "clip", "nan_to_num", "max", "min", "mean", "median", "sum")
}


class Estimator(InMemory):
    """Your own scikit-learn estimator, from Python. It is cloned, and gets dense rows that are
    imputed and scaled."""

    kind: Literal["estimator"] = "estimator"
    estimator: Any
    """An unfitted scikit-learn estimator or pipeline. A classifier needs `predict_proba`. It can be
    given only in Python, and not in a pipeline file."""

    needs_dense = True

    @field_validator("estimator")
    @classmethod
    def _check_estimator(cls, given: Any) -> Any:
        if not (hasattr(given, "fit") and hasattr(given, "get_params")):
            raise ValueError("give a scikit-learn estimator. Only `run` in Python can pass one.")
        try:
            pickle.dumps(given)
        except pickle.PicklingError, AttributeError, TypeError:
            raise ValueError(
                "it holds a lambda or a local function, which cannot be stored or sent to a "
                "worker. Use a scikit-learn class in its place."
            ) from None
        return given

    @field_serializer("estimator", when_used="json")
    def _identify(self, estimator: Any) -> dict[str, str]:
        """What stands for the estimator in manifests and reuse keys."""
        identity = {"class": type(estimator).__qualname__, "hash": joblib.hash(estimator)}
        # That hash covers the settings, and only the names of classes.
        if own_classes := _users_classes(estimator):
            identity["code"] = fingerprint([_code_of_class(kind) for kind in own_classes])
        return identity

    @property
    def runs_users_code(self) -> bool:
        return bool(_users_classes(self.estimator))

    def fit(self, data: Prepared, share: int) -> Arrays:
        model = clone(self.estimator)
        if not (data.is_regression or hasattr(model, "predict_proba")):
            raise SpecError(
                "model: it has no predict_proba. Give a classifier, wrapped in "
                "CalibratedClassifierCV if need be."
            )
        unseeded = [
            name
            for name, value in model.get_params().items()
            if name.endswith("random_state") and value is None
        ]
        model.set_params(**dict.fromkeys(unseeded, self.seed))
        model.fit(data.rows, data.labels if data.is_regression else data.labels.astype(int))
        content = skops.io.dumps(model)
        _load_estimator(content)  # A model that cannot be loaded is refused before it is stored.
        return {"skops": np.frombuffer(content, np.uint8)}

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        model = _load_estimator(arrays["skops"].tobytes())
        if stored_target(arrays).is_categorical:
            return np.asarray(model.predict_proba(rows.toarray()))
        return np.reshape(model.predict(rows.toarray()), (-1, 1))


def _users_classes(estimator: Any) -> list[type]:
    """The classes, of an estimator and those inside it, whose library is in no reuse key."""
    parts = [estimator, *estimator.get_params().values()]
    kinds = [type(part) for part in parts if hasattr(part, "get_params")]
    return [kind for kind in kinds if kind.__module__.partition(".")[0] not in _LEARNING_LIBRARIES]


def _code_of_class(kind: type) -> str:
    if has_source(kind.__module__):
        return code_fingerprint(kind.__module__, with_built_in=False)
    # A class that was typed into a notebook is pickled with its methods' code.
    return str(joblib.hash(cloudpickle.dumps(kind)))


@lru_cache(maxsize=2)
def _load_estimator(content: bytes) -> Any:
    content = migrate_estimator(content)
    types = skops.io.get_untrusted_types(data=content)
    for name in types:
        if not _is_trusted(name):
            raise StoreError(
                f"The model holds a {name}, which could run any code: it is neither a class of "
                "scikit-learn nor an estimator that this process has imported. Import its module "
                "first, or use another estimator."
            )
    return skops.io.loads(content, trusted=types)


def _is_trusted(name: str) -> bool:
    """No library is trusted whole: even NumPy has functions that run any code."""
    module, _, leaf = name.rpartition(".")
    if name in _HARMLESS:
        return True
    if module.partition(".")[0] in _LEARNING_LIBRARIES and "__" not in module:
        with suppress(ImportError):
            import_module(module)
    named = getattr(sys.modules.get(module), leaf, None)
    # A module also holds what it imports, so what counts is where the object was defined.
    home = str(getattr(named, "__module__", ""))
    if not isinstance(named, type):
        return home.startswith(_SCORING_MODULES)
    if issubclass(named, BaseEstimator):
        return True
    return home.startswith(_MODULES_OF_PARTS) and not home.startswith(_MODULES_THAT_RUN_OR_WRITE)
