"""A stored model, loaded and ready to score rows."""

import numpy as np
from scipy.sparse import csr_matrix

from ehrscale.core.errors import StoreError
from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import calibrated
from ehrscale.models.spec import learner_of
from ehrscale.models.targets import target_for
from ehrscale.store.parts import Parts
from ehrscale.store.results import ModelRecord

_MADE_UP_ROWS = 10


class Scorer:
    """A learner's predictor, with the calibration that was fitted after it.

    Args:
        parts: The store's files.
        record: The model.
        threads: How many its scoring may use.

    Attributes:
        target: What the model predicts.
        predictor: The model before calibration.

    Raises:
        StoreError: If an edit to a user's learner has changed what the model gives.
    """

    def __init__(self, parts: Parts, record: ModelRecord, threads: int) -> None:
        self.target = target_for(record.label_type, record.classes)
        content = bytes(parts.open(record.weights).read())
        self.predictor = learner_of(record.spec["kind"]).load(content, threads)
        self._calibration = record.calibration
        self._column_count = record.columns.rows
        if record.made_up_scores and not _agree(self._score_made_up_rows(), record.made_up_scores):
            raise StoreError(
                f"The code of the learner '{record.spec['kind']}', or of one inside it, has "
                "changed since this model was trained, and gives other scores. Load the file as "
                "it was, or run the pipeline again."
            )

    def made_up_scores(self) -> list[float]:
        """Score some made-up rows, to tell later whether the learner's code still means the same.

        Returns:
            The scores, before calibration. Empty if they differ from one call to the next.
        """
        scores = self._score_made_up_rows()
        return scores if _agree(scores, self._score_made_up_rows()) else []

    def _score_made_up_rows(self) -> list[float]:
        scores = self.predictor.scores(_made_up_rows(self._column_count))
        return list(np.nan_to_num(scores).ravel().tolist())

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


def _made_up_rows(columns: int) -> csr_matrix:
    """Stored models hold their scores of these rows, so the rows must never change."""
    values = np.array([0, 1, 0, 2, 0, 0, 5, 0, 40, 1, 150], np.float32)
    row, column = np.indices((_MADE_UP_ROWS, columns))
    return csr_matrix(values[(row + (row + 1) * column) % len(values)])


def _agree(scores: list[float], others: list[float]) -> bool:
    """Another processor or library may round in another way."""
    return len(scores) == len(others) and np.allclose(scores, others, rtol=1e-4, atol=1e-6)
