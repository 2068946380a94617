"""Neural networks on a matrix of codes by time.

Imports run one way: `spec`, `fitting`, `predictor`, `layers`, `batches`. The middle three need the
`neural` extra, so `spec` imports them only when a network is trained or loaded.
"""

from ehrscale.models.learners.neural.spec import Autoencoder, Network

__all__ = ["Autoencoder", "Network"]
