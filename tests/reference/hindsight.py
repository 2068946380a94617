"""Raw tables, cut back to what they held at each subject's own moment.

Later rows are gone, and cells that are filled in later are blank. Tables are text, by lower-case
name, and have the column `now`. This follows the publishers' documentation, and not the mappings.
"""

import polars as pl

NOW = pl.col("now")


def at(*names):
    """The first of these times that is given. A date is sure to be over only at its end."""
    return pl.coalesce(_moment(pl.col(name)) for name in names)


def day_of(name):
    return _moment(pl.col(name).str.head(10))


def _moment(cell):
    timed = pl.when(cell.str.len_bytes() == 10).then(cell + " 23:59:59").otherwise(cell)
    return timed.str.head(19).str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="us")


def blank(table, until, *names):
    present = [name for name in names if name in table]
    return table.with_columns(pl.when(until <= NOW).then(pl.col(present)))


def cut_mimic(tables):
    ended = at("deathtime", "dischtime")
    stays = tables["admissions"].select("hadm_id", ended=ended)
    recorded = pl.max_horizontal(at("charttime"), at("storetime"))

    def billed(table):
        return table.join(stays, on="hadm_id").filter(pl.col("ended") <= NOW).drop("ended")

    def admissions(table):
        outcome = "dischtime", "deathtime", "discharge_location", "hospital_expire_flag"
        return blank(table, ended, *outcome).filter(at("admittime") <= NOW)

    def cultures(table):
        """Until its report, a sample is one row that says no more than that it was taken."""
        table = table.filter(pl.coalesce(at("charttime"), day_of("chartdate")) <= NOW)
        if "storetime" in table:
            reported = pl.coalesce(at("storetime"), day_of("storedate"))
        else:
            table, reported = table.join(stays, on="hadm_id"), pl.col("ended")
        sample = ["subject_id", "hadm_id", "chartdate", "charttime", "spec_itemid", "now"]
        sample += [name for name in ("micro_specimen_id", "spec_type_desc") if name in table]
        pending = table.filter((reported > NOW).fill_null(True)).select(sample).unique()
        return pl.concat([table.filter(reported <= NOW), pending], how="diagonal")

    def infusions(table):
        table = table.filter(at("storetime") <= NOW, at("starttime") <= NOW)
        # A cancelled order is never read. Any other status says how an infusion ended.
        table = table.with_columns(
            pl.when(pl.col("statusdescription") == "Rewritten").then("statusdescription")
        )
        return blank(table, at("endtime"), "endtime", "amount", "amountuom", "value", "valueuom")

    def prescriptions(table):
        if "startdate" in table:
            return blank(table, day_of("enddate"), "enddate").filter(day_of("startdate") <= NOW)
        entered = tables["pharmacy"].filter(at("entertime") <= NOW)
        table = table.join(entered, on="pharmacy_id", how="semi")
        return blank(table, at("stoptime"), "stoptime")

    def moves(table):
        later = "outtime", "los", "last_careunit", "last_wardid"
        return blank(table, at("outtime"), *later).filter(at("intime") <= NOW)

    cuts = {
        "patients": lambda t: blank(t, day_of("dod"), "dod", "dod_hosp", "dod_ssn", "expire_flag"),
        "admissions": admissions,
        "microbiologyevents": cultures,
        "prescriptions": prescriptions,
        "pharmacy": lambda t: t.filter(at("entertime") <= NOW),
        "omr": lambda t: t.filter(day_of("chartdate") <= NOW),
        "services": lambda t: t.filter(at("transfertime") <= NOW),
        **dict.fromkeys(["transfers", "icustays"], moves),
        **dict.fromkeys(["diagnoses_icd", "procedures_icd", "drgcodes"], billed),
        **dict.fromkeys(["hcpcsevents", "cptevents"], billed),
        **dict.fromkeys(["inputevents", "inputevents_mv"], infusions),
        **dict.fromkeys(["procedureevents", "procedureevents_mv"], infusions),
        **dict.fromkeys(
            ["labevents", "emar", "outputevents", "datetimeevents"],
            lambda t: t.filter(recorded <= NOW),
        ),
    }
    return {name: cut(tables[name]) for name, cut in cuts.items() if name in tables}


def cut_omop(tables):
    """In the demos every time is a date. A visit's end is blank until then."""
    cut = {"person": tables["person"]}
    starts = {
        "death": "death",
        "condition_occurrence": "condition_start",
        "drug_exposure": "drug_exposure_start",
        "device_exposure": "device_exposure_start",
        "procedure_occurrence": "procedure",
        "measurement": "measurement",
        "observation": "observation",
        "specimen": "specimen",
        "visit_occurrence": "visit_start",
        "visit_detail": "visit_detail_start",
    }
    for name, start in starts.items():
        if name in tables:
            cut[name] = tables[name].filter(day_of(f"{start}_date") <= NOW)
            end = start.replace("_start", "_end")
            if end != start:
                later = f"{end}_date", f"{end}_datetime", "stop_reason", "discharged_to_concept_id"
                cut[name] = blank(cut[name], day_of(f"{end}_date"), *later)
    # An extract that was taken then would end each running period with its latest record.
    end, yesterday = "observation_period_end_date", (NOW - pl.duration(days=1)).dt.date()
    periods = tables["observation_period"].filter(
        at("observation_period_start_date") <= NOW + pl.duration(days=1)
    )
    cut["observation_period"] = periods.with_columns(
        pl.min_horizontal(end, yesterday.cast(pl.String))
    )
    return cut
