"""Each target takes any bytes and may raise only cpu_tbe.Error. Where Python knows the answer, they must agree."""

import contextlib
import ctypes
import gzip
import itertools
import json
import math
import tempfile
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

import cpu_tbe
from cpu_tbe.embedding import updates
from cpu_tbe.embedding.change import Change, TableChange
from cpu_tbe.inputs.cells import TAG_BITS, TAG_MASK, TEXT, CellColumns, value_of
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.live import update_log
from cpu_tbe.model.definition import Definition
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig
from cpu_tbe.snapshot.delta import encode_delta, read_delta
from cpu_tbe.snapshot.manifest import _digest, read_manifest
from cpu_tbe.snapshot.tensor_file import read_header
from cpu_tbe_server.protocols.grpc import infer as grpc_infer
from cpu_tbe_server.protocols.grpc import messages as grpc_messages
from cpu_tbe_server.protocols.http.compression import decompress
from cpu_tbe_server.protocols.http.sites import check_site, is_local
from cpu_tbe_server.protocols.json_pieces import PIECE_BYTES, decode_in_pieces
from cpu_tbe_server.protocols.json_scan import measure_json
from cpu_tbe_server.protocols.v1 import bodies, examples, reads, writes
from cpu_tbe_server.protocols.v1.arrow.stream import read_stream
from cpu_tbe_server.protocols.v1.json_cells import read_json_columns
from cpu_tbe_server.protocols.v1.json_values import known_columns
from cpu_tbe_server.protocols.v1.messages import PredictRequest
from cpu_tbe_server.protocols.v2 import routes as v2
from cpu_tbe_server.protocols.v2.signature import example_request
from cpu_tbe_server.service.access import Access
from cpu_tbe_server.service.merging import merge
from cpu_tbe_server.service.settings import Limits, Settings
from cpu_tbe_server.service.steps import finish
from tests.server import models

LIMITS = Limits(max_batch=1000, max_ids=10_000)
ranker, imported = cache(models.ranker), cache(models.imported)
TARGETS: dict[str, tuple[Callable[[bytes], None], Callable[[], list[bytes]]]] = {}


def target(seeds: Callable[[], list[Any]]) -> Callable[[Callable[[bytes], None]], None]:
    def register(function: Callable[[bytes], None]) -> None:
        def run(data: bytes) -> None:
            with contextlib.suppress(cpu_tbe.Error):
                function(data)

        TARGETS[function.__name__] = run, lambda: [s if type(s) is bytes else json.dumps(s).encode() for s in seeds()]

    return register


@cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="cpu-tbe-fuzz-")


@cache
def every_transform() -> cpu_tbe.Model:
    features = {kind: FeatureConfig(table="t", ids=kind, optional=True) for kind in ("row", "int", "hex", "hash")}
    features["vocab"] = FeatureConfig(table="t", ids="vocab", unknown="skip", optional=True)
    features["bucket"] = FeatureConfig(table="t", ids="bucket", boundaries=[0, 1.5], missing=0, optional=True)
    features["bag"] = FeatureConfig(table="t", ids="int", separator="|", weights="w", optional=True)
    inputs = InputConfig(features=features, dense=DenseConfig(columns=["x"], missing=0, log_shift=4, optional=True))
    tables = [cpu_tbe.Table.from_float("t", np.ones((7, 3)), "int8")]
    return cpu_tbe.Model(tables, Definition(inputs, vocabularies={"vocab": Vocabulary.of(["a", "é", "12"])}))


def request_with(body: bytes, headers: Any = None, query: bytes = b"") -> Any:
    return SimpleNamespace(body=body, headers=headers or {}, scope={"query_string": query}, limits=LIMITS)


def run_and_encode(query: Any, encode: Any, *arguments: Any) -> None:
    result = query.run()
    encode(SimpleNamespace(snapshot=1, revision_fields=lambda _: {"revision": 0}), result, *arguments)
    if not query.batch.shared:
        twice = query.run(merge([query.batch] * 2))
        for single, double in ((result.outputs, twice.outputs), (result.embeddings, twice.embeddings)):
            assert {n: 2 * a.tobytes() for n, a in single.items()} == {n: a.tobytes() for n, a in double.items()}


