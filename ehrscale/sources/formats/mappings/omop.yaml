# OMOP CDM 5.3 and 5.4. A path is a table's name, and a table that an extract lacks is passed over.
# The concept 0 means unmapped, so the source's own value stands in. A midnight is a date.
required: [person]
every_table: {subject: person_id, integers: ["*_id", "*_of_birth"], precision: mixed}
tables:
  - name: birth
    path: person
    event: MEDS_BIRTH
    time: ["{?birth_datetime}", "{year_of_birth}-{?month_of_birth|7}-{?day_of_birth|1}"]
    recode: {month_of_birth: {0: ""}, day_of_birth: {0: ""}}
    precision: time
  - name: gender
    path: person
    static: true
    code: "GENDER//{gender_concept_id}"
    recode: {gender_concept_id: {8507: M, 8532: F, 0: ""}}
    skip_empty: true
  - name: race
    path: person
    static: true
    code: "RACE//{race_concept_id}"
    recode: {race_concept_id: {0: ""}}
    skip_empty: true
  - name: ethnicity
    path: person
    static: true
    code: "ETHNICITY//{ethnicity_concept_id}"
    recode: {ethnicity_concept_id: {0: ""}}
    skip_empty: true
  - name: death
    path: death
    event: MEDS_DEATH
    time: ["{?death_datetime}", death_date]
  - name: observation_start
    path: observation_period
    event: OBSERVATION_START
    time: observation_period_start_date
    precision: time
    join: {path: person, on: person_id, only_matched: true}
  - name: observation_end
    path: observation_period
    event: OBSERVATION_END
    time: observation_period_end_date
    join: {path: person, on: person_id, only_matched: true}
  - name: visit_starts
    path: visit_occurrence
    time: ["{?visit_start_datetime}", visit_start_date]
    code: "VISIT//{visit_concept_id}"
    code_otherwise: "VISIT//SOURCE//{?visit_source_value|UNK}"
    recode: {visit_concept_id: {0: ""}}
  - name: visit_ends
    path: visit_occurrence
    time: ["{?visit_end_datetime}", visit_end_date]
    code: "VISIT_END//{visit_concept_id}"
    skip_empty: true
  - name: visit_details
    path: visit_detail
    time: ["{?visit_detail_start_datetime}", visit_detail_start_date]
    code: "VISIT_DETAIL//{visit_detail_concept_id}"
    code_otherwise: "VISIT_DETAIL//SOURCE//{?visit_detail_source_value|UNK}"
    recode: {visit_detail_concept_id: {0: ""}}
  - name: conditions
    path: condition_occurrence
    time: ["{?condition_start_datetime}", condition_start_date]
    code: "CONDITION//{condition_concept_id}"
    code_otherwise: "CONDITION//SOURCE//{?condition_source_value|UNK}"
    recode: {condition_concept_id: {0: ""}}
    # Claims, bills and discharge records are written after their visit, whatever their date.
    known_time: &visit_end ["{?visit_end_datetime}", "{?visit_end_date}"]
    join:
      path: visit_occurrence
      on: visit_occurrence_id
      several: smallest
      for_rows:
        - "{?visit_occurrence_id}": &given {empty: false}
          "{?condition_type_concept_id}": &billed [
            32019, 32810, 32812, 32821, 32823, 32824, 32844, 32845, 32846, 32853, 32854, 32855,
            32859, 32860, 32861, 32871, 32872, 32873, 38000183, 38000184, 38000185, 38000186,
            38000187, 38000188, 38000189, "3800019?", "3800020?", "3800021?", "3800022?",
            "3800023?", 38000248, 38000249, "3800025?", "3800026?", 44786627, 44786629, 44786630,
            44786631]
        - "{?visit_occurrence_id}": *given
          "{?condition_status_concept_id}": [32896, 32903, 32909, 4230359]    # At discharge.
  - name: drugs
    path: drug_exposure
    time: ["{?drug_exposure_start_datetime}", drug_exposure_start_date]
    code: "DRUG//{drug_concept_id}"
    code_otherwise: "DRUG//SOURCE//{?drug_source_value|UNK}"
    recode: {drug_concept_id: {0: ""}}
    known_time: *visit_end
    join: {path: visit_occurrence, on: visit_occurrence_id, several: smallest,
           for_rows: {"{?visit_occurrence_id}": *given, "{?drug_type_concept_id}": *billed}}
  - name: procedures
    path: procedure_occurrence
    time: ["{?procedure_datetime}", procedure_date]
    code: "PROCEDURE//{procedure_concept_id}"
    code_otherwise: "PROCEDURE//SOURCE//{?procedure_source_value|UNK}"
    recode: {procedure_concept_id: {0: ""}}
    known_time: *visit_end
    join: {path: visit_occurrence, on: visit_occurrence_id, several: smallest,
           for_rows: {"{?visit_occurrence_id}": *given, "{?procedure_type_concept_id}": *billed}}
  - name: devices
    path: device_exposure
    time: ["{?device_exposure_start_datetime}", device_exposure_start_date]
    code: "DEVICE//{device_concept_id}"
    code_otherwise: "DEVICE//SOURCE//{?device_source_value|UNK}"
    recode: {device_concept_id: {0: ""}}
    known_time: *visit_end
    join: {path: visit_occurrence, on: visit_occurrence_id, several: smallest,
           for_rows: {"{?visit_occurrence_id}": *given, "{?device_type_concept_id}": *billed}}
  - name: specimens
    path: specimen
    time: ["{?specimen_datetime}", specimen_date]
    code: "SPECIMEN//{specimen_concept_id}"
    code_otherwise: "SPECIMEN//SOURCE//{?specimen_source_value|UNK}"
    recode: {specimen_concept_id: {0: ""}}
  - name: measurements
    path: measurement
    time: ["{?measurement_datetime}", measurement_date]
    code: "MEASUREMENT//{measurement_concept_id}"
    code_otherwise: "MEASUREMENT//SOURCE//{?measurement_source_value|UNK}"
    recode:
      measurement_concept_id: {0: ""}
      value_as_concept_id: {0: ""}
      # The commonest units go by their usual names, and all others by their concept.
      unit_concept_id: &units {
        0: "", 8482: pH, 8541: /min, 8554: "%", 8564: pg, 8582: cm, 8583: fL, 8636: g/L, 8645: U/L,
        8713: g/dL, 8723: mg/g, 8748: ug/L, 8749: umol/L, 8751: mg/L, 8753: mmol/L, 8815: "10*6/uL",
        8837: ug/dL, 8840: mg/dL, 8842: ng/mL, 8845: pg/mL, 8848: "10*3/uL", 8876: "mm[Hg]",
        9529: kg, 9531: kg/m2, 586323: Cel}
      operator_concept_id: {4171756: "<", 4171754: "<=", 4172704: ">", 4171755: ">=", 0: ""}
    bound: ["{?operator_concept_id}", "{?value_source_value}"]
    value: [value_as_number, "concept {value_as_concept_id}"]
    value_otherwise: "{?value_source_value}"
    unit: [unit_concept_id, "{?unit_source_value}"]
    known_time: *visit_end
    join: {path: visit_occurrence, on: visit_occurrence_id, several: smallest,
           for_rows: {"{?visit_occurrence_id}": *given, "{?measurement_type_concept_id}": *billed}}
  - name: observations
    path: observation
    time: ["{?observation_datetime}", observation_date]
    code: "OBSERVATION//{observation_concept_id}"
    code_otherwise: "OBSERVATION//SOURCE//{?observation_source_value|UNK}"
    recode: {observation_concept_id: {0: ""}, value_as_concept_id: {0: ""}, unit_concept_id: *units}
    value: [value_as_number, "concept {value_as_concept_id}"]
    value_otherwise: "{?value_as_string}"
    unit: [unit_concept_id, "{?unit_source_value}"]
    known_time: *visit_end
    join: {path: visit_occurrence, on: visit_occurrence_id, several: smallest,
           for_rows: {"{?visit_occurrence_id}": *given, "{?observation_type_concept_id}": *billed}}
dictionaries:
  - path: concept
    code: concept_id
    description: concept_name
    integers: "*_id"
    under: [CONDITION, DRUG, PROCEDURE, DEVICE, SPECIMEN, MEASUREMENT, OBSERVATION,
            VISIT, VISIT_END, VISIT_DETAIL, GENDER, RACE, ETHNICITY]
  - path: concept_ancestor
    code: descendant_concept_id
    parent: ancestor_concept_id
    integers: "*_id"
    under: [CONDITION, DRUG, PROCEDURE, DEVICE, SPECIMEN, MEASUREMENT, OBSERVATION,
            VISIT, VISIT_END, VISIT_DETAIL]
