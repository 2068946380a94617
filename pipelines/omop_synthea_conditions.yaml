# A new condition within 180 days of an outpatient visit, in OHDSI's synthetic Synthea27Nj set.
# Its 28 persons show that the job runs. For the Parquet form, name Synthea27NjParquet_5.4.zip.
name: omop_synthea_conditions
events: {format: omop, path: ../data/omop-synthea27nj/Synthea27Nj_5.4.zip}
cohort:
  kind: outcome
  index: VISIT//9202
  offset: 1d
  outcome: "CONDITION//*"
  horizon: 180d
  include: [{age: {min: 18}}, {history: 365d}]
features:
  who: {kind: demographics}
  history: {kind: windowed, windows: [365d, all], aggregations: [count, last], min_prevalence: 0.1}
model: {kind: xgboost}
