# Another admission within 30 days, predicted at discharge, from MIMIC-IV as it is distributed.
# The demo's 100 patients show that the job runs. They are too few to judge a model.
name: mimic_iv_readmission
events: {format: mimic, path: ../data/mimic-iv-demo}
cohort:
  kind: outcome
  outcome_name: readmission within 30 days
  index: "HOSPITAL_DISCHARGE//*"
  outcome: "HOSPITAL_ADMISSION//*"
  horizon: 30d
  stay_start: "HOSPITAL_ADMISSION//*"
  follow_up: complete    # MIMIC's dates are shifted, so it has no last day to censor at.
features:
  who: {kind: demographics}
  values:
    kind: windowed
    codes: ["LAB//*", "OUTPUT//*"]
    windows: [1d, stay]
    aggregations: [count, mean, min, max, last]
    min_prevalence: 0.1
  history:
    kind: windowed
    codes: ["DIAGNOSIS//*", "PROCEDURE//*", "PRESCRIPTION//*", "HOSPITAL_*", "ICU_*"]
    hierarchy: icd
    windows: [30d, all]
    aggregations: [count]
    min_prevalence: 0.05
model: {kind: xgboost}
