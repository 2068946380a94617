name: jumps
plugins: jumps.py
events: {format: synthetic, subjects: 2000}
cohort: {kind: labels}
features:
  labs: {kind: jumps, codes: "LAB//*", lookback: all, min_prevalence: 0.2}
model: {kind: xgboost}
