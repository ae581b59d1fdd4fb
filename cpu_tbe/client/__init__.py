"""A client for `cpu-tbe serve`. It imports no Numba, so it starts quickly."""

from cpu_tbe.client.api import Client, Embeddings, Matches, Predictions
from cpu_tbe.client.errors import OutcomeUnknown, ServerError, Unreachable

__all__ = ["Client", "Embeddings", "Matches", "OutcomeUnknown", "Predictions", "ServerError", "Unreachable"]
