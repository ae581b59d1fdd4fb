"""The synthetic models, their right answers in float64 NumPy, and helpers for requests."""

import itertools
import json
import socket

import msgspec
import numpy as np
import pyarrow as pa

import cpu_tbe
from cpu_tbe.graph.definition import LOOKUP, Graph, Input, Node, Output
from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.model.heads.imported import Imported, imported_head
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig
from cpu_tbe_server.protocols.v2.layout import layout_for
from cpu_tbe_server.protocols.v2.messages import InferRequest
from cpu_tbe_server.service.settings import Limits

_rng = np.random.default_rng(5)
USERS, ITEMS = (_rng.normal(0, 0.5, (rows, 4)).astype(np.float32) for rows in (20, 300))
_SHAPES = {"bottom.0.weight": (4, 2), "bottom.0.bias": (4,), "top.0.weight": (1, 10), "top.0.bias": (1,)}
HEAD = {name: _rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in _SHAPES.items()}
T = np.array([[0, 15, 3, 6], [15, 0, 9, 12], [555557.5, 6e-7, 0.96, -1], [3e38, 0, 0, 0]], np.float32)
INSTANCE = {"age": 1, "price": 2, "user": "bob", "history": [1, 2], "tags": [3], "tag_weights": [0.5]}


def ranker():
    features = {
        "user": FeatureConfig(table="users", ids="vocab", unknown=0),
        "history": FeatureConfig(table="items", pooling="mean"),
        "tags": FeatureConfig(table="items", weights="tag_weights"),
    }
    inputs = InputConfig(features=features, dense=DenseConfig(columns=["age", "price"]))
    tables = [cpu_tbe.Table.from_float("users", USERS, "fp32"), cpu_tbe.Table.from_float("items", ITEMS, "fp32")]
    definition = Definition(inputs, vocabularies={"user": Vocabulary.of(["ann", "bob", "cy"])}, head=Head("dlrm", HEAD))
    return cpu_tbe.Model(tables, definition)


def plain(fill=None):
    rows = {"t": T, "u": np.arange(40, dtype=np.float32)[:, None].repeat(64, axis=1)}
    rows = rows if fill is None else {name: np.full_like(array, fill) for name, array in rows.items()}
    return cpu_tbe.Model.from_tbe(
        cpu_tbe.TBE([cpu_tbe.Table.from_float(n, array, "fp32") for n, array in rows.items()])
    )


def imported():
    """Takes a sequence of any length, one id, a matrix of numbers, a mask and a dense column. An output is named as
    an input is."""
    rows = {"table": "items", "shape": [4]}
    nodes = [
        (LOOKUP, "history", "steps", rows),
        (LOOKUP, "item", "candidate", rows),
        ("Einsum", "steps candidate", "score", {"equation": "bld,bd->b"}),
        ("Cast", "mask", "kept", {"to": 1}),
        ("Einsum", "grid kept", "masked", {"equation": "bij,bj->bi"}),
        ("Einsum", "masked price", "priced", {"equation": "bi,b->bi"}),
        ("Neg", "candidate", "opposite", {}),
    ]
    inputs = [Input("history", "int", "history", ["steps"]), Input("item", "int", "item")]
    inputs += [Input("grid", "float", "grid", [2, 2]), Input("mask", "bool", "mask", [2]), Input("price", "dense", 0)]
    graph = Graph(
        inputs=inputs,
        nodes=[Node(op, reads.split(), [made], attributes) for op, reads, made, attributes in nodes],
        outputs={"score": Output("score"), "priced": Output("priced"), "item": Output("opposite")},
        lengths={"steps": 2},
    )
    features = {
        "history": FeatureConfig(table="items", pooling="none"),
        "item": FeatureConfig(table="items", pooling="none", length=1, rows=100),
        "grid": FeatureConfig(ids="number", pooling="none", length=4),
        "mask": FeatureConfig(ids="integer", pooling="none", length=2),
    }
    config = InputConfig(features=features, dense=DenseConfig(columns=["price"]))
    head = imported_head(graph, {}, Imported(outputs={}))
    return cpu_tbe.Model([cpu_tbe.Table.from_float("items", ITEMS, "fp32")], Definition(config, head=head))


def imported_sample(lengths):
    """Columns for `imported`, with histories of these lengths, and the outputs that they should give."""
    rng, size = np.random.default_rng(len(lengths)), len(lengths)
    histories = [rng.integers(300, size=length) for length in lengths]
    columns = {"history": np.array(histories) if len(set(lengths)) == 1 else histories}
    columns |= {"item": rng.integers(100, size=size), "grid": rng.normal(size=(size, 2, 2)).astype("f4")}
    columns |= {"mask": rng.random((size, 2)) < 0.7, "price": rng.normal(size=size).astype("f4")}
    items = ITEMS[columns["item"]].astype("f8")
    score = np.array([ITEMS[history].sum(0) @ item for history, item in zip(histories, items, strict=True)])
    priced = (columns["grid"].astype("f8") * columns["mask"][:, None]).sum(2) * columns["price"][:, None]
    return columns, {"score": score, "priced": priced, "item": -items}


