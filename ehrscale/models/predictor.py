"""What a trained model can be asked."""

from abc import ABC, abstractmethod

import polars as pl
from scipy.sparse import csr_matrix

from ehrscale.kernels.jit import Array
from ehrscale.store.results import LearnedRule


class Predictor(ABC):
    """A trained model in memory. It must give scores, and may also explain itself.

    Rows are sparse, with the columns that the model was trained on. An absent cell is empty.
    """

    @abstractmethod
    def scores(self, values: csr_matrix) -> Array:
        """Score some rows, before any calibration.

        Args:
            values: At least one row.

        Returns:
            A risk or a number for each row. For class labels, rows by classes.
        """

    def facts(self, values: csr_matrix, labels: Array) -> dict[str, float]:
        """Give further figures for a run's summary, such as the number of rules.

        Args:
            values: A sample of the held-out rows.
            labels: Their labels, as numbers.

        Returns:
            The figures by name. Most models have none.
        """
        return {}

    def rules(self, columns: pl.DataFrame) -> list[LearnedRule]:
        """Put the model into words, if it is a list of rules.

        Args:
            columns: The model's columns, each with its description in `words`.

        Returns:
            The rules in the order in which they are tried. Empty for any other model.
        """
        return []

    def weights(self) -> Array | None:
        """Say how likely each column was to be tried for a split.

        Returns:
            A weight for each column, or None if the model does not draw columns by weight.
        """
        return None

    def contributions(self, values: csr_matrix) -> Array | None:
        """Say what each cell adds to its row's log-odds.

        Args:
            values: The rows to explain.

        Returns:
            SHAP values, rows by columns, or None if the model cannot give them.
        """
        return None

    def explanation(self) -> pl.DataFrame | None:
        """Say what the model expects of each column, with the outcome and without.

        Returns:
            A row for each column, or None if the model does not reconstruct its input.
        """
        return None

    def inputs(self, values: csr_matrix) -> csr_matrix:
        """Put cells on the scale of `explanation`.

        Args:
            values: Rows as they are stored.

        Returns:
            The same cells, as the model sees them.
        """
        return values
