"""`convert` and `inspect`, from safetensors and NumPy files."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save_file

import cpu_tbe
from cpu_tbe.snapshot.tensor_file import Tensor, file_chunks
from tests.quant.commands import (
    CONFIG,
    TABLES,
    converted,
    dlrm_rows,
    dlrm_scores,
    dlrm_state,
    inputs_of,
    normal,
    refusal,
    refused,
    run,
    saved,
)


def values(model):
    return {name: table.to_float() for name, table in model.tbe.tables.items()}


@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_the_trained_dlrm_matches_pytorch(data, holdout, expected, tmp_path, format):
    folder = data / "dlrm"
    flags = "--format", format, "--dense-format", "fp32", "--config", folder / "model.toml"
    run("convert", folder / "model.safetensors", tmp_path / "1", *flags)
    np.testing.assert_allclose(cpu_tbe.Model.load(tmp_path / "1").predict(holdout), expected[format], rtol=0, atol=1e-6)


def test_safetensors_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from cpu_tbe.cli import main; main()"
    command = [sys.executable, "-c", code, "convert", saved(tmp_path, {"a": normal(3, 4)}), tmp_path / "1"]
    assert "wrote" in subprocess.run(command, capture_output=True, text=True).stdout


def test_plain_tables_need_no_config_and_the_rest_is_listed(tmp_path):
    weights = normal(3000, 700)  # several blocks
    state = {"module.users.weight": weights, "[red]t_10": normal(4, 3), "[red]t_2": normal(5, 1), "step": np.ones(1)}
    state |= {"fc.weight": normal(2, 3), "fc.bias": normal(2), "ids\x1b": np.ones((2, 2), np.int64)}
    out = run("convert", saved(tmp_path, state), tmp_path / "1")
    model = cpu_tbe.Model.load(tmp_path / "1")
    assert [feature.name for feature in model.tbe.features] == ["[red]t_2", "[red]t_10", "users"]
    np.testing.assert_array_equal(model.tbe.tables["users"].packed(), cpu_tbe.Table.from_float("t", weights).packed())
    assert "[red]t_10" in out and "(a linear layer): fc.weight" in out and "(its type is int64): 'ids\\x1b'" in out
    users = json.loads(run("inspect", tmp_path / "1", "--json"))["tables"]["users"]
    errors = values(model)["users"].astype(np.float64) - weights
    assert (users["bytes"], users["quantization"]["source_bytes"]) == (3000 * 704, weights.nbytes)
    assert users["quantization"]["rms_error"] == pytest.approx(np.sqrt((errors**2).mean()))
    assert users["quantization"]["max_error"] == pytest.approx(np.abs(errors).max())
    assert ["users", "int8", "3,000", "700", "8.40", "MB", "2.11", "MB"] in [
        line.split()[:8] for line in run("inspect", tmp_path / "1").splitlines()
    ]


def test_selecting_tensors(tmp_path):
    checkpoint = saved(tmp_path, dlrm_state())
    assert "--write-config" in refused(checkpoint)  # a head is never given a guessed order
    assert "over_arch.model.1.bias" in run("convert", checkpoint, tmp_path / "1", "--tensor", "*.users")
    assert list(values(cpu_tbe.Model.load(tmp_path / "1"))) == [f"{TABLES}.users"]
    assert f"did you mean '{TABLES}.users.weight'" in refused(checkpoint, "--tensor", f"{TABLES}.usrs.weight")


def test_half_and_double_precision(tmp_path):
    exact = np.array([[1.5, -2, 0.25], [96, 0, -0.375]], np.float32)
    tensors = [Tensor.of("half", exact.astype("f2")), Tensor.of("double", exact.astype("f8"))]
    tensors += [Tensor.of("brain", (exact.view(np.uint32) >> 16).astype(np.uint16))]
    (tmp_path / "c").write_bytes(
        b"".join(file_chunks(tensors)).replace(b'"U16","shape":[2,3]', b'"BF16","shape":[2,3]').replace(b"} ", b"}", 1)
    )
    found = values(converted(tmp_path / "c", "--format", "fp32"))
    assert len(found) == 3 and all((values == exact).all() for values in found.values())


def test_shards(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    names = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    first, second = (saved(folder, {key: normal(3, 4)}, name) for key, name in names.items())
    assert list(values(converted(folder))) == list(values(converted(first))) == ["a", "b"]
    second.rename(tmp_path / "away")
    assert names["b"] in refused(folder)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    assert f"tensor 'b' is in '{names['b']}', which is not beside" in refused(folder)
    (tmp_path / "away").rename(second)
    assert list(values(converted(folder))) == ["a", "b"]


@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, lambda array: array.astype(">f4")])
def test_numpy_files(tmp_path, arrange):
    weights = normal(2500, 500)
    np.save(tmp_path / "users.npy", arrange(weights))
    np.savez(tmp_path / "plain.npz", users=arrange(weights), names=np.array([{}], object))
    np.savez_compressed(tmp_path / "small.npz", users=arrange(weights[:9]))
    for name, wanted in (("users.npy", weights), ("plain.npz", weights), ("small.npz", weights[:9])):
        np.testing.assert_array_equal(values(converted(tmp_path / name, "--format", "fp32"))["users"], wanted)


def test_damaged_files_name_the_tensor_and_the_cause(tmp_path):
    np.save(tmp_path / "users.npy", normal(90, 40))
    np.savez(tmp_path / "all.npz", users=normal(90, 40))
    for path in (saved(tmp_path, {"users": normal(90, 40)}), tmp_path / "users.npy"):
        path.write_bytes(path.read_bytes()[:-10])
        assert "cut short: tensor 'users' lacks 10 bytes" in refused(path)
    whole = (path := tmp_path / "all.npz").read_bytes()
    for content, message in [
        (whole[:9000] + b"\0\1\2\3" + whole[9004:], "tensor 'users': Bad CRC"),
        (whole[:-40], "cut short"),
        (whole[:5000], "cut short or damaged: after its 5,000 bytes"),
        (b"", "empty"),
        (b"a,b\n1,2\n", "not a checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ]:
        path.write_bytes(content)
        assert message in refused(path)
    assert "No such file" in refused(tmp_path / "absent")


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        (f"{TABLES}.items.weight", lambda w: np.where(np.arange(400)[:, None] == 7, np.nan, w), "row 7 holds nan"),
        (f"{TABLES}.items.weight", lambda w: w - np.float32(70000), "row 0 spans"),
        (f"{TABLES}.items.weight", lambda w: w[:, :8], "has dim 8, but the head takes dim 16"),
        ("over_arch.model.1.weight", lambda w: w * np.inf, "must be finite"),
        ("over_arch.model.1.weight", lambda w: w[:, :5], "takes 5 inputs, but gets 8"),
        ("over_arch.model.1.bias", None, "lacks"),
        ("inter_arch.interaction_branch1._mlp.0._linear.weight", lambda _: normal(2, 2), "ONNX"),
    ],
)
def test_bad_weights_name_the_tensor_and_the_cause(tmp_path, key, change, message):
    state = dlrm_state()
    old = state.pop(key, None)
    error = refused(saved(tmp_path, state | ({key: change(old)} if change else {})), config=CONFIG)
    assert key in error and message in error


def test_a_dlrm_under_any_prefix(tmp_path):
    state, rows = dlrm_state(), dlrm_rows()
    checkpoint = saved(tmp_path, {f"module.model.{key}": tensor for key, tensor in state.items()})
    scores = converted(checkpoint, "--format", "fp32", config=CONFIG).predict(inputs_of(rows))
    np.testing.assert_allclose(scores, dlrm_scores(state, rows), atol=1e-6)
    assert "no feature uses 'model.sparse_arch" in refused(checkpoint, config=CONFIG.replace("item = ", "# "))


def test_an_existing_model_is_never_overwritten(tmp_path):
    run("convert", checkpoint := saved(tmp_path, {"a": normal(3, 4)}), tmp_path / "1")
    assert "already exists" in refusal("convert", checkpoint, tmp_path / "1", "--format", "int4")
    assert "already exists" in refusal("convert", checkpoint, tmp_path / "1", "--budget", "1B")  # before the search
    assert cpu_tbe.Model.load(tmp_path / "1").tbe.tables["a"].format == "int8"
    os.truncate(tmp_path / "1/weights.safetensors", 9)
    assert "incomplete" in refusal("inspect", tmp_path / "1")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_model(tmp_path, how):
    np.lib.format.open_memmap(tmp_path / "big.npy", "w+", np.float32, (4_000_000, 128))  # sparse on disk
    command = [
        sys.executable,
        "-m",
        "cpu_tbe",
        "convert",
        tmp_path / "big.npy",
        tmp_path / "ctr/1",
        "--method",
        "search",
    ]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not any(path.stat().st_size for path in tmp_path.glob("ctr/.*/*")):
            time.sleep(0.01)
        process.send_signal(how)
    assert process.returncode in (-how, 128 + how)
    left = [path.name for path in (tmp_path / "ctr").iterdir()]
    assert all(name.startswith(".") for name in left) and (how == signal.SIGKILL or not left)


def test_the_benchmark_runs():
    report = json.loads(run("bench", "convert", "--gigabytes", "0.01", "--json"))
    assert [(row["format"], row["rows worse"]) for row in report["rows"]] == [("int8", 0), ("int4", 0), ("int2", 0)]
    assert report["summary"]["convert's peak resident memory, MB"] > 10


def test_a_tied_table_that_safetensors_stored_once(tmp_path):
    table, metadata = normal(5, 4), {"history.weight": "films.weight", "format": "pt"}
    save_file({"films.weight": table}, tmp_path / "tied.safetensors", metadata)
    save_file({"films.weight": table}, tmp_path / "shard.safetensors")
    index = {"metadata": metadata | {"total_size": 80}, "weight_map": {"films.weight": "shard.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("tied.safetensors", "model.safetensors.index.json"):
        model = converted(tmp_path / name, "--format", "fp32", config='features.seen.table = "history"')
        np.testing.assert_array_equal(model.lookup({"seen": [3]})["seen"], table[[3]])


def test_other_tools_files_are_named_with_a_way_out(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("model.weights.h5", "")
    (tmp_path / "vectors.txt").write_text("1 2\nred 0.5 1\n")
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/saved_model.pb").touch()
    for name, advice in {"model.keras": "to ONNX", "saved": "to ONNX", "vectors.txt": "index_to_key"}.items():
        assert advice in refused(tmp_path / name)
