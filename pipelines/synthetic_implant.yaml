# Which claims before an implant foretell an admission, and when? On synthetic records.
name: synthetic_implant
events: {format: synthetic, scenario: implant, subjects: 4000}
cohort:
  kind: outcome
  index: PROCEDURE//implant
  outcome: HOSPITAL_ADMISSION
  horizon: 365d
features:
  pathway:
    kind: windowed
    codes: ["DIAGNOSIS//*", "DRUG//*"]
    hierarchy: [icd10, atc]
    lookback: 720d
    step: 30d
    aggregations: count
    max_codes: 100
model: {kind: autoencoder}
