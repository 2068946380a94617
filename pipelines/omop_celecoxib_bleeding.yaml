# Gastrointestinal bleeding in the year after a first celecoxib, in OHDSI's synthetic GiBleed set.
name: omop_celecoxib_bleeding
events: {format: omop, path: ../data/omop-gibleed}
cohort:
  kind: outcome
  index: {codes: DRUG//1118084, descendants: true}
  take: first
  outcome: {codes: CONDITION//192671, descendants: true}
  horizon: 365d    # Follow-up ends with each person's observation period.
features:
  who: {kind: demographics}
  conditions:
    kind: windowed
    codes: "CONDITION//*"
    hierarchy: source
    windows: [365d, all]
    aggregations: [count]
    min_prevalence: 0.02
  care:
    kind: windowed
    codes: ["DRUG//*", "PROCEDURE//*", "MEASUREMENT//*"]
    windows: [365d, all]
    aggregations: [count]
    min_prevalence: 0.02
model: {kind: xgboost}
