"""The words that manifests share with the data. Reading a manifest imports no table library."""

from typing import Literal

IdType = Literal["integer", "text"]
LabelType = Literal["boolean", "class", "number"]
Split = Literal["train", "tuning", "held_out"]
