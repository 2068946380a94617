"""scikit-learn's decision tree and random forest, and what all models made of trees share."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field
from scipy.sparse import csr_matrix
lazy from sklearn import ensemble
lazy from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from ehrscale.core.spec import Count, Share
from ehrscale.kernels.jit import Array
from ehrscale.kernels.trees import Forest, find_leaves
from ehrscale.models.archive import Arrays
from ehrscale.models.forests import shares_of
from ehrscale.models.in_memory import InMemory, Prepared, stored_target
from ehrscale.models.search_space import Range


class TreeModel(InMemory):
    """A learner whose arrays are those of a `Forest`."""

    scaled = False

    @classmethod
    def predict(cls, arrays: Arrays, rows: csr_matrix) -> Array:
        leaves = _leaves(arrays, rows)
        return np.column_stack([output[leaves].mean(axis=1) for output in arrays["value"].T])

    @classmethod
    def facts(cls, arrays: Arrays, rows: csr_matrix, labels: Array) -> dict[str, float]:
        """Give a forest's diversity, which is how much less often it errs than its trees do."""
        if len(arrays["sizes"]) == 1 or not stored_target(arrays).predicts_risk:
            return {}
        risks = arrays["value"][:, 1][_leaves(arrays, rows)]
        tree_error = float(((risks > 0.5) != labels[:, None]).mean())
        ensemble_error = float(((risks.mean(axis=1) > 0.5) != labels).mean())
        return {
            "tree_error": tree_error,
            "ensemble_error": ensemble_error,
            "diversity": tree_error - ensemble_error,
        }


class ScikitTrees(TreeModel):
    """Trees that scikit-learn grows."""

    criterion: Literal["gini", "entropy"] = "gini"
    """What a split makes purer: `gini` impurity, which is a little faster, or `entropy`, as in
    information gain. They seldom differ much. Numbers are always split by squared error."""
    max_depth: Count | None = None
    """The most splits between a tree's root and a leaf. Lower it against overfitting. `null` sets
    no limit."""
    min_samples_leaf: Count = 1
    """The fewest training rows in a leaf. Raise it for smoother risks."""

    def _tree_settings(self, data: Prepared) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "max_depth": self.max_depth,
            "min_samples_leaf": self.min_samples_leaf,
        }
        if not data.is_regression:
            settings["criterion"] = self.criterion
        return settings


class DecisionTree(ScikitTrees):
    """A single decision tree, grown by scikit-learn."""

    kind: Literal["decision_tree"] = "decision_tree"
    max_depth: Count | None = 6
    min_samples_leaf: Count = 20

    search_space = {
        "max_depth": Range(low=2, high=12),
        "min_samples_leaf": Range(low=2, high=200, log=True),
    }

    def fit(self, data: Prepared, share: int) -> Arrays:
        estimator = DecisionTreeRegressor if data.is_regression else DecisionTreeClassifier
        tree = estimator(random_state=self.seed, **self._tree_settings(data))
        return _as_arrays([tree.fit(data.rows, data.labels)])


class RandomForest(ScikitTrees):
    """scikit-learn's random forest. Its trees are spread over the workers, and are the same for any
    number of them."""

    kind: Literal["random_forest"] = "random_forest"
    trees: Annotated[int, Field(ge=1, le=100_000)] = 300
    """How many trees to grow. More give steadier risks, and take longer."""
    max_features: Literal["sqrt"] | Share = "sqrt"
    """How many columns a split chooses among: `sqrt` for the square root of their number, or a
    share such as 0.1. Raise it if only a few of many columns matter."""
    cuts: Literal["best", "random"] = "best"
    """Where a split cuts a column. `best` searches for the best value, as in a random forest.
    `random` draws one, as in extremely randomised trees, which are faster and smoother."""

    search_space = {
        "min_samples_leaf": Range(low=1, high=50, log=True),
        "max_features": Range(low=0.005, high=0.3, log=True),
    }

    @property
    def shares(self) -> int:
        return len(shares_of(self.trees))

    def fit(self, data: Prepared, share: int) -> Arrays:
        if self.cuts == "random":
            classifier, regressor = ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor
        else:
            classifier, regressor = ensemble.RandomForestClassifier, ensemble.RandomForestRegressor
        estimator = regressor if data.is_regression else classifier
        forest = estimator(
            n_estimators=len(shares_of(self.trees)[share]),
            max_features=self.max_features,
            random_state=np.random.SeedSequence([self.seed, share]).generate_state(1)[0],
            **self._tree_settings(data),
        )
        return _as_arrays(forest.fit(data.rows, data.labels).estimators_)


def _leaves(arrays: Arrays, rows: csr_matrix) -> Array:
    """The node that each row reaches in each tree.

    scikit-learn has no public way to build a tree from arrays, and the weighted forest and the
    rule learners need this kernel in any case.
    """
    forest = Forest(*(arrays[name] for name in Forest._fields))
    return find_leaves(forest, rows.indptr, rows.indices, rows.data, rows.shape[1])


def _as_arrays(estimators: Sequence[Any]) -> Arrays:
    trees = [estimator.tree_ for estimator in estimators]

    def joined(name: str, dtype: type) -> Array:
        return np.concatenate([getattr(tree, name) for tree in trees]).astype(dtype)

    return Forest(
        sizes=np.array([tree.node_count for tree in trees], np.int64),
        left=joined("children_left", np.int32),
        right=joined("children_right", np.int32),
        column=joined("feature", np.int32),
        threshold=joined("threshold", np.float64),
        value=joined("value", np.float32)[:, 0],
    )._asdict()
