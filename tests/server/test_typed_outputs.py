"""Outputs of int64, bool and float64 come back exactly, through every interface."""

import csv
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tritonclient.grpc
import tritonclient.http

import cpu_tbe
from cpu_tbe.batch import BatchScorer
from tests.quant.commands import converted, normal, refusal, refused, run, write_csv
from tests.quant.onnx_models import DIM, ROWS, Graph
from tests.server.test_grpc import connect, tensors
from tests.server.test_v2 import triton_inputs
from tests.serving import serving

TABLE, SKUS, IDS = normal(ROWS, DIM), 2**53 + 1 + 2 * np.arange(DIM), np.arange(ROWS)
BEST = SKUS[np.argsort(-TABLE, axis=1)]
EXPECTED = {
    "skus": BEST,
    "best": BEST[:, 0],
    "liked": TABLE[:, 0] > 0,
    "signs": TABLE > 0,
    "time": TABLE[:, 0].astype("f8") + 1.7e9,
    "times": TABLE.astype("f8") + 1.7e9,
    "vector": TABLE,
}


def typed_onnx(folder):
    g = Graph()
    rows = g.Gather(g.weight("t.weight", TABLE), g.input("x"))
    skus = g.Gather(g.weight("codes", SKUS), g.TopK(rows, [DIM], outputs=2)[1])
    signs, times = g.Greater(rows, 0.0), g.Add(g.Cast(rows, to=11), g.weight("epoch", np.float64(1.7e9)))
    best, liked, time = (g.Gather(values, 0, axis=1) for values in (skus, signs, times))
    return g.save(folder, skus=skus, best=best, liked=liked, signs=signs, time=time, times=times, vector=rows)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    run("convert", typed_onnx(folder), folder / "typed", "--format", "fp32")
    return folder / "typed"


@pytest.fixture(scope="module")
def server(snapshot):
    with serving(snapshot, "--grpc-port", 0) as server:
        yield server


def assert_exact(found, rows=IDS):
    for name, expected in EXPECTED.items():
        np.testing.assert_array_equal(found[name], expected[rows], strict=True)


def assert_listed(found):
    """As JSON, in which 1, 1.0 and true differ."""
    assert json.dumps(found, sort_keys=True) == json.dumps({n: x.tolist() for n, x in EXPECTED.items()}, sort_keys=True)


def test_the_library(snapshot):
    model = cpu_tbe.Model.load(snapshot)
    assert model.output_types == {name: x.dtype for name, x in EXPECTED.items()}
    assert [x.type for x in model.describe().outputs.values()] == [x.dtype.name for x in EXPECTED.values()]
    assert f"skus [batch, {DIM}] int64" in run("inspect", snapshot)
    for rows in (IDS, IDS[:1], IDS[:0]):
        assert_exact(model.predict_all({"x": rows}), rows)


def test_v1(server):
    path = "/v1/models/typed"
    assert_listed(server.http.post(f"{path}:predict", json={"inputs": {"x": IDS.tolist()}}).json()["outputs"])
    rows = server.http.post(f"{path}:predict", json={"instances": [{"x": x} for x in range(ROWS)]}).json()[
        "predictions"
    ]
    assert_listed({name: [row[name] for row in rows] for name in EXPECTED})
    metadata = server.http.get(f"{path}/metadata").json()["metadata"]["signature_def"]["signature_def"]
    types = [metadata["serving_default"]["outputs"][name]["dtype"] for name in ("best", "liked", "time", "vector")]
    assert types == ["DT_INT64", "DT_BOOL", "DT_DOUBLE", "DT_FLOAT"]


def test_the_client_also_when_requests_are_merged(server):
    with cpu_tbe.Client(server.url, "typed") as client, ThreadPoolExecutor(8) as pool:
        for rows in (IDS, IDS[:0], np.tile(IDS, 20)):
            assert_exact(client.predict({"x": rows}).outputs, rows)
            assert_exact(client.predict(ids={"x": rows}).outputs, rows)
        for row, reply in enumerate(pool.map(lambda row: client.predict({"x": [row]}), range(ROWS))):
            assert_exact(reply.outputs, [row])


def test_v2_and_grpc(server):
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.port}") as client:
        types = [output["datatype"] for output in client.get_model_metadata("typed")["outputs"]]
        assert types == ["INT64", "INT64", "BOOL", "BOOL", "FP64", "FP64", "FP32"]
        for binary in (True, False):
            outputs = [tritonclient.http.InferRequestedOutput(name, binary) for name in EXPECTED]
            reply = client.infer("typed", triton_inputs({"x": IDS}), outputs=outputs)
            assert_exact({name: reply.as_numpy(name) for name in EXPECTED})
    with connect(server) as client:
        reply = client.infer("typed", tensors({"x": IDS}))
        assert_exact({name: reply.as_numpy(name) for name in EXPECTED})


