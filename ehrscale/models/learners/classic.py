"""Logistic regression, SVM, naive Bayes, nearest neighbours and a perceptron network."""

import warnings
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_matrix
from scipy.special import expit, softmax

from ehrscale.core.errors import SpecError
from ehrscale.core.spec import Count, OneOrMore
from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import Method
from ehrscale.models.in_memory import Arrays, InMemory, Prepared, sparse_arrays, sparse_from
from ehrscale.models.spec import CLASSES, Positive, Range, Size

_GRID = np.linspace(-6, 6, 121)  # Prepared values lie within it.
_MOST_ROWS_FOR_PAIRS = 100_000
_ROWS_AT_ONCE = 512


class Logistic(InMemory):
    """Penalised logistic regression."""

    kind: Literal["logistic"] = "logistic"
    c: Positive | None = None
    """The inverse of the penalty. By default, 10 over the number of columns."""
    l1_ratio: Annotated[float, Field(ge=0, le=1)] = 0
    """From ridge (0) to lasso (1)."""

    label_types = CLASSES
    search_space = {"c": Range(low=1e-4, high=10.0, log=True)}

    def fit(self, data: Prepared, share: int) -> Arrays:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(
            C=self.c or min(10 / data.rows.shape[1], 1) ** (0.5 if self.l1_ratio else 1),
            l1_ratio=self.l1_ratio,
            solver="saga" if self.l1_ratio else "lbfgs",
            max_iter=500,
            random_state=self.seed,
        )
        _fit_quietly(model, data.rows, data.labels)
        return {"weights": model.coef_, "bias": model.intercept_}

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        return _risks(rows @ arrays["weights"].T + arrays["bias"])


class Svm(InMemory):
    """One machine for each class against the rest. Its margins become risks by calibration."""

    kind: Literal["svm"] = "svm"
    kernel: Literal["rbf", "linear"] = "rbf"
    """`rbf` or `linear`."""
    c: Positive | None = None
    """The inverse of the penalty. By default 1, or for `linear` 1 over the number of columns."""
    calibrate: Method | None = "sigmoid"

    label_types = CLASSES
    search_space = {"c": Range(low=1e-4, high=100.0, log=True)}

    def check(self, size: Size, memory: int) -> None:
        super().check(size, memory)
        if self.kernel == "rbf":
            _refuse_too_many_pairs(self.kind, size, "Set `kernel: linear`")

    def fit(self, data: Prepared, share: int) -> Arrays:
        from sklearn.svm import SVC, LinearSVC

        width = data.rows.shape[1]
        if self.kernel == "linear":
            model = LinearSVC(C=self.c or 1 / width, random_state=self.seed)
            _fit_quietly(model, data.rows, data.labels)
            return {"weights": model.coef_, "bias": model.intercept_}
        gamma = len(data.labels) / max(csr_matrix(data.rows).power(2).sum(dtype=np.float64), 1)
        classes = range(len(data.target.classes)) if len(data.target.classes) > 2 else [1]
        weights, bias = np.zeros((len(classes), len(data.labels))), np.zeros(len(classes))
        for place, own in enumerate(classes):
            model = SVC(C=self.c or 1, gamma=gamma).fit(data.rows, data.labels == own)
            weights[place, model.support_] = csr_matrix(model.dual_coef_).toarray()
            bias[place] = model.intercept_[0]
        used = np.flatnonzero(weights.any(axis=0))
        support = sparse_arrays("support", data.rows[used])
        return {"weights": weights[:, used], "bias": bias, "gamma": np.array([gamma]), **support}

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        from sklearn.metrics.pairwise import rbf_kernel

        if "gamma" not in arrays:
            return Logistic.predict(arrays, rows)
        support = sparse_from("support", arrays, rows.shape[1]).astype(np.float64)
        kernels = (rbf_kernel(some, support, arrays["gamma"][0]) for some in _chunks(rows))
        return np.concatenate([Logistic.predict(arrays, kernel) for kernel in kernels])


class NaiveBayes(InMemory):
    """Each column's density in each class, as if columns were independent."""

    kind: Literal["naive_bayes"] = "naive_bayes"
    density: Literal["gaussian", "kernel"] = "gaussian"
    """`gaussian` or `kernel`."""
    smoothing: Positive = 0.05
    """Added to each variance, which is about 1."""

    label_types = CLASSES
    needs_dense = True
    search_space = {"smoothing": Range(low=1e-3, high=2.0, log=True)}

    def fit(self, data: Prepared, share: int) -> Arrays:
        from sklearn.naive_bayes import GaussianNB

        model = GaussianNB(var_smoothing=0).fit(data.rows, data.labels)
        found = {"prior": np.log(model.class_prior_), "mean": model.theta_}
        if self.density == "gaussian":
            return found | {"variance": model.var_ + self.smoothing}
        tables = np.empty((*model.theta_.shape, len(_GRID)), np.float32)
        for own, size in enumerate(model.class_count_):
            places = _on_grid(data.rows[data.labels == own])
            # Silverman's width.
            widths = np.sqrt(1.12 * model.var_[own] * size**-0.4 + self.smoothing)
            for column, width in enumerate(widths):
                shares = np.bincount(places[:, column], minlength=len(_GRID)) / size
                bumps = np.exp(-0.5 * ((_GRID[:, None] - _GRID[shares > 0]) / width) ** 2) / width
                tables[own, column] = np.log(bumps @ shares[shares > 0] + 0.01 / size)
        return found | {"tables": tables}

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        def likelihoods(dense: Array) -> list[Array]:
            if "tables" in arrays:
                places = np.arange(dense.shape[1]), _on_grid(dense)
                return [table[places].sum(axis=1, dtype=np.float64) for table in arrays["tables"]]
            return [
                -0.5 * ((dense - mean) ** 2 / variance + np.log(variance)).sum(axis=1)
                for mean, variance in zip(arrays["mean"], arrays["variance"], strict=True)
            ]

        joint = (
            np.hstack([likelihoods(some.toarray()) for some in _chunks(rows)]).T + arrays["prior"]
        )
        # Alike columns make it far too sure. Past these odds, float32 would lose the order.
        odds = joint - joint.max(axis=1, keepdims=True)
        return np.asarray(
            softmax(np.where(odds < -5, -5 - np.log(-4 - odds.clip(max=-5)), odds), axis=1)
        )


