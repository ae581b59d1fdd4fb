"""A client for `cpu-tbe serve`. It imports no Numba, so it starts quickly."""

import math
import os
import random
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import quote

import httpx
import msgspec
import numpy as np

from cpu_tbe.arrays import Array, Floats, Ints, as_count, as_floats, as_integers
from cpu_tbe.errors import BadId, BadOffsets, BadValue, Error, InvalidInput, UnknownName, shown
from cpu_tbe.store.delta import encode_delta
from cpu_tbe.stream import Stream, check_entry_size

_JSON_LENGTH = "Inference-Header-Content-Length"
_JSON, _BINARY = {"Content-Type": "application/json"}, {"Content-Type": "application/octet-stream"}
_DATATYPES = {"int32": "INT32", "int64": "INT64", "float32": "FP32"}
_LIBRARY_ERRORS = {kind.code: kind for kind in (InvalidInput, BadId, BadOffsets, BadValue, UnknownName)}
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_CHUNK_BYTES = 1 << 20
_Standing = tuple[int, int | None, bool]  # revision, position, stale


class ServerError(Error):
    """A refusal that the library has no class for. `code` is the server's."""

    def __init__(self, message: str, code: str = "http_error", status: int | None = None) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class Unreachable(Error, ConnectionError):
    """No answer came, and nothing was changed."""

    code = "unreachable"


class OutcomeUnknown(Error):
    """A write was sent and no verdict came back: it may have been applied, or not."""

    code = "outcome_unknown"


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


