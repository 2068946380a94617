# Bagattini et al. (2019): how should a missing series count? On six synthetic cohorts.
name: study_symbolic_synthetic
pipeline:
  events: {format: synthetic, scenario: adverse_drug_event, subjects: 1500}
  cohort: {kind: adverse_drug_event, target: I95.2, splits: {train: 1}}
  features:
    shapes: {kind: symbolic, codes: "LAB//*", lookback: 90d}
  model: {kind: random_forest, trees: 100, criterion: entropy}
folds: 5
across:
  events.seed: [0, 1, 2, 3, 4, 5]
grid:
  missing:
    lr: {features.shapes.strategy: lr}
    plain: {features.shapes.strategy: plain}
    mc: {features.shapes.strategy: mc}
    length: {features.shapes.method: length}
    subsequence: {features.shapes.method: subsequence}
  features.shapes.max_sparsity: [0.5, 1]
