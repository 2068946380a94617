# Bagattini et al. (2019): how should a missing series count? On set a of PhysioNet 2012.
name: study_symbolic_physionet
pipeline:
  events: {format: physionet2012, path: ../data/physionet2012, sets: {a: train}}
  cohort: {kind: labels}
  features:
    shapes: {kind: symbolic, lookback: all}
  model: {kind: random_forest, trees: 100, criterion: entropy}
folds: 5
grid:
  missing:
    lr: {features.shapes.strategy: lr}
    plain: {features.shapes.strategy: plain}
    mc: {features.shapes.strategy: mc}
    length: {features.shapes.method: length}
    subsequence: {features.shapes.method: subsequence}
  features.shapes.max_sparsity: [0.5, 1]