class Client:
    """One model of one server. Safe to share between threads.

    Reads are retried up to `retries` times. A write is retried only if it surely had no effect, or if it is an
    update with a `producer` and a `sequence`, which the server applies once. `timeout` is in seconds.

    With `stream`, the URL of a Valkey or Redis, `update` and `push` publish there for replicas to follow.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        token: str | None = None,
        timeout: float | None = 60.0,
        retries: int = 3,
        verify: ssl.SSLContext | bool = True,
        stream: str | None = None,
    ) -> None:
        if token and not (token.isascii() and token.strip().isprintable()):
            raise InvalidInput("a token must be printable ASCII")
        try:
            address = httpx.URL(url)
        except (httpx.InvalidURL, TypeError):
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise InvalidInput(f"the server's URL must look like http://localhost:8000, not {shown(url)}")
        self._retries = as_count(retries, "retries", 0, 1000)
        self._stream = Stream(stream, model, timeout) if stream else None
        self._server = address.netloc.decode()
        self._v1, self._infer = f"/v1/models/{quote(model, safe='')}", f"/v2/models/{quote(model, safe='')}/infer"
        headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._http = httpx.Client(base_url=address, headers=headers, timeout=timeout, verify=verify)

    def predict(
        self,
        columns: Any = None,
        context: Mapping[str, Any] | None = None,
        *,
        ids: Mapping[str, Any] | None = None,
        dense: Any = None,
    ) -> Predictions:
        """Scores for raw `columns`, as `Model.predict` takes them; or, as binary tensors, for `ids` and `dense`.

        `ids` maps each feature to row numbers: [batch], [batch, ids in a bag], or a tuple (values, offsets) or
        (values, offsets, weights). `dense` is [batch, columns], already transformed.
        """
        if _is_raw(columns, context, ids, dense):
            reply = self._post("predict", {"instances": _instances(columns), "context": context}, repeatable=True)
            return Predictions(np.array(reply["predictions"], np.float32), reply["snapshot"], *_standing(reply))
        outputs, snapshot, standing = self._infer_binary(ids or {}, dense, ["score"])
        return Predictions(outputs["score"], snapshot, *standing)

    def lookup(
        self, columns: Any = None, context: Mapping[str, Any] | None = None, *, ids: Mapping[str, Any] | None = None
    ) -> Embeddings:
        """Pooled embeddings of the features given, as raw `columns` or as `ids`; see `predict`."""
        if _is_raw(columns, context, ids, None):
            reply = self._post("lookup", {"instances": _instances(columns), "context": context}, repeatable=True)
            arrays = {name: np.array(rows, np.float32) for name, rows in reply["embeddings"].items()}
            return Embeddings(arrays, reply["snapshot"], *_standing(reply))
        outputs, snapshot, standing = self._infer_binary(ids or {}, None, list(ids or {}))
        return Embeddings(outputs, snapshot, *standing)

    def rows_for(self, feature: str, raw_values: Any) -> Ints:
        """The row numbers, for `update`, of a feature's raw ids."""
        reply = self._post("rows", {"feature": feature, "values": raw_values}, repeatable=True)
        return np.array(reply["rows"], np.int64)

    def status(self) -> dict[str, Any]:
        """The model's tables, features and live state."""
        return _decoded(self._send("GET", self._v1, lambda: None, {}, {}, repeatable=True, writes=False).content)

    def update(
        self,
        updates: Mapping[str, tuple[Any, Any]],
        *,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
    ) -> dict[str, Any]:
        """Overwrite rows, given as {table: (ids, rows)}, all or nothing. uint8 rows are taken as packed."""
        delta = encode_delta(updates)
        return self._send_delta(lambda: delta, len(delta), producer, sequence, if_revision)

    def push(
        self,
        path: str | os.PathLike[str],
        *,
        producer: str | None = None,
        sequence: int | None = None,
        if_revision: int | None = None,
        progress: Callable[[int], None] | None = None,
    ) -> dict[str, Any]:
        """Stream a delta file as one update. `progress` is told each advance in bytes, even across retries."""
        reported = 0
        with open(path, "rb") as file:

            def pieces() -> Iterator[bytes]:
                nonlocal reported
                file.seek(0)
                while piece := file.read(_CHUNK_BYTES):
                    yield piece
                    if progress and file.tell() > reported:
                        progress(file.tell() - reported)
                        reported = file.tell()

            return self._send_delta(pieces, os.fstat(file.fileno()).st_size, producer, sequence, if_revision)

    def refresh(
        self, snapshot: int | None = None, *, discard_updates: bool = False, if_revision: int | None = None
    ) -> dict[str, Any]:
        """Serve the newest snapshot, or the one named."""
        options = {"snapshot": snapshot, "discard_updates": discard_updates, "if_revision": if_revision}
        return self._post("refresh", options, repeatable=False)

    def rollback(self, revision: int, *, if_revision: int | None = None) -> dict[str, Any]:
        """Undo the updates after `revision`, as a new revision."""
        return self._post("rollback", {"revision": revision, "if_revision": if_revision}, repeatable=False)

    def export(self, *, if_revision: int | None = None) -> dict[str, Any]:
        """Have the server write its live weights as a snapshot under its state folder."""
        return self._post("export", {"if_revision": if_revision}, repeatable=False)

    def close(self) -> None:
        self._http.close()
        if self._stream:
            self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, verb: str, content: Any, repeatable: bool) -> dict[str, Any]:
        try:
            body = msgspec.json.encode(content, enc_hook=_plain)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidInput(f"cannot send this as JSON: {error}") from None
        if b"null" in body and _has_infinity(msgspec.to_builtins(content, enc_hook=_plain)):
            raise BadValue("a value is not finite; JSON would turn it into null, which stands for a missing value")
        reply = self._send("POST", f"{self._v1}:{verb}", lambda: body, _JSON, {}, repeatable, writes=not repeatable)
        return _decoded(reply.content)

    def _send_delta(
        self, body: Callable[[], Any], size: int, producer: str | None, sequence: int | None, if_revision: int | None
    ) -> dict[str, Any]:
        if self._stream:
            if if_revision is not None:
                raise InvalidInput("if_revision has no meaning for a stream: each replica has its own revisions")
            check_entry_size(size)
            content = body()
            return self._stream.publish(
                content if isinstance(content, bytes) else b"".join(content), producer, sequence
            )
        options = {"producer": producer, "sequence": sequence, "if_revision": if_revision}
        query = {name: str(value) for name, value in options.items() if value is not None}
        headers, repeatable = _BINARY | {"Content-Length": str(size)}, producer is not None and sequence is not None
        return _decoded(self._send("POST", f"{self._v1}:update", body, headers, query, repeatable, writes=True).content)

    def _infer_binary(
        self, ids: Mapping[str, Any], dense: Any, outputs: list[str]
    ) -> tuple[dict[str, Floats], int, _Standing]:
        arrays = dict(_tensors(ids, dense))
        inputs = [
            {"name": name, "datatype": _DATATYPES[array.dtype.name], "shape": array.shape}
            | {"parameters": {"binary_data_size": array.nbytes}}
            for name, array in arrays.items()
        ]
        wanted = [{"name": name} for name in outputs]
        head = msgspec.json.encode({"inputs": inputs, "outputs": wanted, "parameters": {"binary_data_output": True}})
        body = b"".join([head, *(array.ravel().data for array in arrays.values())])
        headers = _BINARY | {_JSON_LENGTH: str(len(head))}
        response = self._send("POST", self._infer, lambda: body, headers, {}, repeatable=True, writes=False)
        at = int(response.headers.get(_JSON_LENGTH, 0))
        reply, results = _decoded(response.content[:at]), {}
        for output in reply["outputs"]:
            size = output["parameters"]["binary_data_size"]
            results[output["name"]] = (
                np.frombuffer(response.content, "<f4", size // 4, at).reshape(output["shape"]).copy()
            )
            at += size
        return results, int(reply["model_version"]), _standing(reply["parameters"])

    def _send(
        self,
        method: str,
        path: str,
        body: Callable[[], Any],
        headers: Mapping[str, str],
        query: Mapping[str, str],
        repeatable: bool,
        writes: bool,
    ) -> httpx.Response:
        in_doubt, attempt = False, 0  # whether any attempt so far may have taken effect
        while True:
            pause = min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE)
            try:
                response = self._http.request(method, path, content=body(), headers=headers, params=query)
            except httpx.RequestError as cause:
                error: Error = Unreachable(f"no answer from {self._server}: {type(cause).__name__}: {cause}")
                in_doubt |= not isinstance(cause, _NEVER_SENT)
            else:
                if response.status_code == httpx.codes.OK:
                    return response
                error = _refusal(response)
                if response.status_code not in (500, 502, 503, 504):
                    raise error
                in_doubt |= error.code != "overloaded"
                if (asked := response.headers.get("Retry-After", "")).isdecimal():
                    pause = min(max(pause, float(asked)), _LONGEST_PAUSE)
            if attempt == self._retries or (in_doubt and not repeatable):
                if in_doubt and writes:
                    advice = "send it again with the same producer and sequence" if repeatable else "check the revision"
                    raise OutcomeUnknown(f"the write may or may not have been applied; {advice}. Cause: {error}")
                raise error
            time.sleep(pause * random.uniform(1, 1.5))
            attempt += 1