class NearestNeighbours(InMemory):
    """The stored model holds its training rows."""

    kind: Literal["nearest_neighbours"] = "nearest_neighbours"
    neighbours: Count = 25
    """How many vote."""

    search_space = {"neighbours": Range(low=3, high=200, log=True)}

    def check(self, size: Size, memory: int) -> None:
        super().check(size, memory)
        _refuse_too_many_pairs(self.kind, size, "Use another learner")

    def fit(self, data: Prepared, share: int) -> Arrays:
        votes = data.labels[:, None]
        if not data.is_regression:
            votes = votes == np.arange(data.labels.max() + 1)
        count = np.array([min(self.neighbours, len(votes))])
        return {"votes": votes, "neighbours": count, **sparse_arrays("rows", data.rows)}

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        from sklearn.neighbors import NearestNeighbors

        index = NearestNeighbors(n_neighbors=int(arrays["neighbours"][0]), algorithm="brute")
        index.fit(sparse_from("rows", arrays, rows.shape[1]))
        return np.asarray(
            arrays["votes"][index.kneighbors(rows, return_distance=False)].mean(axis=1)
        )


class Perceptron(InMemory):
    """A dense network, from scikit-learn."""

    kind: Literal["perceptron"] = "perceptron"
    layers: Annotated[OneOrMore[Count], Field(min_length=1)] = (64,)
    """The size of each hidden layer."""
    alpha: Positive = 1
    """The L2 penalty."""
    learning_rate: Positive = 1e-3
    """Adam's."""
    epochs: Count = 30
    """Passes over the training rows."""

    search_space = {
        "alpha": Range(low=1e-3, high=30.0, log=True),
        "epochs": Range(low=5, high=100, log=True),
    }

    def fit(self, data: Prepared, share: int) -> Arrays:
        from sklearn.neural_network import MLPClassifier, MLPRegressor

        model = (MLPRegressor if data.is_regression else MLPClassifier)(
            hidden_layer_sizes=self.layers,
            alpha=self.alpha,
            learning_rate_init=self.learning_rate,
            batch_size=min(64, len(data.labels)),
            random_state=np.random.RandomState(self.seed),  # A number would reseed each epoch.
        )
        labels, found = data.labels, dict[str, Array]()
        if data.is_regression:
            found["range"] = np.array([labels.mean(), labels.std() or 1])
            labels = (labels - found["range"][0]) / found["range"][1]
        classes = {} if data.is_regression else {"classes": np.unique(labels)}
        for _ in range(self.epochs):
            model.partial_fit(data.rows, labels, **classes)
        for layer, (weights, bias) in enumerate(zip(model.coefs_, model.intercepts_, strict=True)):
            found |= {f"weights_{layer}": weights, f"bias_{layer}": bias}
        return found

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        out = rows @ arrays["weights_0"] + arrays["bias_0"]
        for layer in range(1, sum(name.startswith("bias") for name in arrays)):
            out = np.maximum(out, 0) @ arrays[f"weights_{layer}"] + arrays[f"bias_{layer}"]
        return arrays["range"][0] + arrays["range"][1] * out if "range" in arrays else _risks(out)


def _risks(margins: Array) -> Array:
    if margins.shape[1] == 1:
        return np.asarray(expit(np.hstack([-margins, margins])))
    return np.asarray(softmax(margins, axis=1))


def _fit_quietly(model: Any, rows: Any, labels: Array) -> None:
    """The limit on steps is a setting here, so reaching it is no news."""
    from sklearn.exceptions import ConvergenceWarning

    warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")
    model.fit(rows, labels)


def _chunks(rows: csr_matrix) -> list[csr_matrix]:
    return [rows[start : start + _ROWS_AT_ONCE] for start in range(0, rows.shape[0], _ROWS_AT_ONCE)]


def _on_grid(dense: Array) -> Array:
    return np.asarray(np.rint((dense - _GRID[0]) / (_GRID[1] - _GRID[0])), np.intp)


def _refuse_too_many_pairs(kind: str, size: Size, fix: str) -> None:
    if size.rows > _MOST_ROWS_FOR_PAIRS:
        raise SpecError(
            f"model: {kind} compares every pair of rows, which for {size.rows:,} training rows "
            f"would take hours. The limit is {_MOST_ROWS_FOR_PAIRS:,}. {fix}, or xgboost."
        )
