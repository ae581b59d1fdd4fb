"""The client's methods that read a model, and what they return."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import quote

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.client import wire
from cpu_tbe.client.raw_values import RawRequest
from cpu_tbe.client.transport import Transport
from cpu_tbe.embedding.keys import IdLists, Keys, id_lists
from cpu_tbe.errors import BadValue, InvalidInput, UnknownName
from cpu_tbe.inputs.columns import Columns, Context, RawColumns, check_queries
from cpu_tbe.system.arrays import MAX_INT64, Array, Floats, Ints, as_count, as_floats

_SCORE = "score"


@dataclass(frozen=True)
class _Answer:
    request_id: str | None = field(default=None, kw_only=True, compare=False)  # finds it in the server's log


@dataclass(frozen=True)
class Predictions(_Answer):
    predictions: Array  # the first output: [batch], or [batch, k] where k > 1
    snapshot: int
    revision: int
    position: int | None = None  # in its stream, if the server is a replica
    stale: bool = False
    outputs: dict[str, Array] = field(default_factory=dict)  # all of them, by name
    indices: Ints | None = None  # with `top`: each row's position among those that were sent


@dataclass(frozen=True)
class Embeddings(_Answer):
    embeddings: dict[str, Floats]  # each [batch, dim]
    snapshot: int
    revision: int
    position: int | None = None  # in its stream, if the server is a replica
    stale: bool = False


@dataclass(frozen=True)
class Matches(_Answer):
    """Each array is [queries, k], as from `TBE.search`."""

    ids: Array
    scores: Floats
    snapshot: int
    revision: int
    position: int | None = None  # in its stream, if the server is a replica
    stale: bool = False  # likewise; `status` says whether the vectors are
    unmatched: int = 0  # how many keys of the filters the table does not hold
    unmatched_keys: Sequence[int | str] = ()  # the first of those


class Reads:
    def __init__(self, http: Transport, model: str, version: int | None = None, label: str | None = None) -> None:
        self._http, path = http, f"models/{quote(model, safe='')}"
        self._model_path = f"/v1/{path}"  # writes name no version
        if version is not None and label is not None:
            raise InvalidInput("give a version or a label, not both")
        if version is not None:
            path += f"/versions/{as_count(version, 'version', 0, MAX_INT64)}"
        if label is not None:
            path += f"/labels/{quote(label, safe='')}"
        self._v1, self._infer = f"/v1/{path}", f"/v2/{path}/infer"
        self._columns: Collection[str] = ()  # the model's, as of the last status

    def predict(
        self,
        columns: Columns | None = None,
        context: Context | None = None,
        *,
        ids: wire.Ids | None = None,
        dense: ArrayLike | Mapping[str, ArrayLike] | None = None,
        outputs: Sequence[str] | None = None,
        top: int | None = None,
    ) -> Predictions:
        """The model's default outputs, or these `outputs`, for raw `columns` as `Model.predict` takes them; or, as
        binary tensors, for `ids` and `dense`.

        `ids` maps each feature to row numbers: [batch], [batch, ids in a bag], or a tuple (values, offsets) or
        (values, offsets, weights). `dense` is [batch, columns], already transformed; for an imported model, it maps
        each input of numbers to its array. With raw columns, `top` keeps only so many rows: those with the highest
        first output, the best first.
        """
        names = None if outputs is None else list(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs))
        if names == []:
            raise InvalidInput("outputs is empty; leave it out to get the model's default ones")
        if _is_raw(columns, context, ids, dense):
            options = {name: value for name, value in (("outputs", names), ("top", top)) if value is not None}
            arrays = self._outputs_in(reply := self._read_raw("predict", raw_columns(columns, context), options))
        elif top is not None:
            raise InvalidInput("`top` goes with raw columns, not with `ids`")
        else:
            arrays, reply = self._infer_binary(ids or {}, dense, names or [], "head")
        indices = None if top is None else np.array(reply["indices"], np.int64)
        return Predictions(next(iter(arrays.values())), **origin_of(reply), outputs=arrays, indices=indices)

    def lookup(
        self, columns: Columns | None = None, context: Context | None = None, *, ids: wire.Ids | None = None
    ) -> Embeddings:
        """Pooled embeddings of the features given, as raw `columns` or as `ids`; see `predict`."""
        if _is_raw(columns, context, ids, None):
            reply = self._read_raw("lookup", raw := raw_columns(columns, context), {})
            arrays = {name: np.array(rows, np.float32) for name, rows in reply["embeddings"].items()}
            if not any(map(len, arrays.values())):  # JSON without rows names no column, and shows no dim
                features = RawRequest(self._model_status).named(raw)
                arrays = {name: np.empty((0, feature["dim"]), np.float32) for name, feature in features.items()}
        else:
            arrays, reply = self._infer_binary(ids or {}, None, list(ids or {}), "features")
        return Embeddings(arrays, **origin_of(reply))

    def search(
        self,
        table: str,
        columns: Columns | None = None,
        context: Context | None = None,
        *,
        output: str | None = None,
        vectors: ArrayLike | None = None,
        k: int = 100,
        metric: Literal["dot", "cosine"] = "dot",
        exclude: IdLists | None = None,
        allow: IdLists | None = None,
    ) -> Matches:
        """As `Model.search`."""
        check_queries(columns, context, output, vectors)
        options: dict[str, Any] = {"table": table, "k": k, "metric": metric}
        for what, lists in (("exclude", exclude), ("allow", allow)):
            if lists is not None:
                options[what] = [
                    None if ids is None else Keys.of(ids, f"{what}[{query}]").tolist()
                    for query, ids in enumerate(id_lists(lists, what))
                ]
        if vectors is None:
            reply = self._read_raw("search", raw_columns(columns, context), options | {"output": output})
        else:
            queries = as_floats(vectors, "vectors", 2)
            if (bad := np.flatnonzero(~np.isfinite(queries).all(axis=1))).size:
                raise BadValue(f"query {bad[0]} holds NaN or infinity")
            reply = self._read("search", wire.encode_request(options | {"vectors": queries.tolist()}))
        shape = len(reply["ids"]), k
        ids = np.full(shape, None if self._has_text_keys(table, reply["ids"]) else -1)
        scores = np.full(shape, -np.inf, np.float32)
        for query, (some, their_scores) in enumerate(zip(reply["ids"], reply["scores"], strict=True)):
            ids[query, : len(some)], scores[query, : len(some)] = some, their_scores
        unmatched = {"unmatched": reply.get("unmatched", 0), "unmatched_keys": reply.get("unmatched_keys", ())}
        return Matches(ids, scores, **origin_of(reply), **unmatched)

    def _has_text_keys(self, table: str, found: Sequence[Sequence[int | str]]) -> bool:
        if some := next(filter(None, found), None):
            return isinstance(some[0], str)
        return bool(self._model_status()["tables"].get(table, {}).get("keys", {}).get("type") == "text")

    def status(self) -> dict[str, Any]:
        """The model's columns, outputs, tables, features and live state."""
        return self._model_status()

    def _model_status(self) -> dict[str, Any]:
        status = self._http.send(self._v1)
        self._columns = frozenset(status["columns"])
        return status

    def digests(self, table: str, start: int = 0) -> dict[str, Any]:
        """A page of a table: a digest of each row from `start` on, and its key."""
        return self._read("digests", wire.encode_json({"table": table, "start": start}))

    def _read(self, verb: str, body: bytes, headers: Mapping[str, str] = wire.JSON) -> wire.Reply:
        return self._http.send(f"{self._v1}:{verb}", body, headers)

    def _read_raw(self, verb: str, raw: RawColumns, options: Mapping[str, Any]) -> wire.Reply:
        def read(known: Collection[str]) -> wire.Reply:
            return self._read(verb, *RawRequest(self._model_status).body(raw, verb != "lookup", options, known))

        known = self._columns
        try:
            return read(known)
        except UnknownName:
            if not (known and raw.is_frame):
                raise
        return read(())  # the model may have other columns now

    def _outputs_in(self, reply: Mapping[str, Any]) -> dict[str, Array]:
        names, values = reply.get("output_names", [_SCORE]), reply["outputs" if "outputs" in reply else "predictions"]
        if len(names) == 1:
            values = {names[0]: values}
        elif isinstance(values, list):
            values = {name: [row[name] for row in values] for name in names}
        types = dict(zip(names, reply.get("output_types") or ["float32"] * len(names), strict=True))
        if values[names[0]]:
            return {name: np.array(values[name], types[name]) for name in names}
        described = self._model_status()["outputs"]  # JSON without rows shows no shape
        return {name: np.empty((0, *described[name]["shape"][1:]), types[name]) for name in names}

    def _infer_binary(
        self, ids: wire.Ids, dense: wire.Dense, outputs: list[str], source: str
    ) -> tuple[dict[str, Array], wire.Reply]:
        reply = self._http.send(self._infer, *wire.encode_tensors(ids, dense, outputs, source))
        reply.update(reply["parameters"], snapshot=int(reply["model_version"]))
        return reply.tensors(), reply


def origin_of(reply: wire.Reply) -> dict[str, Any]:
    """Which weights answered which request."""
    fields = {name: reply[name] for name in ("snapshot", "revision", "position", "stale") if name in reply}
    return fields | {"request_id": reply.request_id}


def _is_raw(columns: object, context: object, ids: object, dense: object) -> bool:
    is_raw = ids is None and not isinstance(dense, Mapping)
    if (columns is None) == is_raw or (dense if is_raw else context) is not None:
        raise InvalidInput("give either raw columns, with any context, or `ids`, with any `dense`")
    return is_raw


def raw_columns(columns: Any, context: Context | None) -> RawColumns:
    """Plain records are sent as they are, so their columns' names, which are slow to gather, are left to the server."""
    if type(columns) is not list or set(map(type, columns)) != {dict}:
        return RawColumns(columns, context)
    raw = RawColumns(columns[:1], context)
    raw.records = columns
    return raw
