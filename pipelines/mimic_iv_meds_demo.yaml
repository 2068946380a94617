# ICU mortality after the first 24 hours, on the MIMIC-IV Clinical Database Demo in MEDS.
# Its 74 labels show that the job runs. They are too few to judge a model.
name: mimic_iv_meds_demo
events:
  format: meds
  path: ../data/mimic-iv-demo-meds
cohort:
  kind: labels
  path: ../data/mimic-iv-demo-meds/tasks/ICU Mortality first 24h.parquet
features:
  who: {kind: demographics}
  recent:
    kind: windowed
    codes: ["LAB//*"]
    windows: [6h, 1d, all]
    aggregations: [count, mean, min, max, last, slope]
    min_prevalence: 0.2
  history:
    kind: windowed
    exclude: ["LAB//*"]
    windows: [1d, 365d, all]
    aggregations: [count]
    min_prevalence: 0.1
model: {kind: xgboost}
