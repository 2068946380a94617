# Death in hospital, predicted 24 hours after admission, from MIMIC-III as it is distributed.
# The demo's 100 patients show that the job runs. They are too few to judge a model.
name: mimic_iii_mortality
events: {format: mimic, path: ../data/mimic-iii-demo}
cohort:
  kind: outcome
  outcome_name: death in hospital
  index: "HOSPITAL_ADMISSION//*"
  offset: 24h
  outcome: HOSPITAL_DEATH
  until: "HOSPITAL_DISCHARGE//*"
features:
  who: {kind: demographics}
  values:
    kind: windowed
    codes: ["INPUT//*", "OUTPUT//*"]    # With the full release, add "LAB//*" and "CHART//*".
    windows: [1d, all]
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
