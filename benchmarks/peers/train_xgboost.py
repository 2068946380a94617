"""From stored features to a model without ehrscale's trainer: export them, and call XGBoost.

It takes STORE NAME OUT [ROUNDS]. The settings are those that release 0.1.0 chooses for so many
rows. Without ROUNDS, it stops early on the tuning rows.
"""

import sys

import numpy as np
import xgboost

import ehrscale

store, name, target, *rounds = sys.argv[1:]
features = ehrscale.Store(store).features(name)
training, tuning = (features.select(split=split) for split in ("train", "tuning"))
labels = training.rows()["label"].to_numpy()
settings = {
    "objective": "binary:logistic",
    "tree_method": "hist",
    "max_bin": 64,
    "max_depth": 4,
    "subsample": 0.8,
    "colsample_bytree": 0.2,
    "reg_lambda": 10,
    "learning_rate": np.interp(len(labels), [100_000, 400_000, 1_600_000], [0.05, 0.1, 0.2]),
}
matrix = xgboost.QuantileDMatrix(training.to_scipy(), labels, max_bin=64)
if rounds:
    booster = xgboost.train(settings, matrix, int(rounds[0]))
else:
    watched = [(xgboost.DMatrix(tuning.to_scipy(), tuning.rows()["label"].to_numpy()), "tuning")]
    booster = xgboost.train(
        settings, matrix, 2000, evals=watched, early_stopping_rounds=50, verbose_eval=False
    )
    booster = booster[: booster.best_iteration + 1]
booster.save_model(target)
