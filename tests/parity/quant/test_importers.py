"""Checkpoints as PyTorch and TorchRec write them."""

import argparse
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import MetadataIndex
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.quant.embedding_modules import quant_prep_enable_quant_state_dict_split_scale_bias

import cpu_tbe
from tests.quant.commands import converted, normal, refused, run, saved

WEIGHTS = torch.from_numpy(normal(11, 32))


def only_table(model):
    (table,) = model.tbe.tables.values()
    return table


@pytest.mark.parametrize(("name", "format"), [("model.pt", "fp32"), ("model.pt", "int8"), ("quantized.pt", "int8")])
def test_the_trained_dlrm(data, holdout, expected, tmp_path, name, format):
    flags = ["--format", format, "--config", data / "dlrm/model.toml"]
    flags += [] if name == "quantized.pt" else ["--dense-format", "fp32"]  # rows that came quantized lose nothing more
    run("convert", data / "dlrm" / name, tmp_path / "1", *flags)
    np.testing.assert_allclose(cpu_tbe.Model.load(tmp_path / "1").predict(holdout), expected[format], rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors", "distributed"])
def test_containers_and_wrappers(tmp_path, kind, dtype):
    weights, path = WEIGHTS.to(dtype), tmp_path / "checkpoint"
    state = {"module._orig_mod.users.weight": torch.nn.Parameter(weights.T.contiguous().T)}
    whole = {"state_dict": state, "optimizer": {"state": {"0": {"sum": WEIGHTS + 1}}}, "epoch": 3}
    if kind == "safetensors":
        save_file({"module.users.weight": weights}, path)
    elif kind == "distributed":
        dcp.save(whole, checkpoint_id=path, no_dist=True)
    else:
        whole |= {"auc": np.float64(0.8), "seen": np.arange(3), "args": argparse.Namespace(out=Path("a"))}
        torch.save(whole, path, _use_new_zipfile_serialization=kind == "zip")
    out = run("convert", path, tmp_path / "1", "--format", "fp32")
    table = only_table(cpu_tbe.Model.load(tmp_path / "1"))
    assert table.name == "users" and (kind == "safetensors" or "optimizer.state.*" in out)
    np.testing.assert_array_equal(table.to_float(), weights.float())


def test_a_distributed_tensor_split_by_row_and_column(tmp_path):
    """PyTorch writes the four shards; their records are then joined as those of four ranks would be."""
    corners = {f"{row},{column}": (row, column) for row in (6, 0) for column in (16, 0)}
    shards = {key: WEIGHTS[row : row + 6, column : column + 16].clone() for key, (row, column) in corners.items()}
    metadata = dcp.save(shards, checkpoint_id=(folder := tmp_path / "dcp"), no_dist=True)
    whole, places = metadata.state_dict_metadata["0,0"], {at.fqn: info for at, info in metadata.storage_data.items()}
    whole.size = WEIGHTS.shape
    whole.chunks = [dcp.ChunkStorageMetadata(torch.Size(corners[key]), shards[key].shape) for key in shards]
    metadata.state_dict_metadata, metadata.planner_data = {"users": whole}, None
    metadata.storage_data = {MetadataIndex("users", corner): places[key] for key, corner in corners.items()}
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    dcp.load(theirs := {"users": torch.empty(11, 32)}, checkpoint_id=folder, no_dist=True)
    assert torch.equal(theirs["users"], WEIGHTS)
    np.testing.assert_array_equal(only_table(converted(folder, "--format", "fp32")).to_float(), WEIGHTS)
    (file,) = folder.glob("*.distcp")
    file.write_bytes(file.read_bytes()[:-9])
    assert "tensor 'users'" in (error := refused(folder)) and "cut short" in error
    (folder / ".metadata").unlink()
    assert "did not finish" in refused(folder)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoints_code_never_runs(tmp_path):
    torch.save({"users": WEIGHTS, "extra": Touches(tmp_path / "ran")}, tmp_path / "model.pt")
    assert "loading it would run" in refused(tmp_path / "model.pt")
    torch.save(torch.nn.Embedding(2, 2), tmp_path / "model.pt")
    assert "save model.state_dict()" in refused(tmp_path / "model.pt")
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    assert "damaged" in refused(tmp_path / "dcp")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [False, True])
def test_a_truncated_file(tmp_path, zipped):
    torch.save({"users": WEIGHTS}, path := tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:-700])
    assert "cut short" in refused(path)


def test_a_truncated_file_says_where_it_ends(tmp_path):
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(1000, 8) for name in ("users", "films", "tags")})
    torch.save({"epoch": 3, "model": model.state_dict()}, path := tmp_path / "model.pt")
    whole = path.read_bytes()
    for length in (50_000, 9000, 99):
        path.write_bytes(whole[:length])
        assert f"cut short or damaged: after its {length:,} bytes" in refused(path)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("dtype", "format"),
    [(torch.int8, "int8"), (torch.quint4x2, "int4"), (torch.quint2x4, "int2"), (torch.half, "fp16")],
)
def test_torchrecs_quantized_states(tmp_path, dtype, format, split):
    model = torch.nn.Module()
    model.bags = EmbeddingBagCollection([EmbeddingBagConfig(11, 32, "users", feature_names=["user"])])
    model.bags.embedding_bags["users"].weight.data = WEIGHTS.clone()
    if split:
        quant_prep_enable_quant_state_dict_split_scale_bias(model)
    model = quantize_inference_model(model, quantization_dtype=dtype)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    table = only_table(converted(tmp_path / "model.pt", "--format", format, config='tables."*".dim = 32'))
    theirs = model.bags(KeyedJaggedTensor(["user"], torch.arange(11), lengths=torch.ones(11, dtype=torch.int64)))
    np.testing.assert_array_equal(table.packed(), cpu_tbe.Table.from_float("t", WEIGHTS, format).packed())
    np.testing.assert_allclose(table.to_float(), theirs.values(), atol=1e-6)


@pytest.mark.parametrize(("name", "format"), [("byte", "int8"), ("4bit", "int4"), ("2bit", "int2")])
def test_prepacked_rows_keep_their_codes(tmp_path, name, format):
    pack, unpack = (getattr(torch.ops.quantized, f"embedding_bag_{name}_{step}") for step in ("prepack", "unpack"))
    rows = pack(WEIGHTS)
    config = f'tables.users = {{ layout = "prepack", packed = "{format}" }}'
    table = only_table(converted(saved(tmp_path, {"users": rows.numpy()}), config=config))
    codes = table.packed()[:, 4:]
    np.testing.assert_array_equal(codes, rows[:, : codes.shape[1]])
    np.testing.assert_allclose(table.to_float(), unpack(rows), atol=4e-3 if format == "int8" else 1e-6)  # fp16 headers


@pytest.mark.filterwarnings("ignore")
def test_a_module_quantized_by_torch_ao_is_read_as_its_values(tmp_path):
    bag = torch.nn.EmbeddingBag.from_pretrained(WEIGHTS)
    bag.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
    quantized = torch.ao.nn.quantized.EmbeddingBag.from_float(bag)
    torch.save(quantized.state_dict(), tmp_path / "model.pt")
    table = only_table(converted(tmp_path / "model.pt", "--format", "fp32"))
    np.testing.assert_allclose(table.to_float(), quantized.weight().dequantize(), atol=1e-6)
