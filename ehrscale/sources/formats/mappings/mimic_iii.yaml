# MIMIC-III. A path is a table's name, and a table that an extract lacks is passed over.
required: [patients, admissions]
# No code of MIMIC is NA, which is how R writes an empty cell.
every_table: {subject: subject_id, also_empty: [NA],
              integers: ["*_id", "*itemid", "anchor_*", icd_version]}
tables:
  - {name: gender, path: patients, static: true, code: "GENDER//{gender}", skip_empty: true}
  - {name: birth, path: patients, event: MEDS_BIRTH, time: dob, precision: time,
     where: {dob: {since: 2000-01-01}}}
  # Patients over 89 were made 300 years old at their first admission. They become 90.
  - {name: birth_over_89, path: patients, event: MEDS_BIRTH, time: dob, precision: time,
     where: {dob: {before: 2000-01-01}}, shift: 76700d}
  - {name: death, path: patients, event: MEDS_DEATH, time: deathtime, precision: time,
     skip_empty: true, join: {path: admissions, on: subject_id, several: smallest}}
  - {name: death_elsewhere, path: patients, event: MEDS_DEATH, time: dod, precision: date,
     skip_empty: true, join: {path: admissions, on: subject_id, several: smallest},
     where: {deathtime: {empty: true}}}
  - {name: admission, path: admissions, time: admittime, precision: time,
     code: "HOSPITAL_ADMISSION//{admission_type|UNK}//{admission_location|UNK}"}
  - {name: admission_facts, path: admissions, time: admittime, precision: time,
     columns: [insurance, language, marital_status, ethnicity],
     code: "ADMITTED_WITH//{column}//{cell}"}
  # Some deaths are stamped hours after their discharge. Such a stay ends with the death.
  - {name: discharge, path: admissions, time: [deathtime, dischtime], precision: time,
     code: "HOSPITAL_DISCHARGE//{discharge_location|UNK}", skip_empty: true}
  - {name: hospital_death, path: admissions, event: HOSPITAL_DEATH, time: deathtime,
     precision: time, skip_empty: true}
  # Only those who are then admitted have this row, so it would foretell the admission.
  - {name: emergency, path: admissions, event: ED_REGISTRATION, time: edregtime,
     known_time: admittime, precision: time, skip_empty: true}
  # Billing codes are assigned after the stay, and here have no time of their own.
  - {name: diagnoses, path: diagnoses_icd, code: "DIAGNOSIS//ICD//9//{icd9_code}", skip_empty: true,
     time: [deathtime, dischtime], precision: time, join: {path: admissions, on: hadm_id}}
  - {name: procedures, path: procedures_icd, code: "PROCEDURE//ICD//9//{icd9_code}",
     time: [deathtime, dischtime], precision: time, join: {path: admissions, on: hadm_id}}
  - {name: drg, path: drgcodes, code: "DRG//{drg_type}//{drg_code}",
     time: [deathtime, dischtime], precision: time, join: {path: admissions, on: hadm_id}}
  - {name: cpt, path: cptevents, code: "CPT//{cpt_cd}",
     time: [deathtime, dischtime], precision: time, join: {path: admissions, on: hadm_id}}
  - {name: labs, path: labevents, code: "LAB//{itemid}", time: charttime, precision: time,
     value: valuenum, value_otherwise: value,
     bound: value, unit: valueuom}
  # A sample has a row for each organism and antibiotic, so their number tells what will grow.
  - {name: cultures, path: microbiologyevents, code: "CULTURE//{spec_itemid}", skip_empty: true,
     time: [charttime, chartdate], precision: mixed, one_per: spec_itemid}
  # What grew is known days after the sample, and the table does not say when.
  - {name: organisms, path: microbiologyevents, code: "ORGANISM//{org_itemid}", skip_empty: true,
     time: [charttime, chartdate], known_time: [deathtime, dischtime], known_after: 3d,
     precision: mixed, one_per: spec_itemid, join: {path: admissions, on: hadm_id}}
  - {name: prescriptions, path: prescriptions, code: "PRESCRIPTION//{drug}", time: startdate,
     precision: date, skip_empty: true}
  - {name: services, path: services, code: "SERVICE//{curr_service}", time: transfertime,
     precision: time}
  - {name: transfers, path: transfers, code: "TRANSFER//{eventtype}//{curr_careunit|WARD}",
     time: intime, precision: time, skip_empty: true, where: {eventtype: {none_of: discharge}}}
  - {name: icu_admission, path: icustays, code: "ICU_ADMISSION//{first_careunit|UNK}",
     time: intime, precision: time}
  - {name: icu_discharge, path: icustays, code: "ICU_DISCHARGE//{last_careunit|UNK}",
     time: outtime, precision: time, skip_empty: true}
  - {name: charts, path: chartevents, code: "CHART//{itemid}", time: charttime,
     known_time: storetime, precision: time, value: valuenum, value_otherwise: value,
     unit: valueuom,
     where: {error: {none_of: "1"}}}
  - {name: carevue_inputs, path: inputevents_cv, code: "INPUT//{itemid}", time: charttime,
     known_time: storetime, precision: time, value: amount, unit: amountuom,
     where: {amount: {empty: false}}}
  - {name: carevue_rates, path: inputevents_cv, code: "INPUT_START//{itemid}", time: charttime,
     known_time: storetime, precision: time, value: rate, unit: rateuom,
     where: {rate: {empty: false}}}
  # A rewritten row is a cancelled order. An amount is known once its infusion has ended.
  - {name: infusion_starts, path: inputevents_mv, code: "INPUT_START//{itemid}", time: starttime,
     known_time: storetime, precision: time, value: rate, unit: rateuom,
     where: {statusdescription: {none_of: Rewritten}}}
  - {name: inputs, path: inputevents_mv, code: "INPUT//{itemid}", time: endtime,
     known_time: storetime, precision: time, value: amount, unit: amountuom, skip_empty: true,
     where: {statusdescription: {none_of: Rewritten}}}
  - {name: outputs, path: outputevents, code: "OUTPUT//{itemid}", time: charttime,
     known_time: storetime, precision: time, value: value, unit: valueuom,
     where: {iserror: {none_of: "1"}}}
  # Its value is the procedure's length, which lies in the future.
  - {name: icu_procedures, path: procedureevents_mv, code: "ICU_PROCEDURE//{itemid}",
     time: starttime, known_time: storetime, precision: time,
     where: {statusdescription: {none_of: Rewritten}}}
  - {name: icu_dates, path: datetimeevents, code: "CHART//{itemid}", time: charttime,
     known_time: storetime, precision: time, where: {error: {none_of: "1"}}}
# A bad row of a table that gives events too is counted there.
dictionaries:
  - {path: d_labitems, code: "LAB//{itemid}", description: "{label} ({fluid})"}
  - {path: d_items, code: itemid, description: label,
     under: [CHART, INPUT, INPUT_START, OUTPUT, ICU_PROCEDURE, CULTURE, ORGANISM]}
  - {path: d_icd_diagnoses, code: "DIAGNOSIS//ICD//9//{icd9_code}", description: long_title}
  - {path: d_icd_procedures, code: "PROCEDURE//ICD//9//{icd9_code}", description: long_title}
  - {path: drgcodes, code: "DRG//{drg_type}//{drg_code}", description: description,
     skip_bad_rows: true}
  - {path: cptevents, code: "CPT//{cpt_cd}", description: [description, subsectionheader],
     skip_bad_rows: true}
