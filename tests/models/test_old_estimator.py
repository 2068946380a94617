"""An estimator that older libraries stored gives the predictions that it gave."""

from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from ehrscale import Estimator


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_old_trees_and_splines_are_migrated():
    stored = dict(np.load(Path(__file__).parent / "old_estimator/model.npz"))
    arrays = stored | {"_label_type": np.array("boolean")}
    probabilities = Estimator.predict(arrays, csr_matrix(stored["rows"]))
    assert probabilities == pytest.approx(stored["probabilities"], abs=1e-12)
