"""Learners. They take sparse rows, and know nothing of the store."""

from ehrscale.models.learners.boosting import XGBoost
from ehrscale.models.learners.classic import (
    Logistic,
    NaiveBayes,
    NearestNeighbours,
    Perceptron,
    Svm,
)
from ehrscale.models.learners.ensemble import Ensemble
from ehrscale.models.learners.estimator import Estimator
from ehrscale.models.learners.neural import Autoencoder, Network
from ehrscale.models.learners.rules import C45, Ripper
from ehrscale.models.learners.trees import DecisionTree, RandomForest
from ehrscale.models.learners.weighted_forest import WeightedForest
from ehrscale.models.spec import Learner

__all__ = [
    "C45",
    "Autoencoder",
    "DecisionTree",
    "Ensemble",
    "Estimator",
    "Learner",
    "Logistic",
    "NaiveBayes",
    "NearestNeighbours",
    "Network",
    "Perceptron",
    "RandomForest",
    "Ripper",
    "Svm",
    "WeightedForest",
    "XGBoost",
]
