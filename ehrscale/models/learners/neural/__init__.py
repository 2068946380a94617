"""Networks on a matrix of codes by time. Only `layers` and `fitting` need the `neural` extra."""

from ehrscale.models.learners.neural.spec import Autoencoder, Network

__all__ = ["Autoencoder", "Network"]
