# Casanova et al. (2022): which patterns make good rules? Death in hospital, on set a of
# PhysioNet 2012, with six steps of 8 hours for the paper's five days.
name: study_patterns_physionet
pipeline:
  events: {format: physionet2012, path: ../data/physionet2012, sets: {a: train}}
  cohort: {kind: labels}
  features:
    p:
      kind: patterns
      codes: [GCS, Urine, BUN, HCO3, pH, Lactate, HR, Temp]
      aggregation: {Urine: sum}
      lookback: 48h
      step: 8h
folds: 5
grid:
  features.p.selection: [jep, threshold, differential, intervals, both]
  model.kind: [ripper, c45]
