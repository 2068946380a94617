# Death in hospital, predicted 24 hours after admission, from MIMIC-IV in MEDS.
# The demo's 100 patients show that the job runs. They are too few to judge a model.
name: mimic_iv_meds_mortality
events: {format: meds, path: ../data/mimic-iv-demo-meds, unit: unit}
cohort:
  kind: outcome
  index: "HOSPITAL_ADMISSION//*"
  offset: 24h
  # Some deaths are stamped hours after their discharge, which itself says that the patient died.
  outcome: [MEDS_DEATH, HOSPITAL_DISCHARGE//DIED]
  until: "HOSPITAL_DISCHARGE//*"
features:
  who: {kind: demographics}
  labs: {kind: windowed, codes: "LAB//5*", windows: [1d, all], min_prevalence: 0.1}
  diagnoses:
    kind: windowed
    codes: "DIAGNOSIS//*"
    hierarchy: icd
    windows: [all]
    aggregations: [count]
    min_prevalence: 0.05
model: {kind: xgboost}
