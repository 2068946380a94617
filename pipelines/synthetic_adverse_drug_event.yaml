# Low blood pressure from a drug (I95.2) against its other causes, on synthetic records.
name: synthetic_adverse_drug_event
events: {format: synthetic, scenario: adverse_drug_event, subjects: 10000}
cohort: {kind: adverse_drug_event, target: I95.2}
features:
  who: {kind: demographics}
  history:
    kind: windowed
    hierarchy: [icd10, atc]
    windows: [7d, 90d]
    aggregations: [count, mean, last]
    min_prevalence: 0.02
model: {kind: xgboost}
