# De Oliveira et al. (2022): do autoencoders predict as well as the usual learners?
# On OHDSI's synthetic GiBleed set, whose records are so sparse that a window is a year.
name: study_pathways_omop
path: omop_celecoxib_bleeding.yaml
pipeline:
  features:
    pathway:
      kind: windowed
      codes: ["CONDITION//*", "DRUG//*", "PROCEDURE//*"]
      hierarchy: source
      lookback: 24y
      step: 1y
      aggregations: count
      max_codes: 100
folds: 3
grid:
  method:
    tree, total: {model.kind: decision_tree, features.pathway.step: 24y}
    forest, total: {model.kind: random_forest, features.pathway.step: 24y}
    logistic, total: {model.kind: logistic, features.pathway.step: 24y}
    boosting, total: {model.kind: xgboost, features.pathway.step: 24y}
    tree, 4 windows: {model.kind: decision_tree, features.pathway.step: 6y}
    forest, 4 windows: {model.kind: random_forest, features.pathway.step: 6y}
    logistic, 4 windows: {model.kind: logistic, features.pathway.step: 6y}
    boosting, 4 windows: {model.kind: xgboost, features.pathway.step: 6y}
    dense: {model: {kind: network, layer: dense, early_stopping: 5}}
    lstm: {model: {kind: network, layer: lstm, early_stopping: 5}}
    gru: {model: {kind: network, layer: gru, early_stopping: 5}}
    bilstm: {model: {kind: network, layer: bilstm, early_stopping: 5}}
    bigru: {model: {kind: network, layer: bigru, early_stopping: 5}}
    plain, filter: {model: {kind: autoencoder, variant: plain, objective: filter, epochs: 60}}
    plain, inverse: {model: {kind: autoencoder, variant: plain, objective: inverse, epochs: 60}}
    denoising, filter: {model: {kind: autoencoder, variant: denoising, objective: filter, epochs: 60}}
    denoising, inverse: {model: {kind: autoencoder, variant: denoising, objective: inverse, epochs: 60}}
    variational, filter: {model: {kind: autoencoder, variant: variational, objective: filter, epochs: 60}}
    variational, inverse: {model: {kind: autoencoder, variant: variational, objective: inverse, epochs: 60}}
