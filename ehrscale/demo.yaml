# The main job on synthetic records, which need no download.
name: demo
events: {format: synthetic, subjects: 20000, seed: 0}
cohort: {kind: labels}
features:
  who: {kind: demographics}
  history:
    kind: windowed
    codes: ["DIAGNOSIS//*", "DRUG//*", "VISIT//*"]
    windows: [30d, 365d, all]
    aggregations: [count, recency]
    min_prevalence: 0.02
  labs:
    kind: windowed
    codes: ["LAB//*"]
    windows: [365d, all]
    aggregations: [mean, last, slope]
    min_prevalence: 0.2
model: {kind: xgboost, threshold: 0.2}
