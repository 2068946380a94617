# Zhao and Henriksson (2016): weights by age or learned, in counts or in a forest's draws?
# On set a of PhysioNet 2012, with hours for the paper's days and 100 trees for its 500.
name: study_weights_physionet
pipeline:
  events: {format: physionet2012, path: ../data/physionet2012, sets: {a: train}}
  cohort: {kind: labels}
  features:
    w: {kind: weighted, trees: 100, bins: &bins [1h, 2h, 3h, 4h, 5h, 6h, 7h, 14h, 21h, 30h, 40h, 49h]}
  model: {kind: weighted_forest, weights: uniform, trees: 100}
folds: 5
grid:
  weights:
    bag: {features.w.weights: uniform}
    pre-assigned aggregation: {features.w.weights: reciprocal}
    learned aggregation: {features.w.weights: learned}
    binned:
      features.w: &binned {kind: windowed, bins: *bins, aggregations: count, levels: false}
    pre-assigned sampling: {features.w: *binned, model.weights: reciprocal}
    learned sampling: {features.w: *binned, model.weights: learned}
    learned sampling by time: {features.w: *binned, model.weights: learned, model.granularity: time}
