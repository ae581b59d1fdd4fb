"""A client for `cpu-tbe serve`. It imports no Numba, so it starts quickly."""

from cpu_tbe.client.api import Client
from cpu_tbe.client.errors import OutcomeUnknown, ServerError, Unreachable
from cpu_tbe.client.reads import Embeddings, Matches, Predictions

__all__ = ["Client", "Embeddings", "Matches", "OutcomeUnknown", "Predictions", "ServerError", "Unreachable"]