def parse(model: cpu_tbe.Model, decoder: Any, body: bytes) -> bodies.Parsed:
    return finish(bodies.parse_body(model, LIMITS, decoder, body))


def infer(request: Any, model: Callable[[], cpu_tbe.Model] = ranker) -> Any:
    query, layout, request_id = v2.parse_infer(request, model())
    run_and_encode(query, v2.encode_infer, layout, "m", request_id)
    return query.batch


def depth_of(value: Any) -> int:
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


@target(lambda: [examples.predict(ranker()), {'a\\"[': [[1.5, 2, 3, 4, 5, 6, 7], {"b": None}]}])
def json_shape(data: bytes) -> None:
    depth, _ = measure_json(np.frombuffer(data, np.uint8))
    if depth < 100:
        with contextlib.suppress(ValueError):
            assert depth == depth_of(json.loads(data.decode(), object_pairs_hook=lambda pairs: [v for _, v in pairs]))


@target(lambda: [gzip.compress(b"a" * 99) * 2, zlib.compress(b"abc" * 9999)])
def compression(data: bytes) -> None:
    is_gzip = data.startswith(b"\x1f")
    plain = decompress(data, b"gzip" if is_gzip else b"deflate", 50_000, "")
    assert len(plain) <= 50_000 and (not is_gzip or plain == gzip.decompress(data))


@target(lambda: [example_request(ranker()), models.infer_request(models.sample(1, 2)[0], outputs=[{"name": "tags"}])])
def infer_json(data: bytes) -> None:
    batch = infer(request_with(data))
    with contextlib.suppress(ValueError):  # Python is stricter about fields that we skip
        given = {tensor["name"]: np.ravel(tensor.get("data") or []) for tensor in json.loads(data)["inputs"]}
        if "dense" in given:
            assert np.array_equal(batch.dense.ravel(), given["dense"].astype(np.float32))
        names = [name + end for name in ("user", "history", "tags", "id_list_features") for end in ("", "__values")]
        assert batch.ids.tolist() == [id for name in names for id in given.get(name, ())]


@target(lambda: [example_request(imported()), models.infer_request(models.imported_sample([2, 2])[0])])
def infer_imported(data: bytes) -> None:
    infer(request_with(data), imported)


def raw_request() -> Any:
    arrays = {"bag__values": [1, 2, 3], "bag__offsets": [0, 1, 3], "w": [1.0, 2.0, 0.5], "bucket": [[0.5], [2.0]]}
    request = models.infer_request(arrays, parameters={"inputs_are": "raw"})
    request["inputs"].append({"name": "hex", "datatype": "BYTES", "shape": [2], "data": ["ff", "0x1"]})
    return request


@target(lambda: [raw_request()])
def infer_raw(data: bytes) -> None:
    infer(request_with(data), every_transform)


def binary_request() -> bytes:
    arrays = {"dense": np.ones((1, 2)), "id_list_features__values": np.arange(3, dtype="i2")}
    arrays |= {"id_list_features__lengths": np.ones(3, "u4"), "id_list_features__weights": np.ones(3, "f4")}
    inputs = [models.tensor(n, a, data=None, parameters={"binary_data_size": a.nbytes}) for n, a in arrays.items()]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return b"".join([head, b"\n", *(array.tobytes() for array in arrays.values())])


@target(lambda: [binary_request()])
def infer_binary(data: bytes) -> None:
    headers = {b"inference-header-content-length": b"%d" % (data.find(b"\n") + 1)}
    infer(request_with(data, headers))


@target(
    lambda: [
        examples.lookup(every_transform()),
        {"instances": [{"bag": "1|2", "w": [1, "2e1"]}], "context": {"hex": "0xF"}},
    ]
)
def instances(data: bytes) -> None:
    run_and_encode(parse(every_transform(), bodies.LOOKUP, data).query, reads.encode_embeddings)


