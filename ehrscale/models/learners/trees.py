"""scikit-learn's decision tree and random forest."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_matrix

from ehrscale.core.spec import Count, Share
from ehrscale.kernels.jit import Array
from ehrscale.kernels.trees import Forest, find_leaves
from ehrscale.models.forests import shares_of
from ehrscale.models.in_memory import Arrays, InMemory, Prepared
from ehrscale.models.spec import Range


class TreeModel(InMemory):
    """A learner whose arrays are those of a `Forest`."""

    scaled = False

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        leaves = cls.leaves(arrays, rows)
        return np.column_stack([own[leaves].mean(axis=1) for own in arrays["value"].T])

    @classmethod
    def facts(cls, arrays: Arrays, rows: csr_matrix, labels: Array) -> dict[str, float]:
        """Diversity is how much less often the forest errs than its trees do."""
        if len(arrays["sizes"]) == 1 or arrays["_label_type"] != "boolean":
            return {}
        risks = arrays["value"][:, 1][cls.leaves(arrays, rows)]
        tree = float(((risks > 0.5) != labels[:, None]).mean())
        ensemble = float(((risks.mean(axis=1) > 0.5) != labels).mean())
        return {"tree_error": tree, "ensemble_error": ensemble, "diversity": tree - ensemble}

    @staticmethod
    def leaves(arrays: Arrays, rows: csr_matrix) -> Array:
        forest = Forest(*(arrays[name] for name in Forest._fields))
        return find_leaves(forest, rows.indptr, rows.indices, rows.data, rows.shape[1])


class Grown(TreeModel):
    """Trees that scikit-learn grows."""

    criterion: Literal["gini", "entropy"] = "gini"
    """`gini` or `entropy`."""
    max_depth: Count | None = None
    """Of a tree."""
    min_samples_leaf: Count = 1
    """The fewest rows in a leaf."""

    def settings(self, data: Prepared) -> dict[str, Any]:
        criterion = {} if data.is_regression else {"criterion": self.criterion}
        return {"max_depth": self.max_depth, "min_samples_leaf": self.min_samples_leaf, **criterion}


class DecisionTree(Grown):
    """One tree."""

    kind: Literal["decision_tree"] = "decision_tree"
    max_depth: Count | None = 6
    min_samples_leaf: Count = 20

    search_space = {
        "max_depth": Range(low=2, high=12),
        "min_samples_leaf": Range(low=2, high=200, log=True),
    }

    def fit(self, data: Prepared, share: int) -> Arrays:
        from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

        kind = DecisionTreeRegressor if data.is_regression else DecisionTreeClassifier
        tree = kind(random_state=self.seed, **self.settings(data)).fit(data.rows, data.labels)
        return _as_arrays([tree])


class RandomForest(Grown):
    """Its trees are grown in shares of a fixed size, so any number of workers gives the same."""

    kind: Literal["random_forest"] = "random_forest"
    trees: Annotated[int, Field(ge=1, le=100_000)] = 300
    """How many."""
    max_features: Literal["sqrt"] | Share = "sqrt"
    """The columns that a split tries: `sqrt`, or a share."""
    cuts: Literal["best", "random"] = "best"
    """With `random`, it tries one cut of each: these are extremely randomised trees."""

    search_space = {
        "min_samples_leaf": Range(low=1, high=50, log=True),
        "max_features": Range(low=0.005, high=0.3, log=True),
    }

    @property
    def shares(self) -> int:
        return len(shares_of(self.trees))

    def fit(self, data: Prepared, share: int) -> Arrays:
        from sklearn import ensemble

        kind = "ExtraTrees" if self.cuts == "random" else "RandomForest"
        forest = getattr(ensemble, kind + ("Regressor" if data.is_regression else "Classifier"))(
            len(shares_of(self.trees)[share]),
            max_features=self.max_features,
            random_state=np.random.SeedSequence([self.seed, share]).generate_state(1)[0],
            **self.settings(data),
        )
        return _as_arrays(forest.fit(data.rows, data.labels).estimators_)


def _as_arrays(estimators: Sequence[Any]) -> Arrays:
    trees = [estimator.tree_ for estimator in estimators]

    def joined(name: str, dtype: str) -> Array:
        return np.concatenate([getattr(tree, name) for tree in trees]).astype(dtype)

    return Forest(
        sizes=np.array([tree.node_count for tree in trees], np.int64),
        left=joined("children_left", "i4"),
        right=joined("children_right", "i4"),
        column=joined("feature", "i4"),
        threshold=joined("threshold", "f8"),
        value=joined("value", "f4")[:, 0],
    )._asdict()
