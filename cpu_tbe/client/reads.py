"""The client's methods that read a model, and what they return."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.client import wire
from cpu_tbe.client.raw_values import RawRequest
from cpu_tbe.client.transport import Transport
from cpu_tbe.errors import InvalidInput
from cpu_tbe.model.inputs.columns import Columns, Context, RawColumns
from cpu_tbe.system.arrays import Floats


@dataclass(frozen=True)
class Predictions:
    predictions: Floats  # [batch]
    snapshot: int
    revision: int
    position: int | None = None  # in its stream, if the server is a replica
    stale: bool = False


@dataclass(frozen=True)
class Embeddings:
    embeddings: dict[str, Floats]  # each [batch, dim]
    snapshot: int
    revision: int
    position: int | None = None  # in its stream, if the server is a replica
    stale: bool = False


class Reads:
    def __init__(self, http: Transport, model: str) -> None:
        self._http = http
        self._v1, self._infer = f"/v1/models/{quote(model, safe='')}", f"/v2/models/{quote(model, safe='')}/infer"

    def predict(
        self,
        columns: Columns | None = None,
        context: Context | None = None,
        *,
        ids: wire.Ids | None = None,
        dense: ArrayLike | None = None,
    ) -> Predictions:
        """Scores for raw `columns`, as `Model.predict` takes them; or, as binary tensors, for `ids` and `dense`.

        `ids` maps each feature to row numbers: [batch], [batch, ids in a bag], or a tuple (values, offsets) or
        (values, offsets, weights). `dense` is [batch, columns], already transformed.
        """
        if _is_raw(columns, context, ids, dense):
            body = RawRequest(self.status).instances(RawColumns(columns, context), with_dense=True)
            reply = self._read("predict", body)
            return Predictions(np.array(reply["predictions"], np.float32), *_version(reply))
        outputs, reply = self._infer_binary(ids or {}, dense, ["score"])
        return Predictions(outputs["score"], *_version(reply))

    def lookup(
        self, columns: Columns | None = None, context: Context | None = None, *, ids: wire.Ids | None = None
    ) -> Embeddings:
        """Pooled embeddings of the features given, as raw `columns` or as `ids`; see `predict`."""
        if _is_raw(columns, context, ids, None):
            request, raw = RawRequest(self.status), RawColumns(columns, context)
            reply = self._read("lookup", request.instances(raw, with_dense=False))
            arrays = {name: np.array(rows, np.float32) for name, rows in reply["embeddings"].items()}
            if not any(map(len, arrays.values())):  # JSON without rows names no column, and shows no dim
                arrays = {name: np.empty((0, f["dim"]), np.float32) for name, f in request.named(raw).items()}
            return Embeddings(arrays, *_version(reply))
        outputs, reply = self._infer_binary(ids or {}, None, list(ids or {}))
        return Embeddings(outputs, *_version(reply))

    def status(self) -> dict[str, Any]:
        """The model's tables, features and live state."""
        return wire.decode_json(self._http.send(self._v1).content)

    def _read(self, verb: str, body: bytes) -> dict[str, Any]:
        return wire.decode_json(self._http.send(f"{self._v1}:{verb}", lambda: body, wire.JSON).content)

    def _infer_binary(
        self, ids: wire.Ids, dense: ArrayLike | None, outputs: list[str]
    ) -> tuple[dict[str, Floats], dict[str, Any]]:
        body, headers = wire.encode_tensors(ids, dense, outputs)
        results, reply = wire.decode_tensors(self._http.send(self._infer, lambda: body, headers))
        return results, reply["parameters"] | {"snapshot": int(reply["model_version"])}


def _version(reply: Mapping[str, Any]) -> tuple[int, int, int | None, bool]:
    """Which weights answered."""
    return reply["snapshot"], reply["revision"], reply.get("position"), reply.get("stale", False)


def _is_raw(columns: object, context: object, ids: object, dense: object) -> bool:
    if (columns is None) == (ids is None) or (dense if ids is None else context) is not None:
        raise InvalidInput("give either raw columns, with any context, or `ids`, with any `dense`")
    return ids is None
