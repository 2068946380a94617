"""Whether a family still means what it meant when a block was fitted.

Source code changes for many reasons, so this compares values, on one made-up history.
Stored versions hold its result: the history must never change.
"""

import polars as pl

from ehrscale.core.errors import StoreError
from ehrscale.core.events import EventSorter
from ehrscale.core.schema import BIRTH_CODE, EVENT_COLUMNS, TIME, conform
from ehrscale.core.spec import fingerprint
from ehrscale.features.base import Family, family_of
from ehrscale.features.history import History
from ehrscale.store.manifest import Manifest

_HOUR = 3_600_000_000


def behaviour(family: Family) -> str:
    if not family.is_built_in:  # Made-up codes and values may not touch what it depends on.
        return fingerprint(family.sources(own=True))
    hours = [0, 0, 1, 2, 3, 6, 12, *(24 * days for days in (1, 1, 2, 7, 30, 90, 365, 730, 4000))]
    events = [(-h * _HOUR, "value", (i * 37 % 11) / 4 - 1, None, None) for i, h in enumerate(hours)]
    rows = [
        *events,
        *((-h * _HOUR, "event", None, None, None) for h in hours[2::2]),
        (-_HOUR, "value", 9, None, _HOUR),
        (-400_000 * _HOUR, BIRTH_CODE, None, None, None),
        (None, "number", 2.5, None, None),
        (None, "level", None, "high", None),
    ]
    frame = pl.DataFrame(rows, list(EVENT_COLUMNS), orient="row").with_columns(subject_id=0)
    history = EventSorter(conform(frame, EVENT_COLUMNS)).sorted()
    times = pl.DataFrame({"prediction_time": [-1, 0, _HOUR], "stay_start": -48 * _HOUR}).cast(TIME)
    every_code = family.model_copy(update={"codes": ("*",), "exclude": (), "groups": {}})
    found = [
        (int(row), cells.codes[code].as_py(), cells.windows[window].as_py(), str(values.tolist()))
        for cells in every_code.cells(
            History.of(history, times.with_columns(subject_id=0)), family.probe_state()
        )
        for row, code, window, values in zip(
            cells.row, cells.code, cells.window, cells.values.T, strict=True
        )
    ]
    return fingerprint(sorted(found))


def fitted_family(manifest: Manifest, block: str) -> Family:
    """A stored block's family, if it would compute the values that were fitted on."""
    record = manifest.features[block]
    family = family_of(record.spec)
    if family.extraction != record.kernels and behaviour(family) != record.behaviour:
        if not family.is_built_in:
            raise StoreError(
                f"The file of the family '{family.kind}' has changed since {manifest.reference} "
                "was fitted. For new data, load the file as it was, or run the pipeline again."
            )
        raise StoreError(
            f"This ehrscale computes the block '{block}' differently from the one that fitted "
            f"{manifest.reference} (ehrscale {manifest.libraries.get('ehrscale')}). Its stored "
            "features still open. For new data, use that release, or run its pipeline again."
        )
    return family
