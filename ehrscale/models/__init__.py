"""Learners. They take sparse rows, and know nothing of the store."""

from ehrscale.models.boosting import XGBoost
from ehrscale.models.classic import Logistic, NaiveBayes, NearestNeighbours, Perceptron, Svm
from ehrscale.models.ensemble import Ensemble
from ehrscale.models.estimator import Estimator
from ehrscale.models.neural import Autoencoder, Network
from ehrscale.models.rules import C45, Ripper
from ehrscale.models.spec import Learner
from ehrscale.models.trees import DecisionTree, RandomForest
from ehrscale.models.weighted_forest import WeightedForest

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
