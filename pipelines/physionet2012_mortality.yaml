name: physionet2012_mortality
events:
  format: physionet2012
  path: ../data/physionet2012
  sets: {a: train, b: held_out}
cohort: {kind: labels}
features:
  who: {kind: demographics}
  course:
    kind: windowed
    windows: [6h, 12h, 24h, all]
    aggregations: [count, mean, std, min, max, median, first, last, slope, recency, sum]
model: {kind: xgboost}
