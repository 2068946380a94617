# ICU mortality after the first 24 hours, on the MIMIC-IV Clinical Database Demo in MEDS.
# Its 74 labels show that the job runs. They are too few to judge a model.
name: mimic_iv_meds_demo
events:
  format: meds
  path: ../data/mimic-iv-demo-meds
cohort:
  kind: labels
  outcome_name: death in intensive care
  path: ../data/mimic-iv-demo-meds/tasks/ICU Mortality first 24h.parquet
# This form stamps results with their sample's time, and billed procedures with their own date, so
# they would be seen too early. Only the codes below are stamped when they were known.
features:
  who: {kind: demographics}
  history:
    kind: windowed
    codes: ["DIAGNOSIS//*", "HOSPITAL_*", "ICU_*"]
    windows: [1d, 365d, all]
    aggregations: [count, recency]
    min_prevalence: 0.05
model: {kind: xgboost}
