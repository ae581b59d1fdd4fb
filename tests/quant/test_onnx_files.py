"""ONNX files as they are stored, and those that are damaged, too large, or reach for other files."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import cpu_tbe
from cpu_tbe_quant.config.model_config import ModelConfig
from cpu_tbe_quant.conversion import read_model
from cpu_tbe_quant.onnx_import import reference
from tests.quant.commands import normal, refused
from tests.quant.onnx_models import DIM, Graph, assert_same, exact, ids

LARGE = 3000  # rows, so that the table is read from its place in the file
TABLE = normal(LARGE, DIM)


def lookup(dtype="f4"):
    g = Graph()
    return g, g.Gather(g.weight("t.weight", TABLE.astype(dtype)), g.input("x"))


def assert_reads(path, table=TABLE):
    x = np.arange(LARGE)
    np.testing.assert_array_equal(exact(path).predict({"x": x}), table.astype("f4"))


def external(folder, **place):
    g, rows = lookup()
    model = g.model(y=rows)
    (folder / "data").write_bytes(bytes(7) + TABLE.tobytes())
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": "data", "offset": 7} | place).items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f8"])
def test_other_floats_are_computed_as_float32(dtype, tmp_path):
    g, rows = lookup(dtype)
    scaled = g.Mul(
        rows, g.Cast(g.weight("scale", np.full(DIM, 2, "f4")), to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    )
    assert_reads(g.save(tmp_path, y=scaled), 2 * TABLE.astype(dtype).astype("f4"))


def test_a_table_may_be_external_a_list_of_floats_or_a_constant(tmp_path):
    assert_reads(external(tmp_path))
    g, rows = lookup()
    g.tensors[0] = helper.make_tensor("t.weight", TensorProto.FLOAT, TABLE.shape, TABLE.ravel())
    assert_reads(g.save(tmp_path, y=rows))
    g = Graph()
    assert_reads(g.save(tmp_path, y=g.Gather(TABLE, g.input("x"))))


def test_a_link_to_the_model_or_within_its_folder_is_followed(tmp_path):
    (inner := tmp_path / "inner").mkdir()
    g, rows = lookup()
    (inner / "link").symlink_to(g.save(tmp_path, y=rows))
    assert_reads(inner / "link")
    (inner / "same").symlink_to("data")
    assert_reads(external(inner, location="same"))


@pytest.mark.parametrize(
    ("place", "reason"),
    [
        ({"location": "../outside"}, "out of the model's folder"),
        ({"location": "link"}, "out of the model's folder"),
        ({"location": "up/outside"}, "out of the model's folder"),
        ({"location": "ABSOLUTE"}, "out of the model's folder"),
        ({"location": "absent"}, "no such file"),
        ({"location": "."}, "no such file"),
        ({"offset": 8}, "not all in that file"),
        ({"offset": -1}, "not all in that file"),
        ({"offset": "seven"}, "is kept in 'data', but"),
        ({"length": 12}, "its shape takes 96,000 bytes"),
    ],
)
def test_external_data_stays_in_its_folder_and_its_file(place, reason, tmp_path):
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "outside").write_bytes(bytes(7) + TABLE.tobytes())
    (folder / "link").symlink_to(tmp_path / "outside")
    (folder / "up").symlink_to(tmp_path)
    place = {"location": tmp_path / "outside"} if place.get("location") == "ABSOLUTE" else place
    assert reason in refused(external(folder, **place))


def with_functions(g, output, bodies):
    model = g.model(y=output)
    model.opset_import.add(domain="local", version=1)
    for name, nodes in bodies.items():
        model.functions.append(helper.make_function("local", name, ["a"], ["b"], nodes, model.opset_import))
    return model


def call(name, given="a", made="b"):
    return helper.make_node(name, [given], [made], domain="local")


def test_functions_are_inlined_and_nodes_sorted(tmp_path):
    g, rows = lookup()
    g.nodes.append(call("twice", rows, "result"))
    bodies = {"once": [helper.make_node("Tanh", ["a"], ["b"])], "twice": [call("once", made="c"), call("once", "c")]}
    onnx.save(with_functions(g, "result", bodies), tmp_path / "model.onnx")
    assert_same(exact(tmp_path / "model.onnx"), tmp_path / "model.onnx", {"x": ids(5)})
    g, rows = lookup()
    result = g.Neg(g.Abs(rows))
    g.nodes.reverse()
    assert_reads(g.save(tmp_path, y=result), -np.abs(TABLE))


def body(nodes, inputs, outputs):
    kinds = {"i": TensorProto.INT64, "c": TensorProto.BOOL}
    ends = (
        [helper.make_tensor_value_info(n, kinds.get(n[0], 1), [] if n[0] in kinds else None) for n in names]
        for names in (inputs, outputs)
    )
    return helper.make_graph(nodes, "body", *ends)


def nested(g, rows):
    node = helper.make_node("Identity", [rows], ["x0"])
    for depth in range(1, 20):
        other = body([helper.make_node("Identity", [rows], ["other"])], [], ["other"])
        node = helper.make_node(
            "If", [g.constant(True)], [f"x{depth}"], then_branch=body([node], [], node.output), else_branch=other
        )
    g.nodes.append(node)
    return g.model(y=node.output[0])


def endless(g, rows):
    nodes = [helper.make_node("Identity", ["c"], ["c2"]), helper.make_node("Atan", ["v"], ["v2"])]
    return g.model(y=g.Loop("", True, rows, body=body(nodes, ["i", "c", "v"], ["c2", "v2"])))


def with_tensor(**fields):
    def model(g, rows):
        g.tensors.append(TensorProto(name="w", **fields))
        return g.model(y=g.Add(rows, "w"))

    return model


def cycle(g, rows):
    g.nodes += [helper.make_node("Add", [rows, "b"], ["a"]), helper.make_node("Neg", ["a"], ["b"])]
    return g.model(y="b")


def doubling(g, rows):
    g.nodes.append(call("f0", rows, "result"))
    bodies = {f"f{n}": [call(f"f{n + 1}", *ends) for ends in ("ac", "cd", "de", "eb")] for n in range(14)}
    return with_functions(g, "result", bodies)


def recursive(g, rows):
    g.nodes.append(call("f", rows, "result"))
    return with_functions(g, "result", {"f": [call("f")]})


BAD = {
    "a cycle": (cycle, "has a cycle"),
    "a name defined twice": (lambda g, rows: g.model(x=rows), "defines 'x' twice"),
    "an undefined name": (lambda g, rows: g.model(y=g.Add(rows, "nothing")), "nothing defines"),
    "an unknown operator": (lambda g, rows: g.model(y=g.Frobnicate(rows)), "cannot load the model"),
    "shapes that do not fit": (lambda g, rows: g.model(y=g.layer(rows, DIM + 1, 1)), "cannot run the model"),
    "deep nesting": (nested, "nest over 16"),
    "functions that multiply": (doubling, "the limit is 100,000"),
    "a recursive function": (recursive, "nest over 16"),
    "an endless loop": (endless, "runs for over"),
    "a vast result": (
        lambda g, rows: g.model(y=g.Add(rows, g.ConstantOfShape([2**20, 2**12, 1, 1]))),
        "cannot run the model",
    ),
    "a vast input": (lambda g, rows: g.model(y=rows, z=g.input("wide", 2**30, dtype="f4")), "the limit is 1,048,576"),
    "a vast shape": (with_tensor(data_type=1, dims=[2**40, 2**40]), "impossible shape"),
    "too few values": (with_tensor(data_type=1, dims=[2**30], raw_data=bytes(8)), "does not fill its shape"),
    "text": (with_tensor(data_type=TensorProto.STRING, dims=[1], string_data=[b"a"]), "only floats, integers"),
    "NaN": (
        lambda g, rows: g.model(y=g.Add(rows, g.weight("w", np.full(DIM, np.nan, "f4")))),
        "'w' (float32 [8]) holds NaN",
    ),
}


@pytest.mark.parametrize("name", BAD)
def test_a_malformed_or_oversized_graph_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "MAX_SECONDS", 1 if name == "an endless loop" else 30)
    make, reason = BAD[name]
    (tmp_path / "model.onnx").write_bytes(make(*lookup()).SerializeToString())
    assert reason in refused(tmp_path / "model.onnx")


def test_a_file_that_is_cut_short_or_damaged_never_gives_a_traceback(tmp_path):
    g = Graph()
    whole = g.save(
        tmp_path, y=g.Softmax(g.layer(g.Gather(g.table("t", 2, 2), g.input("x")), 2, 2), axis=1)
    ).read_bytes()
    path, rng, refusals = tmp_path / "model.onnx", np.random.default_rng(0), 0
    for size in (3, 20, len(whole) // 2, len(whole) - 6):
        path.write_bytes(whole[:size])
        assert "cut short" in refused(path)
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.integers(3, len(whole))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            read_model(path, ModelConfig())
        except cpu_tbe.Error:
            refusals += 1
    assert refusals > 50


@pytest.mark.slow
def test_a_table_past_2_gb_is_streamed(tmp_path):
    rows, dim, last = 2_200_000, 256, normal(1, 256)
    path = external(tmp_path, offset=0)
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].dims[:] = rows, dim
    path.write_bytes(model.SerializeToString())
    with (tmp_path / "data").open("wb") as file:  # a hole, which takes no space, and then the last row
        file.seek((rows - 1) * dim * 4)
        file.write(last.tobytes())
    script = "import atexit, cpu_tbe.cli\natexit.register(lambda: print(open('/proc/self/status').read()))\n"
    script += "cpu_tbe.cli.main()"
    command = [sys.executable, "-c", script, "convert", path, tmp_path / "1", "--format", "int2"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert int(printed.partition("VmHWM:")[2].split()[0]) < 1_000_000  # kB
    found = cpu_tbe.Model.load(tmp_path / "1").predict({"x": [rows - 1, 0]})
    assert np.corrcoef(found[0], last[0])[0, 1] > 0.8 and not found[1].any()


def test_an_input_of_text_is_refused_with_advice_that_works(tmp_path):
    g = Graph()
    rows = g.LabelEncoder(g.input("x", dtype=object), keys_strings=["a", "b"], values_int64s=[1, 2], default_int64=0)
    g.nodes[-1].domain = "ai.onnx.ml"
    message = refused(g.save(tmp_path, y=g.Gather(g.weight("t.weight", TABLE), rows)))
    assert "input 'x' is text" in message and "`vocabulary`" in message
    g, rows = lookup()
    model = exact(g.save(tmp_path, y=rows), '[features]\nx = { vocabulary = ["", "a", "b"], unknown = 0 }')
    np.testing.assert_array_equal(model.predict({"x": ["b", "new", "a"]}), TABLE[[2, 0, 1]])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, ml_dtypes.bfloat16])
def test_an_empty_constant_converts(dtype, tmp_path):
    g, rows = lookup()
    ones = g.Concat(g.Cast(g.weight("nothing", np.empty(0, dtype)), to=TensorProto.FLOAT), np.ones(DIM), axis=0)
    assert_reads(g.save(tmp_path, y=g.Mul(rows, ones)))
