"""A stored model, loaded and ready to score rows."""

import numpy as np
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import calibrated
from ehrscale.models.spec import learner_of
from ehrscale.models.targets import target_for
from ehrscale.store.manifest import ModelRecord
from ehrscale.store.parts import Parts


class Scorer:
    """A learner's predictor, with the calibration that was fitted after it.

    Args:
        parts: The store's files.
        record: The model.
        threads: How many its scoring may use.

    Attributes:
        target: What the model predicts.
        predictor: The model before calibration.
    """

    def __init__(self, parts: Parts, record: ModelRecord, threads: int) -> None:
        self.target = target_for(record.label_type, record.classes)
        content = bytes(parts.open(record.weights).read())
        self.predictor = learner_of(record.spec["kind"]).load(content, threads)
        self._calibration = record.calibration

    def scores(self, values: csr_matrix) -> Array:
        """Score some rows.

        Args:
            values: Any number of sparse rows of the model's columns.

        Returns:
            A calibrated risk or a number for each row. For class labels, rows by classes.
        """
        if not values.shape[0]:
            return np.empty(0, np.float32)
        scores = self.predictor.scores(values)
        return calibrated(scores, self._calibration) if self._calibration else scores