def test_the_limit_on_a_reply_counts_wide_values_whole(snapshot, tmp_path):
    with (
        serving(snapshot, "--state-dir", tmp_path, "--max-reply-bytes", 6 * ROWS * DIM) as server,
        cpu_tbe.Client(server.url, "typed") as client,
    ):
        assert client.predict(ids={"x": IDS}, outputs="vector").predictions.shape == (ROWS, DIM)
        with pytest.raises(cpu_tbe.Error, match=f"could take {8 * ROWS * DIM:,} bytes"):
            client.predict(ids={"x": IDS}, outputs="skus")


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "csv"])
def test_files_with_a_rejected_row(snapshot, kind, tmp_path):
    rows, out = write_csv(tmp_path / "rows.csv", {"x": [ROWS, *IDS], "label": [0, *IDS % 2]}), tmp_path / f"out.{kind}"
    run("score", snapshot, rows, out, "--rejects", tmp_path / "bad.csv")
    if kind == "parquet":
        table = pq.read_table(out)
        assert [table[name].type for name in ("best", "liked", "time")] == [pa.int64(), pa.bool_(), pa.float64()]
        records = table.to_pylist()
    elif kind == "jsonl":
        records = list(map(json.loads, out.read_text().splitlines()))
    else:
        records = [{key: json.loads(x) for key, x in row.items()} for row in csv.DictReader(out.read_text().split())]
        for record in records:
            record |= {name: [record[f"{name}_{n}"] for n in range(DIM)] for name in EXPECTED.keys() - record.keys()}
    assert_exact({name: np.array([x[name] for x in records], "f4" if name == "vector" else None) for name in EXPECTED})


def test_a_mapper_for_ray(snapshot):
    scorer = BatchScorer(snapshot)
    assert_exact(scorer({"x": IDS}))
    assert_listed(scorer(pa.table({"x": IDS})).drop_columns("x").to_pydict())


def test_only_floats_are_searched_by(snapshot, server, tmp_path):
    model, rows = cpu_tbe.Model.load(snapshot), write_csv(tmp_path / "rows.csv", {"x": IDS})
    with pytest.raises(cpu_tbe.InvalidInput, match="'skus' is int64"):
        model.search("t", {"x": [1]}, output="skus")
    assert model.search("t", {"x": [1]}, output="times", k=1).ids[0, 0] == TABLE.sum(1).argmax()
    body = {"table": "t", "output": "signs", "inputs": {"x": [1]}}
    assert "'signs' is bool" in server.http.post("/v1/models/typed:search", json=body).json()["error"]
    assert "is int64" in refusal("score", snapshot, rows, tmp_path / "o.csv", "--search", "t", "--model-output", "skus")
    run("score", snapshot, rows, tmp_path / "o.csv", "--search", "t", "--model-output", "times")
    index = "index", snapshot, rows, tmp_path / "2", "--key", "x", "--table", "v", "--format", "fp32", "--output"
    assert "is int64" in refusal(*index, "skus")
    run(*index, "times")


@pytest.mark.parametrize("kind", ["npz", "parquet", "jsonl"])
def test_verify_has_no_tolerance_for_ids_or_booleans(kind, tmp_path):
    path, rows = typed_onnx(tmp_path), write_csv(tmp_path / "rows.csv", {"x": IDS})

    def flags(expected):
        table, file = pa.table({name: x.tolist() for name, x in expected.items()}), tmp_path / f"expected.{kind}"
        if kind == "npz":
            np.savez(file, **expected)
        elif kind == "parquet":
            pq.write_table(table, file)
        else:
            file.write_text("\n".join(map(json.dumps, table.to_pylist())))
        return "--format", "fp32", "--verify", rows, "--expect", file, "--tolerance", 2

    converted(path, *flags(EXPECTED))
    for name in ("skus", "best", "liked", "signs"):
        wrong = EXPECTED[name].copy()
        wrong[7] ^= True
        assert "the first is in row 7" in refused(path, *flags(EXPECTED | {name: wrong}))


def test_drift_of_ids_is_the_share_that_differ(tmp_path):
    path, rows = typed_onnx(tmp_path), write_csv(tmp_path / "rows.csv", {"x": IDS})
    (config := tmp_path / "model.toml").write_text('[tables.t]\nformat = "int2"')
    printed = run("convert", path, tmp_path / "1", "--config", config, "--sample", rows)
    share = np.mean(cpu_tbe.Model.load(tmp_path / "1").predict({"x": IDS}) != BEST)
    assert share > 0 and f"drift of skus from the float model, on {ROWS} rows: {share:.2%} of values differ" in printed
    facts = json.loads(run("report", tmp_path / "1", path, rows, "--json"))
    assert facts["drift_by_output"]["skus"]["mean"] == pytest.approx(share) and facts["drift"]["max"] < 200
