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

from ehrscale.core.errors import SpecError, StoreError
from ehrscale.kernels.jit import Array
from ehrscale.models.in_memory import Arrays, InMemory, Prepared

_LEARNING_LIBRARIES = ("sklearn", "xgboost", "scipy")
_MODULES_OF_PARTS = ("sklearn.", "xgboost.core", "scipy.interpolate.", "scipy.sparse.")
_MODULES_THAT_RUN_OR_WRITE = ("sklearn.externals", "sklearn.utils.parallel", "sklearn.utils._test")
_SCORING_MODULES = ("sklearn.feature_selection.", "sklearn.metrics.")
_HARMLESS = {
    f"numpy.{name}"
    for name in ("dtype", "asarray", "clip", "nan_to_num", "max", "min", "mean", "median", "sum")
}


class Estimator(InMemory):
    """It is cloned, and gets dense rows that are imputed and scaled."""

    kind: Literal["estimator"] = "estimator"
    estimator: Any
    """Any scikit-learn estimator, from Python."""

    needs_dense = True

    @field_validator("estimator")
    @classmethod
    def _check_estimator(cls, given: Any) -> Any:
        if not (hasattr(given, "fit") and hasattr(given, "get_params")):
            raise ValueError("give a scikit-learn estimator. Only `run` in Python can pass one.")
        try:
            pickle.dumps(given)
        except (pickle.PicklingError, AttributeError, TypeError):
            raise ValueError(
                "it holds a lambda or a local function, which cannot be stored or sent to a "
                "worker. Use a scikit-learn class in its place."
            ) from None
        return given

    @field_serializer("estimator", when_used="json")
    def _identify(self, estimator: Any) -> dict[str, str]:
        import joblib

        return {"class": type(estimator).__qualname__, "hash": joblib.hash(estimator)}

    def fit(self, data: Prepared, share: int) -> Arrays:
        import skops.io
        from sklearn.base import clone

        model = clone(self.estimator)
        if not (data.is_regression or hasattr(model, "predict_proba")):
            raise SpecError(
                "model: it has no predict_proba. Give a classifier, wrapped in "
                "CalibratedClassifierCV if need be."
            )
        unseeded = [
            k for k, v in model.get_params().items() if k.endswith("random_state") and v is None
        ]
        model.set_params(**dict.fromkeys(unseeded, self.seed))
        model.fit(data.rows, data.labels if data.is_regression else data.labels.astype(int))
        content = skops.io.dumps(model)
        _loaded(content)  # Better to fail now than when it is needed.
        return {"skops": np.frombuffer(content, np.uint8)}

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        model, dense = _loaded(arrays["skops"].tobytes()), rows.toarray()
        if arrays["_label_type"] == "number":
            return np.reshape(model.predict(dense), (-1, 1))
        return np.asarray(model.predict_proba(dense))


@lru_cache(maxsize=2)
def _loaded(content: bytes) -> Any:
    import skops.io

    types = skops.io.get_untrusted_types(data=content)
    for name in (name for name in types if not _is_trusted(name)):
        raise StoreError(
            f"The model holds a {name}, which could run any code: it is neither a class of "
            "scikit-learn nor an estimator that this process has imported. Import its module "
            "first, or use another estimator."
        )
    return skops.io.loads(content, trusted=types)


def _is_trusted(name: str) -> bool:
    """A stored model can call whatever it names, and NumPy has functions that run any code."""
    from sklearn.base import BaseEstimator

    module, _, leaf = name.rpartition(".")
    if name in _HARMLESS:
        return True
    if module.partition(".")[0] in _LEARNING_LIBRARIES and "__" not in module:
        with suppress(ImportError):
            import_module(module)
    found = getattr(sys.modules.get(module), leaf, None)
    home = str(getattr(found, "__module__", ""))  # A library's module also holds what it imports.
    if not isinstance(found, type):
        return home.startswith(_SCORING_MODULES)
    return issubclass(found, BaseEstimator) or (
        home.startswith(_MODULES_OF_PARTS) and not home.startswith(_MODULES_THAT_RUN_OR_WRITE)
    )