def _standing(fields: Mapping[str, Any]) -> _Standing:
    return fields["revision"], fields.get("position"), fields.get("stale", False)


def _refusal(response: httpx.Response) -> Error:
    try:
        problem = msgspec.json.decode(response.content, type=dict[str, str])
        message, code = problem["error"], problem["code"]
    except (msgspec.DecodeError, UnicodeError, KeyError):  # from a proxy
        return ServerError(f"HTTP {response.status_code}: {shown(response.text, 200)}", status=response.status_code)
    if code in _LIBRARY_ERRORS:
        return _LIBRARY_ERRORS[code](message)
    return ServerError(message, code, response.status_code)


def _decoded(text: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError):
        raise ServerError(f"the reply is not from a cpu-tbe server: {shown(text)}") from None


def _is_raw(columns: Any, context: Any, ids: Any, dense: Any) -> bool:
    if (columns is None) == (ids is None) or (dense if ids is None else context) is not None:
        raise InvalidInput("give either raw columns, with any context, or `ids`, with any `dense`")
    return ids is None


def _plain(value: Any) -> Any:
    for method in ("tolist", "to_list", "to_pylist"):  # NumPy, PyTorch, pandas, Polars, Arrow
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"{type(value).__name__} is not a number, text or a list of them")


def _has_infinity(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_infinity, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and math.isinf(value)


def _instances(columns: Any) -> Any:
    if isinstance(columns, list | tuple):
        return columns
    if not isinstance(columns, Mapping):
        raise InvalidInput(f"columns must be a mapping of columns or a list of records, not {type(columns).__name__}")
    try:
        lists = [values if isinstance(values, list | tuple) else _plain(values) for values in columns.values()]
        return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]
    except (TypeError, ValueError):
        raise InvalidInput("every column must be a list with one value for each row") from None


def _tensors(ids: Mapping[str, Any], dense: Any) -> Iterator[tuple[str, Array]]:
    if dense is not None:
        yield "dense", as_floats(dense, "dense", 2)
    for feature, bags in ids.items():
        what = f"feature {feature!r}"
        if not isinstance(bags, tuple):
            nested = isinstance(bags, list) and bool(bags) and np.ndim(bags[0]) > 0
            yield feature, as_integers(bags, f"{what}: ids", 2 if nested or getattr(bags, "ndim", 1) == 2 else 1)
            continue
        if len(bags) not in (2, 3):
            raise InvalidInput(f"{what}: a tuple is (values, offsets) or (values, offsets, weights)")
        yield f"{feature}__values", as_integers(bags[0], f"{what}: values")
        yield f"{feature}__offsets", as_integers(bags[1], f"{what}: offsets", 1, BadOffsets)
        if len(bags) == 3:
            yield f"{feature}__weights", as_floats(bags[2], f"{what}: weights", 1)
