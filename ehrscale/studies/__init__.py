"""Studies: a grid of pipelines, compared under the same folds."""
