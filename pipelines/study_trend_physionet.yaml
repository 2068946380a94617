# Morid et al. (2020): do trends foretell kidney injury? On set a of PhysioNet 2012, where the
# first day's data predict the second day's injury. Steps are 2h unless named.
name: study_trend_physionet
pipeline:
  events: {format: physionet2012, path: ../data/physionet2012, sets: {a: train}}
  cohort: {kind: acute_kidney_injury, creatinine: Creatinine, offset: 24h, splits: {train: 1}}
  model: {kind: random_forest, trees: 100}
folds: 5
grid:
  features:
    last value: {x: {kind: windowed, codes: &codes [HR, SysABP, DiasABP, Temp, GCS, Urine, BUN, Creatinine, HCO3, K, Na, WBC], windows: 24h, aggregations: last}}
    intervals, equal width:
      x: {kind: intervals, codes: *codes, lookback: 24h, discretiser: {method: equal_width, levels: 4}}
    intervals, SAX: {x: {kind: intervals, codes: *codes, lookback: 24h}}
    global: {x: &trend {kind: trend, codes: *codes, lookback: 24h, trends: global}}
    local: {x: {<<: *trend, trends: local}}
    both, 1h: {x: {<<: *trend, trends: [local, global], step: 1h}}
    both, 2h: {x: {<<: *trend, trends: [local, global], step: 2h}}
    both, 4h: {x: {<<: *trend, trends: [local, global], step: 4h}}
    both, 6h: {x: {<<: *trend, trends: [local, global], step: 6h}}
    both, 8h: {x: {<<: *trend, trends: [local, global], step: 8h}}
