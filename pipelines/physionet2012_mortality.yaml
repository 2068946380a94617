# In-hospital death from the first 48 ICU hours, in the PhysioNet/CinC Challenge 2012.
# benchmarks/physionet_selection.py chose these settings by cross-validation on set a alone.
name: physionet2012_mortality
events:
  format: physionet2012
  path: ../data/physionet2012
  sets: {a: train, b: held_out}
cohort: {kind: labels}
features:
  who: {kind: demographics}
  stay:
    kind: windowed
    windows: [all]
    aggregations: [count, mean, min, max, last, std, median, first, slope, recency, sum]
  bins: {kind: windowed, lookback: 48h, step: 12h, aggregations: [count, mean]}
model:
  kind: xgboost
  early_stopping: null    # Cross-validation chose the rounds, so all of set a trains.
  rounds: 1000
  learning_rate: 0.015
  max_depth: 6
  min_child_weight: 3
  subsample: 0.7
  colsample_bytree: 0.15
