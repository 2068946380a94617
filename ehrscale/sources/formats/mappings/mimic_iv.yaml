# MIMIC-IV. A path is a table's name, and a table that an extract lacks is passed over.
required: [patients, admissions]
# No code of MIMIC is NA, which is how R writes an empty cell.
every_table: {subject: subject_id, also_empty: [NA],
              integers: ["*_id", "*itemid", "anchor_*", icd_version]}
tables:
  - {name: gender, path: patients, static: true, code: "GENDER//{gender}", skip_empty: true}
  - {name: birth, path: patients, event: MEDS_BIRTH,
     origin: "{anchor_year}-01-01", time: "-{anchor_age}", elapsed: y}
  - {name: death, path: patients, event: MEDS_DEATH, time: deathtime, precision: time,
     skip_empty: true, join: {path: admissions, on: subject_id, several: smallest}}
  - {name: death_elsewhere, path: patients, event: MEDS_DEATH, time: dod, precision: date,
     skip_empty: true, join: {path: admissions, on: subject_id, several: smallest},
     where: {deathtime: {empty: true}}}
  - {name: admission, path: admissions, time: admittime, precision: time,
     code: "HOSPITAL_ADMISSION//{admission_type|UNK}//{admission_location|UNK}"}
  - {name: admission_facts, path: admissions, time: admittime, precision: time,
     columns: [insurance, language, marital_status, race], code: "ADMITTED_WITH//{column}//{cell}"}
  # Some deaths are stamped hours after their discharge. Such a stay ends with the death.
  - {name: discharge, path: admissions, time: [deathtime, dischtime], precision: time,
     code: "HOSPITAL_DISCHARGE//{discharge_location|UNK}", skip_empty: true}
  - {name: hospital_death, path: admissions, event: HOSPITAL_DEATH, time: deathtime,
     precision: time, skip_empty: true}
  # Only those who are then admitted have this row, so it would foretell the admission.
  - {name: emergency, path: admissions, event: ED_REGISTRATION, time: edregtime,
     known_time: admittime, precision: time, skip_empty: true}
  # Billing codes are assigned after the stay, so they count from its end, whatever their date.
  - {name: diagnoses, path: diagnoses_icd, code: "DIAGNOSIS//ICD//{icd_version}//{icd_code}",
     time: [deathtime, dischtime], precision: time, join: {path: admissions, on: hadm_id}}
  - {name: procedures, path: procedures_icd, code: "PROCEDURE//ICD//{icd_version}//{icd_code}",
     time: ["{?chartdate}", dischtime], known_time: [deathtime, dischtime], precision: mixed,
     join: {path: admissions, on: hadm_id}}
  - {name: drg, path: drgcodes, code: "DRG//{drg_type}//{drg_code}",
     time: [deathtime, dischtime], precision: time, join: {path: admissions, on: hadm_id}}
  - {name: hcpcs, path: hcpcsevents, code: "HCPCS//{hcpcs_cd}", time: chartdate, precision: mixed,
     known_time: [deathtime, dischtime], join: {path: admissions, on: hadm_id}}
  - {name: labs, path: labevents, code: "LAB//{itemid}", time: charttime, known_time: storetime,
     precision: time, value: valuenum, value_otherwise: value,
     bound: [value, "{?comments}"], unit: valueuom,
     recode: {value: {___: ""}}}
  # A sample has a row for each test, organism and antibiotic, so their number tells what will grow.
  - {name: cultures, path: microbiologyevents, code: "CULTURE//{spec_itemid}",
     time: [charttime, chartdate], precision: mixed, one_per: "{?micro_specimen_id}"}
  - {name: organisms, path: microbiologyevents, code: "ORGANISM//{org_itemid}", skip_empty: true,
     time: [charttime, chartdate], known_time: [storetime, storedate, dischtime], precision: mixed,
     one_per: "{?micro_specimen_id}", join: {path: admissions, on: hadm_id}}
  - {name: outpatient, path: omr, code: "OMR//{result_name}", time: chartdate, precision: date,
     value_otherwise: result_value}
  # Some orders are entered hours after the start that they state.
  - {name: prescriptions, path: prescriptions, code: "PRESCRIPTION//{drug}", time: starttime,
     known_time: entertime, precision: time, skip_empty: true,
     join: {path: pharmacy, on: pharmacy_id, several: smallest}}
  - {name: administrations, path: emar, code: "MEDICATION//{medication}//{event_txt|UNK}",
     time: charttime, known_time: storetime, precision: time, skip_empty: true}
  - {name: services, path: services, code: "SERVICE//{curr_service}", time: transfertime,
     precision: time}
  - {name: transfers, path: transfers, code: "TRANSFER//{eventtype}//{careunit}", time: intime,
     precision: time, skip_empty: true}
  - {name: icu_admission, path: icustays, code: "ICU_ADMISSION//{first_careunit|UNK}",
     time: intime, precision: time}
  - {name: icu_discharge, path: icustays, code: "ICU_DISCHARGE//{last_careunit|UNK}",
     time: outtime, precision: time, skip_empty: true}
  - {name: charts, path: chartevents, code: "CHART//{itemid}", time: charttime,
     known_time: storetime, precision: time, value: valuenum, value_otherwise: value,
     unit: valueuom,
     recode: {value: {___: ""}}}
  # An amount is known once its infusion has ended.
  - {name: infusion_starts, path: inputevents, code: "INPUT_START//{itemid}", time: starttime,
     known_time: storetime, precision: time, value: rate, unit: rateuom,
     where: {statusdescription: {none_of: Rewritten}}}
  - {name: inputs, path: inputevents, code: "INPUT//{itemid}", time: endtime,
     known_time: storetime, precision: time, value: amount, unit: amountuom, skip_empty: true,
     where: {statusdescription: {none_of: Rewritten}}}
  - {name: outputs, path: outputevents, code: "OUTPUT//{itemid}", time: charttime,
     known_time: storetime, precision: time, value: value, unit: valueuom}
  # Its value is the procedure's length, which lies in the future.
  - {name: icu_procedures, path: procedureevents, code: "ICU_PROCEDURE//{itemid}", time: starttime,
     known_time: storetime, precision: time, where: {statusdescription: {none_of: Rewritten}}}
  - {name: icu_dates, path: datetimeevents, code: "CHART//{itemid}", time: charttime,
     known_time: storetime, precision: time}
# A bad row of a table that gives events too is counted there.
dictionaries:
  - {path: d_labitems, code: "LAB//{itemid}", description: "{label} ({fluid})"}
  - {path: d_items, code: itemid, description: label,
     under: [CHART, INPUT, INPUT_START, OUTPUT, ICU_PROCEDURE]}
  - {path: d_icd_diagnoses, code: "DIAGNOSIS//ICD//{icd_version}//{icd_code}",
     description: long_title}
  - {path: d_icd_procedures, code: "PROCEDURE//ICD//{icd_version}//{icd_code}",
     description: long_title}
  - {path: d_hcpcs, code: "HCPCS//{code}", description: [long_description, short_description]}
  - {path: drgcodes, code: "DRG//{drg_type}//{drg_code}", description: description,
     skip_bad_rows: true}
  - {path: microbiologyevents, code: "CULTURE//{spec_itemid}", description: spec_type_desc,
     skip_bad_rows: true}
  - {path: microbiologyevents, code: "ORGANISM//{org_itemid}", description: org_name,
     skip_bad_rows: true}
