"""Learners. They take batches of sparse rows, and know nothing of the store."""

from ehrscale.models.boosting import XGBoost
from ehrscale.models.spec import Learner

__all__ = ["Learner", "XGBoost"]
