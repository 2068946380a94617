# Death in hospital, predicted 24 hours after admission, from MIMIC-IV in MEDS.
# The demo's 100 patients show that the job runs. They are too few to judge a model.
name: mimic_iv_meds_mortality
events: {format: meds, path: ../data/mimic-iv-demo-meds}
cohort:
  kind: outcome
  outcome_name: death in hospital
  index: "HOSPITAL_ADMISSION//*"
  offset: 24h
  # Some deaths are stamped hours after their discharge, which itself says that the patient died.
  outcome: [MEDS_DEATH, HOSPITAL_DISCHARGE//DIED]
  until: "HOSPITAL_DISCHARGE//*"
# This form stamps results with their sample's time, and billed procedures with their own date, so
# they would be seen too early. Only the codes below are stamped when they were known.
features:
  who: {kind: demographics}
  stays:
    kind: windowed
    codes: ["HOSPITAL_*", "ICU_*"]
    windows: [1d, 365d, all]
    aggregations: [count, recency]
    min_prevalence: 0.02
  diagnoses:
    kind: windowed
    codes: "DIAGNOSIS//*"
    hierarchy: icd
    windows: [all]
    aggregations: [count]
    min_prevalence: 0.05
model: {kind: xgboost}
