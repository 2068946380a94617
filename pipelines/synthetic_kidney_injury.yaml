# Acute kidney injury after the first 48 hours of a stay, on synthetic records.
name: synthetic_kidney_injury
events: {format: synthetic, scenario: hospital, subjects: 5000}
cohort:
  kind: acute_kidney_injury
  creatinine: LAB//creatinine
  admission: HOSPITAL_ADMISSION
  discharge: HOSPITAL_DISCHARGE
features:
  who: {kind: demographics}
  stay:
    kind: windowed
    codes: ["VITAL//*", "LAB//*"]
    windows: [12h, stay]
    aggregations: [mean, min, max, last, slope]
model: {kind: xgboost}
