# Casanova et al. (2022): which patterns make good rules? Death after two days of a synthetic stay,
# with a signal strong enough that a rule can be right more often than not.
name: study_patterns_synthetic
pipeline:
  events: {format: synthetic, scenario: hospital, subjects: 3000, signal: 3}
  cohort:
    kind: outcome
    index: HOSPITAL_ADMISSION
    take: every
    offset: 48h
    outcome: MEDS_DEATH
    until: HOSPITAL_DISCHARGE
    splits: {train: 1}
  features:
    p:
      kind: patterns
      codes: ["VITAL//*", LAB//creatinine, LAB//urea, LAB//pH, LAB//lactate]
      lookback: 48h
      step: 12h
folds: 5
grid:
  features.p.selection: [jep, threshold, differential, intervals, both]
  model.kind: [ripper, c45]
