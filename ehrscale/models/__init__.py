"""Learners, and what a learner of your own is made of.

`spec.Learner` is the base of all, and `training` says how one is trained. Most build on `InMemory`
or `Streaming`. The built-in ones are in `learners`, a module or a folder each.
"""

from ehrscale.models.archive import Arrays
from ehrscale.models.in_memory import InMemory, Prepared
from ehrscale.models.learners.boosting import XGBoost
from ehrscale.models.learners.ensemble import Ensemble
from ehrscale.models.learners.estimator import Estimator
from ehrscale.models.learners.logistic import Logistic
from ehrscale.models.learners.naive_bayes import NaiveBayes
from ehrscale.models.learners.neighbours import NearestNeighbours
from ehrscale.models.learners.neural import Autoencoder, Network
from ehrscale.models.learners.perceptron import Perceptron
from ehrscale.models.learners.rules import C45, Ripper
from ehrscale.models.learners.svm import Svm
from ehrscale.models.learners.trees import DecisionTree, RandomForest
from ehrscale.models.learners.weighted_forest import WeightedForest
from ehrscale.models.predictor import Predictor
from ehrscale.models.search_space import Range
from ehrscale.models.spec import Learner
from ehrscale.models.streaming import Streaming
from ehrscale.models.training import FitCache, Trained, Trainer, TrainingData, Undersampling

__all__ = [
    "C45",
    "Arrays",
    "Autoencoder",
    "DecisionTree",
    "Ensemble",
    "Estimator",
    "FitCache",
    "InMemory",
    "Learner",
    "Logistic",
    "NaiveBayes",
    "NearestNeighbours",
    "Network",
    "Perceptron",
    "Predictor",
    "Prepared",
    "RandomForest",
    "Range",
    "Ripper",
    "Streaming",
    "Svm",
    "Trained",
    "Trainer",
    "TrainingData",
    "Undersampling",
    "WeightedForest",
    "XGBoost",
]
