# De Oliveira et al. (2022): do autoencoders predict as well as the usual learners?
# On synthetic claims. Nothing is tuned, and training is cut short; add `tune` to follow the paper.
name: study_pathways_synthetic
path: synthetic_implant.yaml
folds: 3
grid:
  method:
    tree, total: {model.kind: decision_tree, features.pathway.step: 720d}
    forest, total: {model.kind: random_forest, features.pathway.step: 720d}
    logistic, total: {model.kind: logistic, features.pathway.step: 720d}
    boosting, total: {model.kind: xgboost, features.pathway.step: 720d}
    tree, 4 windows: {model.kind: decision_tree, features.pathway.step: 180d}
    forest, 4 windows: {model.kind: random_forest, features.pathway.step: 180d}
    logistic, 4 windows: {model.kind: logistic, features.pathway.step: 180d}
    boosting, 4 windows: {model.kind: xgboost, features.pathway.step: 180d}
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
