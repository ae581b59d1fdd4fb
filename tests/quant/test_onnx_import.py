"""Whole models from ONNX: their tables, columns and outputs, and the engine that runs them."""

import json

import numpy as np

from tests.quant.commands import converted, run
from tests.quant.onnx_models import assert_same, exact, in_onnxruntime, ranker, ranker_rows


def test_one_command_converts_a_whole_model(tmp_path):
    g, logit = ranker()
    path, rows = g.save(tmp_path, score=g.Sigmoid(logit)), ranker_rows()
    assert_same(exact(path), path, rows)
    printed = run("convert", path, tmp_path / "1")
    assert "engine: native" in printed and "proved the float form against onnxruntime" in printed
    model = converted(path)
    assert {name: table.format for name, table in model.tbe.tables.items()} == {"users": "int8", "items": "int8"}
    np.testing.assert_allclose(model.predict(rows), in_onnxruntime(path, rows)["score"][:, 0], atol=2e-3)
    interface = json.loads(run("inspect", tmp_path / "1", "--json"))["interface"]
    assert {name: column["type"] for name, column in interface["columns"].items()} == {
        "price": "number",
        "user": "integer",
        "item": "integer",
    }
    assert interface["outputs"] == {"score": {"shape": [-1]}}
    assert "outputs: score [batch]" in run("inspect", tmp_path / "1")
