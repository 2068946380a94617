# Two learners on the chosen features, and the defaults, on set a of PhysioNet 2012.
name: study_finalists_physionet
path: physionet2012_ensemble.yaml
pipeline:
  events: {format: physionet2012, path: ../data/physionet2012, sets: {a: train}}
folds: 5
repeats: 2
grid:
  finalist:
    ensemble: {}
    boosting:
      model: {kind: xgboost, early_stopping: null, rounds: 1200, learning_rate: 0.015, max_depth: 5,
              min_child_weight: 3, subsample: 0.7, colsample_bytree: 0.06}
    default boosting:
      model: {kind: xgboost}
    all defaults:
      features: {who: {kind: demographics}, history: {kind: windowed}}
      model: {kind: xgboost}
