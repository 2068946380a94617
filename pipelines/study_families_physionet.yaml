# What does each family add to windowed features? Death in hospital, on set a of PhysioNet 2012.
name: study_families_physionet
pipeline:
  events: {format: physionet2012, path: ../data/physionet2012, sets: {a: train}}
  cohort: {kind: labels}
  features:
    who: {kind: demographics}
    stay:
      kind: windowed
      windows: all
      aggregations: [count, mean, min, max, last, std, median, first, slope, recency, sum]
  model: &boosting
    kind: xgboost
    early_stopping: null
    rounds: 500
    learning_rate: 0.035
    max_depth: 5
    min_child_weight: 3
    subsample: 0.7
    colsample_bytree: 0.08
folds: 5
repeats: 2
grid:
  adding:
    nothing: {}
    more windows: &windows
      features.recent: {kind: windowed, windows: [6h, 24h], aggregations: [mean, min, max, sum, slope]}
      features.pressures:
        kind: windowed
        groups: {systolic: "*SysABP", mean: "*MAP", diastolic: "*DiasABP"}
        windows: [12h, all]
        aggregations: [mean, min, max, last, std, median, slope]
    weighted: &weighted
      features.decay: {kind: weighted, bins: [3h, 6h, 12h, 24h, 49h]}
    symbolic words: &words
      features.levels:
        {kind: symbolic, lookback: all, shapelets: 0, words: 1, word_alphabet: 5, scope: code, discretiser: quantiles}
    shapelets: &shapelets
      features.shapes: {kind: symbolic, lookback: all, scope: code, discretiser: quantiles, paa: 12, candidates: 30}
    linear trends: &lines
      features.lines: {kind: trend, trends: global, step: 4h, shapes: linear}
    all trends:
      features.curves: {kind: trend, trends: global, step: 4h}
    patterns: &patterns
      features.course:
        {kind: patterns, codes: &codes [GCS, Urine, BUN, HCO3, pH, Lactate, HR, Temp], aggregation: {Urine: sum}, lookback: 48h, step: 8h, keep: 200}
    intervals:
      features.spells: {kind: intervals, codes: *codes, step: 8h, support: 0.4, max_length: 2}
    windows, words and lines: {<<: [*windows, *words, *lines]}
    those, weights, shapelets and patterns: {<<: [*windows, *words, *lines, *weighted, *shapelets, *patterns]}
