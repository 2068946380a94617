"""Versioned, leak-free features and models from health records, on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ehrscale.api import Result as Result
    from ehrscale.api import Store as Store
    from ehrscale.api import compare as compare
    from ehrscale.api import init as init
    from ehrscale.api import run as run
    from ehrscale.api import submit as submit
    from ehrscale.cohorts import AcuteKidneyInjury as AcuteKidneyInjury
    from ehrscale.cohorts import AdverseDrugEvent as AdverseDrugEvent
    from ehrscale.cohorts import Labels as Labels
    from ehrscale.cohorts import Outcome as Outcome
    from ehrscale.errors import EhrscaleError as EhrscaleError
    from ehrscale.features import Demographics as Demographics
    from ehrscale.features import Intervals as Intervals
    from ehrscale.features import Patterns as Patterns
    from ehrscale.features import Symbolic as Symbolic
    from ehrscale.features import Trend as Trend
    from ehrscale.features import Weighted as Weighted
    from ehrscale.features import Windowed as Windowed
    from ehrscale.models import C45 as C45
    from ehrscale.models import Autoencoder as Autoencoder
    from ehrscale.models import DecisionTree as DecisionTree
    from ehrscale.models import Estimator as Estimator
    from ehrscale.models import Logistic as Logistic
    from ehrscale.models import NaiveBayes as NaiveBayes
    from ehrscale.models import NearestNeighbours as NearestNeighbours
    from ehrscale.models import Network as Network
    from ehrscale.models import Perceptron as Perceptron
    from ehrscale.models import RandomForest as RandomForest
    from ehrscale.models import Ripper as Ripper
    from ehrscale.models import Svm as Svm
    from ehrscale.models import WeightedForest as WeightedForest
    from ehrscale.models import XGBoost as XGBoost
    from ehrscale.pipeline.spec import Pipeline as Pipeline
    from ehrscale.sources import Meds as Meds
    from ehrscale.sources import Mimic as Mimic
    from ehrscale.sources import Omop as Omop
    from ehrscale.sources import PhysioNet2012 as PhysioNet2012
    from ehrscale.sources import Synthetic as Synthetic
    from ehrscale.sources import TableMap as TableMap
    from ehrscale.sources import Tables as Tables
    from ehrscale.studies.spec import Study as Study
    from ehrscale.transformer import FeatureTransformer as FeatureTransformer

# Names load on first use, so that `ehrscale --help` imports nothing heavy.
_MODULES = {
    "api": ["Result", "Store", "compare", "init", "run", "submit"],
    "cohorts": ["AcuteKidneyInjury", "AdverseDrugEvent", "Labels", "Outcome"],
    "errors": ["EhrscaleError"],
    "features": [
        "Demographics",
        "Intervals",
        "Patterns",
        "Symbolic",
        "Trend",
        "Weighted",
        "Windowed",
    ],
    "models": [
        "C45",
        "Autoencoder",
        "DecisionTree",
        "Estimator",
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
    ],
    "pipeline.spec": ["Pipeline"],
    "sources": ["Meds", "Mimic", "Omop", "PhysioNet2012", "Synthetic", "TableMap", "Tables"],
    "studies.spec": ["Study"],
    "transformer": ["FeatureTransformer"],
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"ehrscale.{module}"), name)
    raise AttributeError(f"module 'ehrscale' has no attribute '{name}'")


def __dir__() -> list[str]:
    return [*globals(), *(name for names in _MODULES.values() for name in names)]
