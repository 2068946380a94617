# The features of physionet2012_mortality.yaml, with the learner that tied with its own on set a.
name: physionet2012_ensemble
events:
  format: physionet2012
  path: ../data/physionet2012
  sets: {a: train, b: held_out}
cohort: {kind: labels}
features:
  who: {kind: demographics}
  stay:
    kind: windowed
    windows: all
    aggregations: [count, mean, min, max, last, std, median, first, slope, recency, sum]
  recent: {kind: windowed, windows: [6h, 24h], aggregations: [mean, min, max, sum, slope]}
  pressures:    # From a cuff or an arterial line, whichever there is.
    kind: windowed
    groups: {systolic: "*SysABP", mean: "*MAP", diastolic: "*DiasABP"}
    windows: [12h, all]
    aggregations: [mean, min, max, last, std, median, slope]
  levels:       # How often a value lies in each fifth of the training values.
    kind: symbolic
    lookback: all
    shapelets: 0
    words: 1
    word_alphabet: 5
    scope: code
    discretiser: quantiles
  course:
    kind: patterns
    codes: [GCS, Urine, BUN, HCO3, pH, Lactate, HR, Temp]
    aggregation: {Urine: sum}
    lookback: 48h
    step: 8h
    keep: 200
model:
  kind: ensemble
  weights: [4, 1, 1]
  members:
    - kind: xgboost
      early_stopping: null    # All of set a trains.
      rounds: 1200
      learning_rate: 0.015
      max_depth: 5
      min_child_weight: 3
      subsample: 0.7
      colsample_bytree: 0.06
    - {kind: random_forest, cuts: random, trees: 200, criterion: entropy, min_samples_leaf: 3, max_features: 0.1}
    - {kind: perceptron, epochs: 8}