def grpc_seeds() -> list[bytes]:
    columns = models.imported_sample([2, 2])[0]
    return [models.grpc_request("m", columns, raw, ["score"]).SerializeToString() for raw in (True, False)]


@target(grpc_seeds)
def infer_grpc(data: bytes) -> None:
    """Also with a field that we pass over, long enough for the message to be measured first."""
    for padded in (data, data + b"\x7a\x80\x80\x08" + bytes(1 << 17)):
        message = grpc_messages.decode("InferRequest", padded, LIMITS)
        query, layout = grpc_infer.parse_infer(imported(), message, LIMITS)
        run_and_encode(query, grpc_infer.encode_infer, layout, "m", message.id)


@cache
def keyed() -> cpu_tbe.Model:
    table = cpu_tbe.Table.from_float("t", np.ones((3, 2)), "fp32", keys=[None, "a", "é"], capacity=5, fallback=0)
    inputs = InputConfig(features={"k": FeatureConfig(table="t", ids="key", unknown=0, missing=-1)})
    return cpu_tbe.Model([table], Definition(inputs))


TEXTS = {"name": "k", "datatype": "BYTES", "shape": [2, 1]}
RAW_TEXTS = b"\1\0\0\0a\2\0\0\0\xc3\xa9"


@target(
    lambda: [
        {"inputs": [TEXTS | {"data": [["a"], ["é"]]}]},
        json.dumps({"inputs": [TEXTS | {"parameters": {"binary_data_size": 11}}]}).encode() + b"\n" + RAW_TEXTS,
    ]
)
def infer_texts(data: bytes) -> None:
    headers = {b"inference-header-content-length": b"%d" % (data.find(b"\n") + 1 or len(data))}
    infer(request_with(data, headers), keyed)


def grpc_text_seeds() -> list[bytes]:
    encode = grpc_messages.encode
    typed = encode("InputTensor", **TEXTS, contents=[encode("Contents", bytes_contents=[b"a", b"new"])])
    raw = encode("InferRequest", inputs=[encode("InputTensor", **TEXTS)], raw_input_contents=[RAW_TEXTS])
    return [raw, encode("InferRequest", inputs=[typed])]


@target(grpc_text_seeds)
def infer_grpc_texts(data: bytes) -> None:
    query, layout = grpc_infer.parse_infer(keyed(), grpc_messages.decode("InferRequest", data, LIMITS), LIMITS)
    run_and_encode(query, grpc_infer.encode_infer, layout, "m", "")


@target(lambda: [{"tables": {"t": {"keys": ["b", "é"], "rows": [[1, 2], [3, 4]], "delete": ["a"]}}}])
def update_keys(data: bytes) -> None:
    change, _ = writes.parse_update(request_with(data))
    if isinstance(change, Change):
        updates.prepare(keyed().tbe.tables, change).place()


