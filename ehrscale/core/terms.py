"""The words that manifests share with the data. Reading a manifest imports no table library."""

from typing import Literal

IdType = Literal["integer", "text"]
LabelType = Literal["boolean", "class", "number"]
Split = Literal["train", "tuning", "held_out"]


def has_risk_labels(label_type: LabelType | None) -> bool:
    """Tell whether a model of a cohort would predict a risk.

    Args:
        label_type: The cohort's, which is None if it has no labels.

    Returns:
        True for boolean labels.
    """
    return label_type == "boolean"
