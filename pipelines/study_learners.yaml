# Which features and which learner predict best? On synthetic records, by cross-validation.
name: study_learners
path: demo.yaml
pipeline:
  events: {format: synthetic, subjects: 4000}
folds: 5
grid:
  representation:
    counts: {features.labs.aggregations: [count]}
    values: {features.labs.aggregations: [mean, last, slope]}
  model.kind: [xgboost, logistic, random_forest]
