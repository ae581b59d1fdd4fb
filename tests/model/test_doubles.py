"""A column of doubles keeps every bit, through each reader."""

import json

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cpu_tbe
from cpu_tbe.client import wire
from cpu_tbe.client.raw_values import RawRequest
from cpu_tbe.client.reads import raw_columns
from cpu_tbe.datafiles.reading import read_batches
from cpu_tbe.graph.definition import Input
from cpu_tbe.snapshot.config import FeatureConfig
from cpu_tbe_server.protocols.grpc.infer import parse_infer
from cpu_tbe_server.protocols.grpc.messages import decode
from cpu_tbe_server.protocols.v1.bodies import PREDICT, parse_body
from cpu_tbe_server.protocols.v2.layout import layout_for
from cpu_tbe_server.protocols.v2.messages import InferRequest
from cpu_tbe_server.protocols.v2.signature import signature_of
from cpu_tbe_server.service.settings import Limits
from cpu_tbe_server.service.steps import finish
from tests.graph.graphs import model_of
from tests.server.models import grpc_request, infer_request

VALUES = np.array([1.7e9 + 5.123456, -0.1, 2.0**53 - 1, 1e-200, 1e200, 0.0, *np.random.default_rng(0).normal(size=58)])
COLUMNS = {"id": np.zeros(len(VALUES), np.int64), "time": VALUES}


def model_with(**settings):
    features = {
        "id": FeatureConfig(table="t", pooling="none", length=1),
        "time": FeatureConfig(**{"ids": "double", "pooling": "none", "length": 1} | settings),
    }
    return model_of([("Lookup", "id", "y", {"table": "t", "shape": [4]})], [Input("id", "int", "id")], features)


@pytest.fixture(scope="module")
def model():
    return model_with()


def doubles(batch):
    return batch.take(features=(1,)).ids.view(np.float64).tolist()


def encoded(model, columns):
    return doubles(model.encoder.encode(columns, None, model.encoder.everything))


@pytest.mark.parametrize(
    "form",
    [dict, pa.table, pd.DataFrame, lambda x: pa.table(x).to_pydict(), lambda x: pa.table(x).to_pylist()],
)
def test_in_memory(model, form):
    assert encoded(model, form(COLUMNS)) == VALUES.tolist()
    assert model.describe().columns["time"].type == "double"


def test_text_missing_values_and_padding():
    model = model_with(length=3, pad="left", padding=2**24 + 1, missing=7, separator="|")
    assert encoded(model, {"id": [0], "time": [[None, 1700000005]]}) == [2**24 + 1, 7, 1700000005]
    assert encoded(model, {"id": [0], "time": ["0.1|1e-300|-1.5e300"]}) == pytest.approx(
        [0.1, 1e-300, -1.5e300], 1e-15, 0
    )
    for value in (float("inf"), "1e400", "soon"):
        with pytest.raises(cpu_tbe.BadValue, match=r"'time', row 0.*not a finite number"):
            encoded(model, {"id": [0], "time": [value]})


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_files(model, kind, tmp_path):
    path, rows = tmp_path / f"rows.{kind}", pa.table(COLUMNS).to_pylist()
    if kind == "parquet":
        pq.write_table(pa.table(COLUMNS), path)
    else:
        lines = map(json.dumps, rows) if kind == "jsonl" else ["id,time", *(f"0,{row['time']!r}" for row in rows)]
        path.write_text("\n".join(lines))
    (found,) = read_batches(str(path), model.definition.inputs)
    assert encoded(model, found.columns) == VALUES.tolist()


@pytest.mark.parametrize("columns", [COLUMNS, pa.table(COLUMNS).to_pydict(), pa.table(COLUMNS).to_pylist()])
def test_from_the_client_to_v1(model, columns, monkeypatch):
    monkeypatch.setattr(model._requests, "needs", lambda _: model.encoder.everything)  # its graph does not read `time`
    body, _ = RawRequest(dict).body(raw_columns(columns, None), True, {}, ())
    query, *_ = finish(parse_body(model, Limits(), PREDICT, body))
    assert doubles(query.batch) == VALUES.tolist()


def read_v2(model, text, binary=b""):
    request = msgspec.json.decode(text, type=InferRequest)
    return doubles(layout_for(model, request, Limits()).read(model, request.inputs, binary).batch)


def test_v2_and_grpc(model):
    assert [x.datatype for x in signature_of(model).listed_inputs] == ["INT64", "FP64"]
    assert read_v2(model, json.dumps(infer_request(COLUMNS))) == VALUES.tolist()
    for values in (VALUES, VALUES.tolist(), np.ones(len(VALUES), "f4") / 3):
        body, headers = wire.encode_tensors({"id": COLUMNS["id"]}, {"time": values}, [], "head")
        at = int(headers["inference-header-content-length"])
        assert read_v2(model, body[:at], body[at:]) == np.asarray(values).tolist()
    for raw in (True, False):
        message = decode("InferRequest", grpc_request("m", COLUMNS, raw).SerializeToString(), Limits())
        assert doubles(parse_infer(model, message, Limits())[0].batch) == VALUES.tolist()
    with pytest.raises(cpu_tbe.BadValue, match="position 1 is not a finite float64"):
        read_v2(model, json.dumps(infer_request(COLUMNS)).replace("-0.1,", "1e999,"))
