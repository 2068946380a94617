"""Whether a family still means what it meant when a block was fitted.

Code is moved and reworded for many reasons, so a change to it is never enough to refuse a stored
fit. Values decide: those of a made-up history for a built-in family, and those of the version's
own rows for a plugin, which made-up codes might not touch.
"""

import polars as pl

from ehrscale.core.errors import StoreError
from ehrscale.core.events import SortedEvents, sort_events
from ehrscale.core.fingerprints import fingerprint
from ehrscale.core.schema import BIRTH_CODE, EVENT_COLUMNS, TIME, conform
from ehrscale.core.spec import is_built_in
from ehrscale.features.base import Family, family_of
from ehrscale.features.fitted import FittedBlock, FittedFeatures
from ehrscale.store.cells import read_state
from ehrscale.store.events import StoredEvents
from ehrscale.store.keys import plugin_key, reuse_key
from ehrscale.store.manifest import PipelineManifest
from ehrscale.store.matrix import StoredMatrix, read_rows
from ehrscale.store.parts import Parts
from ehrscale.store.rows import row_partitions

_HOUR = 3_600_000_000


def extraction_key(family: Family) -> str:
    """Make the key of all that decides a family's cells, but for its state and the events.

    Args:
        family: Any family.

    Returns:
        A key of its code and settings. `min_prevalence` and `max_codes` only choose columns, and
        are left out.
    """
    settings = family.model_dump(mode="json", exclude={"min_prevalence", "max_codes"})
    return reuse_key(FittedFeatures, type(family), settings)


def behaviour_fingerprint(family: Family) -> str:
    """Fingerprint what a family computes, in a way that outlasts an upgrade of ehrscale.

    Args:
        family: Any family.

    Returns:
        A hash of a built-in family's values on the made-up history, or of a plugin's own code.
    """
    if not is_built_in(type(family)):
        return plugin_key(type(family))
    every_code = family.model_copy(update={"codes": ("*",), "exclude": (), "groups": {}})
    block = FittedBlock(every_code, family.made_up_state())
    entries = [
        (int(row), cells.codes[code].as_py(), cells.windows[window].as_py(), str(values.tolist()))
        for history in block.histories(*_made_up_history())
        for cells in every_code.extract(history, block.state)
        for row, code, window, values in zip(
            cells.row, cells.code, cells.window, cells.values.T, strict=True
        )
    ]
    return fingerprint(sorted(entries))


def load_block(parts: Parts, manifest: PipelineManifest, name: str) -> FittedBlock:
    """Load a stored block, to apply it to other events.

    Args:
        parts: The store's parts.
        manifest: The version.
        name: The block's name.

    Returns:
        The block.

    Raises:
        StoreError: If today's code would compute other values than those that were fitted on.
    """
    record = manifest.features[name]
    family = family_of(record.spec)
    block = FittedBlock(family, read_state(parts, record.state))
    if (
        extraction_key(family) == record.kernels
        or behaviour_fingerprint(family) == record.behaviour
    ):
        return block
    if is_built_in(type(family)):
        raise StoreError(
            f"This ehrscale computes the block '{name}' differently from the one that fitted "
            f"{manifest.reference} (ehrscale {manifest.libraries.get('ehrscale')}). Its stored "
            "features still open. For new data, use that release, or run its pipeline again."
        )
    if not _gives_stored_values(parts, manifest, name, block):
        raise StoreError(
            f"The code of the family '{family.kind}' has changed since {manifest.reference} was "
            "fitted, and gives other values. For new data, load the file as it was, or run the "
            "pipeline again."
        )
    return block


def _gives_stored_values(
    parts: Parts, manifest: PipelineManifest, name: str, block: FittedBlock
) -> bool:
    assert manifest.cohort
    columns = parts.read_frame(manifest.features[name].columns)
    if not set(columns["aggregation"]) <= {measure.name for measure in block.family.measures}:
        return False
    features = FittedFeatures({name: block}, columns)
    stored = StoredMatrix(parts, manifest.features, columns)
    events = StoredEvents.of(parts, manifest.events)
    for number, partition in enumerate(row_partitions(manifest.cohort)):
        rows = read_rows(parts, partition)
        if rows.is_empty():
            continue
        now = features.transform(events.of_subjects(partition.subjects).read(), rows)
        then = stored.read((number, rows)).values
        # A measured 0 differs from an empty cell, which only the counts of entries show.
        if now.nnz != then.nnz or (now != then).nnz:
            return False
    return True


def _made_up_history() -> tuple[SortedEvents, pl.DataFrame]:
    """Stored versions hold the fingerprints of this history's values, so it must never change."""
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
    history = sort_events(conform(frame, EVENT_COLUMNS))
    times = pl.DataFrame({"prediction_time": [-1, 0, _HOUR], "stay_start": -48 * _HOUR}).cast(TIME)
    return history, times.with_columns(subject_id=0)