def as_lists(columns):
    return {name: [np.asarray(value).tolist() for value in column] for name, column in columns.items()}


def as_records(columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*as_lists(columns).values(), strict=True)]


def two_tower():
    """Its feature `item` is named as a tower is."""
    features = {"user": FeatureConfig(table="users"), "item": FeatureConfig(table="items")}
    settings = {"activation": "none", "normalize": True, "scale": 2.0}
    settings |= {"query": {"inputs": ["user"], "relu_last": False}, "item": {"inputs": ["item"], "relu_last": False}}
    tables = [cpu_tbe.Table.from_float("users", USERS, "fp32"), cpu_tbe.Table.from_float("items", ITEMS, "fp32")]
    return cpu_tbe.Model(tables, Definition(InputConfig(features=features), head=Head("two_tower", {}, settings)))


def towers(users, items):
    query, item = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (USERS[users], ITEMS[items]))
    return {"score": 2 * (query * item).sum(1), "query": query, "item": item}


def assert_outputs(found, expected):
    assert list(found) == list(expected)
    for name, values in expected.items():
        assert np.shape(found[name]) == values.shape
        np.testing.assert_allclose(found[name], values, atol=1e-5)


def arrow_stream(table, options=None, **settings):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table, **settings)
    return sink.getvalue().to_pybytes()


def pool(table, values, offsets, weights=None, mean=False):
    rows = table[values].astype(np.float64) * (values >= 0)[:, None]
    rows *= 1 if weights is None else weights[:, None]
    bags = [rows[start:stop] for start, stop in itertools.pairwise(offsets)]
    return np.array([bag.sum(0) / (max(len(bag), 1) if mean else 1) for bag in bags]).reshape(-1, table.shape[1])


def sample(seed, size):
    """Protocol inputs for `ranker`, and the outputs that they should give."""
    rng = np.random.default_rng(seed)
    inputs = {"dense": rng.normal(size=(size, 2)).astype(np.float32), "user": rng.integers(0, 20, size)}
    for name in ("history", "tags"):
        inputs[f"{name}__offsets"] = np.concatenate([[0], rng.integers(0, 4, size).cumsum()])
        inputs[f"{name}__values"] = rng.integers(-1, 300, inputs[f"{name}__offsets"][-1])
    inputs["tags__weights"] = rng.normal(size=len(inputs["tags__values"])).astype(np.float32)
    outputs = {
        "user": USERS[inputs["user"]].astype(np.float64),
        "history": pool(ITEMS, inputs["history__values"], inputs["history__offsets"], mean=True),
        "tags": pool(ITEMS, inputs["tags__values"], inputs["tags__offsets"], inputs["tags__weights"]),
    }
    bottom = np.maximum(inputs["dense"].astype(np.float64) @ HEAD["bottom.0.weight"].T + HEAD["bottom.0.bias"], 0)
    vectors = np.stack([bottom, *outputs.values()], axis=1)
    dots = (vectors @ vectors.transpose(0, 2, 1))[:, *np.triu_indices(4, 1)]
    logits = np.hstack([bottom, dots]) @ HEAD["top.0.weight"][0] + HEAD["top.0.bias"]
    return inputs, outputs | {"score": 1 / (1 + np.exp(-logits))}


def tensor(name, array, **overrides):
    array = np.asarray(array)
    datatype = {"f": "FP", "i": "INT", "u": "UINT", "b": "BOOL"}[array.dtype.kind]
    datatype += "" if datatype == "BOOL" else str(8 * array.itemsize)
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": array.tolist()} | overrides


def infer_request(inputs, **more):
    return {"inputs": [tensor(name, array) for name, array in inputs.items()], **more}


def grpc_request(model, inputs, raw=True, outputs=()):
    """In tritonclient's generated code."""
    from tritonclient.grpc import service_pb2

    request = service_pb2.ModelInferRequest(model_name=model, outputs=[{"name": name} for name in outputs])
    request.parameters["priority"].uint64_param = 1
    for name, array in inputs.items():
        datatype = tensor(name, array)["datatype"]
        described = request.inputs.add(name=name, datatype=datatype, shape=array.shape)
        if raw:
            request.raw_input_contents.append(array.tobytes())
        else:
            field = (
                datatype.lower() if datatype.endswith("64") or datatype == "FP32" else datatype.lower().rstrip("12368")
            )
            getattr(described.contents, f"{field}_contents").extend(array.ravel().tolist())
    return request


def infer_batch(model, text):
    """The batch that the server reads from this JSON."""
    message = msgspec.json.decode(text, type=InferRequest)
    return layout_for(model, message, Limits()).read(model, message.inputs, b"").batch


def refused(response, status, code):
    """The message, once the refusal is known to be this one."""
    assert (response.status_code, response.json().get("code")) == (status, code), response.text
    assert response.headers["content-type"] == "application/json"
    return response.json()["error"]


def wire(path, content, extra=""):
    body = content if isinstance(content, bytes) else json.dumps(content).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{extra}Content-Length: {len(body)}\r\n\r\n".encode() + body


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)
