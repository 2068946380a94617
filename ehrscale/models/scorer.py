"""A stored model, loaded and ready to score rows."""

import numpy as np
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.models.calibration import calibrated
from ehrscale.models.spec import Target, learner_of
from ehrscale.store.manifest import ModelRecord
from ehrscale.store.parts import Parts


class Scorer:
    def __init__(self, parts: Parts, record: ModelRecord, threads: int) -> None:
        self.target = Target(record.label_type, record.classes)
        content = bytes(parts.open(record.weights).read())
        self.predictor = learner_of(record.spec["kind"]).load(content, threads)
        self._calibration = record.calibration

    def scores(self, values: csr_matrix) -> Array:
        if not values.shape[0]:
            return np.empty(0, np.float32)
        scores = self.predictor.scores(values)
        return calibrated(scores, self._calibration) if self._calibration else scores
