"""Codes that only hindsight gives, which are no features by default."""

import polars as pl

from ehrscale.core.globs import matches
from ehrscale.core.schema import OBSERVATION_END
from ehrscale.features.selection import CodeOptions

# Which of these starts a visit of OMOP tells, on arrival, whether it will end in an admission.
# They are known by their codes, which also hold for OMOP that was exported to MEDS.
_EMERGENCY = "VISIT//9203"
_EMERGENCY_THEN_ADMITTED = "VISIT//262"


def hindsight_codes(options: CodeOptions, codes: pl.Series) -> list[str]:
    """Find the codes that a block must leave out because they tell of the future.

    Args:
        options: The block's choice of codes. One that it names outright is allowed.
        codes: All the codes of the events.

    Returns:
        The codes to exclude.
    """
    # An observation period often ends with the last record.
    hindsight = [OBSERVATION_END] if OBSERVATION_END in codes else []
    if _EMERGENCY_THEN_ADMITTED in codes:
        starts = pl.Series([_EMERGENCY, _EMERGENCY_THEN_ADMITTED])
        grouped = [glob for globs in options.groups.values() for glob in globs]
        hindsight += starts.filter(~matches(starts, grouped)).to_list()
    return [code for code in hindsight if code not in options.codes]
