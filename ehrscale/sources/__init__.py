"""Outside formats, read as batches of events, labels and splits."""

from ehrscale.sources.base import Source, source_of
from ehrscale.sources.formats.meds import Meds
from ehrscale.sources.formats.physionet import PhysioNet2012
from ehrscale.sources.formats.schemas import Mimic, Omop
from ehrscale.sources.formats.stored import Stored
from ehrscale.sources.formats.synthetic import Synthetic
from ehrscale.sources.formats.tables import TableMap, Tables

__all__ = [
    "Meds",
    "Mimic",
    "Omop",
    "PhysioNet2012",
    "Source",
    "Stored",
    "Synthetic",
    "TableMap",
    "Tables",
    "source_of",
]