@target(lambda: [{"inputs": {"a": ["@", 1, ["@", '\\"]'], "@"], "b:": "@"}, "context": {"c": {"b64": "@"}}}])
def large_json(data: bytes) -> None:
    """Each @ stands for a long text, so that the whole is cut into pieces."""
    text = data.replace(b"@", b"x" * (PIECE_BYTES // 2 + 1), 16)
    if measure_json(np.frombuffer(text, np.uint8))[0] > LIMITS.max_depth:
        return

    def outcome(decode: Callable[[], Any]) -> str | None:
        with contextlib.suppress(msgspec.DecodeError, UnicodeError):
            return repr(decode())
        return None

    whole = outcome(lambda: msgspec.json.decode(text, type=PredictRequest))
    assert outcome(lambda: decode_in_pieces(memoryview(text), PredictRequest)) == whole


def predict(data: bytes) -> None:
    query, names, by_row, top = parse(imported(), bodies.PREDICT, data)
    run_and_encode(query, reads.encode_predictions, names, by_row, top)


def predict_seeds() -> list[Any]:
    row = {"history": [1, 2], "item": 3, "grid": [[1, 2.5], [3, 4]], "mask": [True, False], "price": 2}
    columns = {"history": [[1], [2, 3]], "item": [{"b64": "Mw=="}, 4]}
    return [
        {"instances": [row, row], "signature_name": "serving_default"},
        {"inputs": columns, "context": {"grid": [[1, 2], [3, 4]]}, "outputs": ["score", "item"]},
        {"instances": [1, [2]], "outputs": ["item"], "context": {name: row[name] for name in row.keys() - {"item"}}},
    ]


target(predict_seeds)(predict)


def values_of(columns: CellColumns) -> dict[str, list[Any]]:
    """Each slot as a list of its values, with texts as bytes."""
    (cells, bounds, _), names, rows, by_row = columns
    values = [
        ctypes.string_at(payload, head >> TAG_BITS) if head & TAG_MASK == TEXT else value_of(head, payload)
        for head, payload in cells.tolist()
    ]
    slots = [values[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]
    return {
        name: slots[n :: len(names)] if by_row else slots[n * rows : (n + 1) * rows] for n, name in enumerate(names)
    }


def assert_same_values(columns: CellColumns, expected: dict[str, list[Any]]) -> None:
    def slot(value: Any) -> list[Any]:
        return [x.encode() if isinstance(x, str) else x for x in (value if isinstance(value, list) else [value])]

    assert repr(values_of(columns)) == repr({name: list(map(slot, column)) for name, column in expected.items()})


def json_column_seeds() -> list[bytes]:
    values = '[-0, -0.0, 1.5E-7, 0.10000000149011612, 18446744073709551615, -9223372036854775807, "é", "", null, true]'
    rows = f'[{{"a": {values}, "a long key": false}}, {{"a": [], "a long key": "some longer text"}}]'
    return [
        f'{{"instances": {rows}}}'.encode(),
        f'{{"inputs":{{"a":{values},"b":[[1,2],1,2,3,4,5,6,7,8,9]}}}}'.encode(),
    ]


@target(json_column_seeds)
def json_columns(data: bytes) -> None:
    if found := read_json_columns(data, 10, 1000):
        columns, start, stop = found
        expected = json.loads(data[start:stop].decode(), parse_constant=lambda name: 1 / 0)
        if columns.by_row:
            assert all(tuple(row) == columns.names for row in expected)
            expected = {name: [row[name] for row in expected] for name in columns.names}
        assert_same_values(columns, expected)


def arrow_seeds() -> list[bytes]:
    texts = ["é", None, "a text of more than twelve bytes"]
    tables = [
        {"row": pa.array([1, None, -1], pa.int8()), "x": pa.array(np.float16([1, 0.5, 6e-8])), "hash": texts},
        {"vocab": pa.array(texts).dictionary_encode(), "hash": pa.array(texts, pa.string_view()), "hex": pa.nulls(3)},
        {"bag": [[1, 2], None, []], "w": pa.array([[True, False], [None, True], None], pa.list_(pa.bool_(), 2))},
        {"row": [0, 1, 6], "vocab": pa.array(["a", "é", "a"]).dictionary_encode(), "hash": ["a", "b", "c"]},
    ]
    return [models.arrow_stream(pa.table(table), max_chunksize=2) for table in tables]


@target(arrow_seeds)
def arrow_stream(data: bytes) -> None:
    """Arrow reads only what we have found sound and small. It is stricter about the parts that we pass over."""
    columns, _ = finish(read_stream(memoryview(data), known_columns(every_transform()), LIMITS))
    try:
        (table := pa.ipc.open_stream(data).read_all()).validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError):
        values_of(columns)
    else:
        assert_same_values(columns, table.to_pydict())
    run_and_encode(parse(every_transform(), bodies.LOOKUP, b'{"context": {}}' + data).query, reads.encode_embeddings)


@target(lambda: [b"12", b"-1.25e1", b"0x68fd1e64", b"1| 2||3.0", "é".encode(), b"18446744073709551615"])
def raw_values(data: bytes) -> None:
    model, text = every_transform(), data.decode(errors="replace")
    for columns in [*({name: [text]} for name in model.definition.inputs.features), {"bag": [text], "w": [text]}]:
        with contextlib.suppress(cpu_tbe.Error):
            model.lookup(columns)
    dense = model.encoder.encode({"x": [text]}, None, model.encoder.everything).dense
    if len(text) < 4000:
        assert math.isclose(dense[0, 0], math.log(float(text.strip() or 0) + 4), rel_tol=1e-6, abs_tol=1e-6)


def deltas() -> list[bytes]:
    return [encode_delta({"t": ([1, 2], rows)}) for rows in (np.ones((2, 3)), np.zeros((2, 7), np.uint8))]


@target(deltas)
def safetensors_header(data: bytes) -> None:
    file = np.frombuffer(data, np.uint8)
    header = read_header(file)
    assert sum(header.tensor(file, name).nbytes for name in header.entries) <= len(data) - header.size


@target(lambda: [*deltas(), examples.update(every_transform()) | {"producer": "p", "sequence": 1}])
def update(data: bytes) -> None:
    change, _ = writes.parse_update(request_with(data))
    delta = change if isinstance(change, Change) else read_delta(np.frombuffer(change, np.uint8))
    updates.prepare(every_transform().tbe.tables, delta)


@target(lambda: [b"localhost:80\nhttp://localhost:80\nBearer a\nproducer=a%20b&sequence=1&if_revision=0"])
def headers_and_query(data: bytes) -> None:
    lines = data.split(b"\n")
    headers = dict(zip((b"host", b"origin", b"authorization"), lines, strict=False))
    for settings in (Settings(), Settings(write_token="a")):
        with contextlib.suppress(cpu_tbe.Error):
            Access(settings).check_write(headers.get(b"authorization", b""), is_local(headers))
        with contextlib.suppress(cpu_tbe.Error):
            check_site("GET", headers, settings)
    writes.parse_update(request_with(bytes(8), query=lines[-1]))


def log_file() -> bytes:
    rows = Change({"t": TableChange(np.arange(2), np.ones((2, 7), np.uint8), "int8", 3)})
    records = [update_log.Record(update_log.RecordInfo(kind="update", revision=n), rows) for n in (1, 2)]
    return update_log.LogFile.draft(Path(scratch().name, "seed"), records).publish().path.read_bytes()


def read_log(data: bytes) -> None:
    path = Path(scratch().name, "log")
    path.write_bytes(data)
    file = update_log.LogFile.scan(path, may_be_torn=True)
    assert file.size <= len(data)
    for place in file.locations:
        file.read(place)


target(lambda: [log_file()])(read_log)


@target(lambda: [b'{"entry":{"kind":"update","revision":1},"tables":[["t","int8",3,2,7]],"state":null}'])
def log_record(data: bytes) -> None:
    """A fuzzer cannot guess checksums, so here its bytes get true ones."""
    text, rows = data + b" " * (-len(data) % 8), bytes(32)
    start = update_log._FILE.pack(update_log._FILE_MAGIC, update_log.FORMAT_VERSION, 0)
    head = update_log._RECORD.pack(update_log._RECORD_MAGIC, len(text), 32, 0, xxhash.xxh3_64_intdigest(text + rows))
    read_log(update_log._with_checksum(start, 0) + update_log._with_checksum(head, 0) + text + rows)


@cache
def snapshot() -> Path:
    every_transform().save(Path(scratch().name, "snapshot"))
    return Path(scratch().name, "snapshot")


@target(lambda: [json.loads((snapshot() / "manifest.json").read_text())])
def manifest(data: bytes) -> None:
    with contextlib.suppress(ValueError, TypeError, AttributeError, RecursionError):  # likewise, with a true digest
        data = json.dumps(json.loads(data) | {"digest": _digest(json.loads(data))}).encode()
    (snapshot() / "manifest.json").write_bytes(data)
    read_manifest(snapshot())
    cpu_tbe.Model.load(snapshot())
