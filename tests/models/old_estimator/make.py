"""Writes `model.npz`, on synthetic rows. It was run with scikit-learn 1.9.1 and SciPy 1.17.1."""

from pathlib import Path

import numpy as np
import skops.io
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, VotingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

random = np.random.default_rng(0)
rows = random.random((80, 3))
rows[:, 2] = 1  # Newer splines treat a constant column in another way.
labels = rows[:, 0] + random.random(80) > 1
members = [
    ("boosting", GradientBoostingClassifier(n_estimators=2, random_state=0)),
    ("forest", RandomForestClassifier(2, random_state=0)),
]
model = make_pipeline(SplineTransformer(), VotingClassifier(members, voting="soft"))
model.fit(rows, labels)
np.savez_compressed(
    Path(__file__).with_name("model.npz"),
    skops=np.frombuffer(skops.io.dumps(model), np.uint8),
    rows=rows,
    probabilities=model.predict_proba(rows),
)
