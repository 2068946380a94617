# Zhao and Henriksson (2016): weights by age or learned, in counts or in a forest's draws?
# On six synthetic cohorts, with 100 trees for the paper's 500.
name: study_weights_synthetic
pipeline:
  events: {format: synthetic, scenario: adverse_drug_event, subjects: 1500}
  cohort: {kind: adverse_drug_event, target: I95.2, splits: {train: 1}}
  features:
    w: {kind: weighted, trees: 100, bins: &bins [1d, 2d, 3d, 4d, 5d, 6d, 7d, 14d, 21d, 30d, 60d, 90d]}
  model: {kind: weighted_forest, weights: uniform, trees: 100}
folds: 5
across:
  events.seed: [0, 1, 2, 3, 4, 5]
grid:
  weights:
    bag: {features.w.weights: uniform}
    pre-assigned aggregation: {features.w.weights: reciprocal}
    learned aggregation: {features.w.weights: learned}
    binned:
      features.w: &binned {kind: windowed, bins: *bins, aggregations: count, levels: false}
    pre-assigned sampling: {features.w: *binned, model.weights: reciprocal}
    learned sampling: {features.w: *binned, model.weights: learned}
    learned sampling by type: {features.w: *binned, model.weights: learned, model.granularity: type}
    learned sampling by time: {features.w: *binned, model.weights: learned, model.granularity: time}
