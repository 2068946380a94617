"""Outside formats, read as batches of events, labels and splits."""

from ehrscale.sources.base import Source, source_of
from ehrscale.sources.meds import Meds
from ehrscale.sources.physionet import PhysioNet2012
from ehrscale.sources.synthetic import Synthetic
from ehrscale.sources.table import LongTable, Tables

__all__ = ["LongTable", "Meds", "PhysioNet2012", "Source", "Synthetic", "Tables", "source_of"]
