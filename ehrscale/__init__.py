"""Versioned, leak-free features and models from health records, on Dask."""

import os

# XGBoost's idle threads would spin, which makes training many times slower on a busy machine.
# OpenMP reads this setting as it loads.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# Names load on first use, so that `ehrscale --help` imports nothing heavy.
lazy from ehrscale.api.running import DEMO, Result, compare, init, run, submit
lazy from ehrscale.api.store import Store
lazy from ehrscale.cohorts import AcuteKidneyInjury, AdverseDrugEvent, Labels, Outcome
lazy from ehrscale.core.errors import EhrscaleError
lazy from ehrscale.core.plugins import load_plugin
lazy from ehrscale.features import (
    Demographics,
    Intervals,
    Patterns,
    Symbolic,
    Trend,
    Weighted,
    Windowed,
)
lazy from ehrscale.models import (
    C45,
    Autoencoder,
    DecisionTree,
    Ensemble,
    Estimator,
    Logistic,
    NaiveBayes,
    NearestNeighbours,
    Network,
    Perceptron,
    RandomForest,
    Ripper,
    Svm,
    WeightedForest,
    XGBoost,
)
lazy from ehrscale.pipeline.spec import Pipeline
lazy from ehrscale.serving.transformer import FeatureTransformer
lazy from ehrscale.sources import (
    Meds,
    Mimic,
    Omop,
    PhysioNet2012,
    Stored,
    Synthetic,
    TableMap,
    Tables,
)
lazy from ehrscale.studies.spec import Study

__all__ = [
    "C45",
    "DEMO",
    "AcuteKidneyInjury",
    "AdverseDrugEvent",
    "Autoencoder",
    "DecisionTree",
    "Demographics",
    "EhrscaleError",
    "Ensemble",
    "Estimator",
    "FeatureTransformer",
    "Intervals",
    "Labels",
    "Logistic",
    "Meds",
    "Mimic",
    "NaiveBayes",
    "NearestNeighbours",
    "Network",
    "Omop",
    "Outcome",
    "Patterns",
    "Perceptron",
    "PhysioNet2012",
    "Pipeline",
    "RandomForest",
    "Result",
    "Ripper",
    "Store",
    "Stored",
    "Study",
    "Svm",
    "Symbolic",
    "Synthetic",
    "TableMap",
    "Tables",
    "Trend",
    "Weighted",
    "WeightedForest",
    "Windowed",
    "XGBoost",
    "compare",
    "init",
    "load_plugin",
    "run",
    "submit",
]
