# Morid et al. (2020): do trends foretell kidney injury? On synthetic stays. Steps are 2h unless named.
name: study_trend_synthetic
pipeline:
  events: {format: synthetic, scenario: hospital, subjects: 2000}
  cohort:
    kind: acute_kidney_injury
    creatinine: LAB//creatinine
    admission: HOSPITAL_ADMISSION
    discharge: HOSPITAL_DISCHARGE
    splits: {train: 1}
  model: {kind: random_forest, trees: 100}
folds: 5
grid:
  features:
    last value: {x: {kind: windowed, codes: &codes ["VITAL//*", LAB//creatinine, LAB//urea, LAB//pH, LAB//lactate], windows: 48h, aggregations: last}}
    intervals, equal width:
      x: {kind: intervals, codes: *codes, lookback: 48h, discretiser: {method: equal_width, levels: 4}}
    intervals, SAX: {x: {kind: intervals, codes: *codes, lookback: 48h}}
    global: {x: &trend {kind: trend, codes: *codes, lookback: 48h, trends: global}}
    local: {x: {<<: *trend, trends: local}}
    both, 1h: {x: {<<: *trend, trends: [local, global], step: 1h}}
    both, 2h: {x: {<<: *trend, trends: [local, global], step: 2h}}
    both, 4h: {x: {<<: *trend, trends: [local, global], step: 4h}}
    both, 6h: {x: {<<: *trend, trends: [local, global], step: 6h}}
    both, 8h: {x: {<<: *trend, trends: [local, global], step: 8h}}
