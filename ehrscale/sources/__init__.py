"""Outside formats, read as batches of events, labels and splits."""

from ehrscale.sources.base import Source, source_of
from ehrscale.sources.meds import Meds
from ehrscale.sources.physionet import PhysioNet2012
from ehrscale.sources.schemas import Mimic, Omop
from ehrscale.sources.synthetic import Synthetic
from ehrscale.sources.table import TableMap, Tables

__all__ = [
    "Meds",
    "Mimic",
    "Omop",
    "PhysioNet2012",
    "Source",
    "Synthetic",
    "TableMap",
    "Tables",
    "source_of",
]
