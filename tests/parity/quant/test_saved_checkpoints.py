"""Checkpoints as trainers really save them, against the trained module's own scores."""

import argparse
import collections
import dataclasses
import enum
import functools
import gzip
import io
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim.swa_utils import AveragedModel
from torchrec.models.dlrm import DLRM

import cpu_tbe
from cpu_tbe.torch import to_tbe
from cpu_tbe_quant.checkpoints.readers import open_checkpoint
from tests.parity.quant.models import BATCH, COLUMNS, INPUTS, Ranker, assert_scores, mlp_config, torch_saved, trained
from tests.quant.commands import converted, refused, run, write_csv

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def model():
    torch.manual_seed(0)
    return trained(Ranker(nn.Linear(10, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 1)))


class Stage(enum.Enum):
    FIT = 1


class AttributeDict(dict):
    pass


@dataclasses.dataclass
class Settings:
    held: object

    class Nested:
        pass


def beside_the_weights():
    return {
        "hyper_parameters": AttributeDict(loss=nn.MSELoss(), build=functools.partial(nn.Linear, 2), stage=Stage.FIT),
        "args": argparse.Namespace(sizes=range(3), tags={"a"}, kind=np.float32, raw=b"\xff", buffer=io.BytesIO(b"x")),
        "history": collections.defaultdict(list, auc=collections.deque([np.float64(0.8), np.int64(3)])),
        "last_batch": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        "rng": (np.random.get_state(), np.random.default_rng(0), torch.get_rng_state()),
        "callbacks": {Stage: Settings([torch.ones(2), Settings.Nested()]), "mask": torch.eye(2).to_sparse()},
    }


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_any_protocol_with_any_objects_beside_the_weights(tmp_path, model, protocol, zipped):
    model.users.weight.note = Settings(1)  # pickled with the parameter
    content = beside_the_weights() | {"state_dict": model.state_dict(keep_vars=True)}
    assert_scores(
        torch_saved(tmp_path, content, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped), model
    )


@pytest.mark.parametrize("kind", ["script", "trace", "export"])
def test_torchscript_and_export_archives(tmp_path, model, kind):
    model.films.weight.data = model.films.weight.data.T.contiguous().T
    if kind == "export":
        torch.export.save(torch.export.export(model, BATCH), path := tmp_path / "model.pt2")
    else:
        scripted = torch.jit.script(model) if kind == "script" else torch.jit.trace(model, BATCH)
        torch.jit.freeze(scripted).save(path := tmp_path / "model.pt")
        assert "before torch.jit.freeze" in refused(path)
        scripted.save(path)
    assert_scores(path, model)


def test_an_archive_zipped_again_or_saved_without_checksums(tmp_path, model):
    with zipfile.ZipFile(torch_saved(tmp_path, model.state_dict())) as old:
        for method in (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED):
            with zipfile.ZipFile(tmp_path / "again.pt", "w", method) as new:
                for name in old.namelist():
                    new.writestr(name, old.read(name))
            assert_scores(tmp_path / "again.pt", model)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        assert_scores(torch_saved(tmp_path, model.state_dict()), model)


def test_a_flipped_bit_is_noticed(tmp_path, model):
    content = bytearray((path := torch_saved(tmp_path, model.state_dict())).read_bytes())
    content[content.index(model.films.weight.detach().numpy().tobytes()) + 2] ^= 1
    path.write_bytes(content)
    assert "tensor 'films.weight' is damaged" in refused(path, config=mlp_config())


def test_shards_with_an_index(tmp_path, model):
    (folder := tmp_path / "shards").mkdir()
    homes = {key: f"pytorch_model-{key.startswith('net'):05}.bin" for key in model.state_dict()}
    for name in set(homes.values()):
        torch.save({key: tensor for key, tensor in model.state_dict().items() if homes[key] == name}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_scores(folder, model)


def test_sound_files_that_cannot_be_read_are_not_called_damaged(tmp_path, model):
    state, path = model.state_dict(), tmp_path / "model.pt"

    def zipped():
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("notes.txt", "")

    for write, message in [
        (lambda: path.write_bytes(pickle.dumps(state)), "not by torch.save"),
        (lambda: torch.save({"model": model, "other": state}, path), "'model' is a whole pickled module"),
        (lambda: torch.save(Settings(state), path), "inside an object, such as 'tests.parity"),
        (lambda: path.write_bytes(gzip.compress(path.read_bytes())), "unpack it first"),
        (lambda: torch.save({"users": np.ones((2, 2))}, path), "numpy.savez"),
        (zipped, "is a zip of ['notes.txt']"),
    ]:
        write()
        assert message in (error := refused(path)) and "damaged" not in error


def test_no_pytorch_is_needed(tmp_path, model):
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp", no_dist=True)
    code = "import sys; sys.modules['torch'] = None; from cpu_tbe.cli import main; main()"
    for number, path in enumerate([torch_saved(tmp_path, model.state_dict()), tmp_path / "dcp"]):
        folder = tmp_path / str(number)
        subprocess.run([sys.executable, "-c", code, "convert", path, folder, "--format", "fp32", "--tensor", "users"])
        rows = cpu_tbe.Model.load(folder).tbe.tables["users"].to_float()
        np.testing.assert_array_equal(rows, model.users.weight.detach())


def test_every_kind_of_tensor_has_pytorchs_values(tmp_path):
    x, scales = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)), torch.linspace(0.1, 0.4, 8)
    kinds = (torch.float64, torch.bfloat16, torch.int64, torch.int8, torch.bool, torch.uint16, torch.complex64)
    state = {str(kind): (x.abs() * 9).to(kind) for kind in kinds}
    state |= {"view": x[1:5, 3::2].T, "expanded": x[2].expand(3, 8), "scalar": x[3, 3], "empty": x[6:]}
    state |= {"per tensor": torch.quantize_per_tensor(x, 0.1, 3, torch.qint8)}
    state |= {"per column": torch.quantize_per_channel(x, scales, torch.arange(8), 1, torch.quint8)}
    for kind in (torch.quint8, torch.quint4x2, torch.quint2x4):
        state[f"per row {kind}"] = torch.quantize_per_channel(x, scales[:6], scales[2:] * 9, 0, kind)
    for zipped in (True, False):
        found = open_checkpoint(torch_saved(tmp_path, state, _use_new_zipfile_serialization=zipped)).tensors
        for key, tensor in state.items():
            assert found[key].shape == tensor.shape
            if tensor.numel():
                expected = tensor.dequantize() if tensor.is_quantized else tensor
                np.testing.assert_allclose(found[key].values(), np.array(expected.tolist()), atol=1e-6, err_msg=key)


def test_a_view_that_leaves_its_storage_is_refused(tmp_path):
    class Outside:
        def __reduce_ex__(self, protocol):
            build, (storage, _, *rest) = torch.ones(4, 4).__reduce_ex__(protocol)
            return build, (storage, 1, *rest)

    assert "damaged" in refused(torch_saved(tmp_path, {"users": Outside()}))


def test_quantized_linear_layers_are_named_as_the_cause(tmp_path, model):
    state = torch.ao.quantization.quantize_dynamic(model, {nn.Linear}).state_dict()
    assert "before its dense layers are quantized" in refused(torch_saved(tmp_path, state), config=mlp_config())


def test_wrappers_around_any_part(tmp_path, model):
    wrapped = Ranker()
    wrapped.users, wrapped.films = torch.compile(model.users), nn.DataParallel(model.films)
    wrapped.net = torch.compile(nn.Sequential(checkpoint_wrapper(model.net[0]), *model.net[1:]))
    lightning = nn.ModuleDict({"model": AveragedModel(wrapped)})
    for state in (lightning.state_dict(), dict(lightning.named_parameters()) | dict(lightning.named_buffers())):
        checkpoint = torch_saved(tmp_path, {"state_dict": state})
        for layers in ('"net"', '"net._orig_mod"', '["net.0", "net._orig_mod.1", "net.3"]'):
            assert_scores(checkpoint, model, config=mlp_config(layers))
    assert list(converted(checkpoint, "--tensor", "*.users").tbe.tables) == ["model.module.users._orig_mod"]


@pytest.mark.parametrize("parts", [["dense_arch"], ["over_arch"], ["dense_arch", "over_arch", "sparse_arch"]])
def test_a_dlrm_with_compiled_parts(tmp_path, parts):
    torch.manual_seed(0)
    tables = [torchrec.EmbeddingBagConfig(11, 4, f"{name}s", feature_names=[name]) for name in ("user", "film")]
    dlrm = DLRM(torchrec.EmbeddingBagCollection(tables), 2, [4], [5, 1])
    sparse = torchrec.KeyedJaggedTensor(["user", "film"], torch.cat(BATCH[1:]), lengths=torch.ones(96).int())
    logits = dlrm(BATCH[0], sparse)
    for part in parts:
        setattr(dlrm, part, torch.compile(getattr(dlrm, part)))
    assert_scores(torch_saved(tmp_path, dlrm.state_dict()), lambda *_: logits, config=INPUTS)


def test_distributed_tensors_in_one_file(tmp_path, model):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, twin = init_device_mesh("cpu", (1,)), pickle.loads(pickle.dumps(model))
        assert_scores(torch_saved(tmp_path, fully_shard(twin, mesh=mesh).state_dict()), model)
        half = DTensor.from_local(torch.ones(3, 4), mesh, [Shard(0)], shape=(6, 4), stride=(4, 1))
        assert "only one rank's share" in refused(torch_saved(tmp_path, {"users": half}))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("distributed", [False, True])
def test_averaged_weights_beside_the_state(tmp_path, model, distributed):
    average = AveragedModel(trained(pickle.loads(pickle.dumps(model))))
    content = {"state_dict": model.state_dict(), "state_dict_ema": average.state_dict()}
    checkpoint = tmp_path / "dcp" if distributed else torch_saved(tmp_path, content)
    if distributed:
        dcp.save(content, checkpoint_id=checkpoint, no_dist=True)
    assert_scores(checkpoint, model)
    assert_scores(checkpoint, model, "--tensor", "state_dict.*")
    assert_scores(checkpoint, average, "--tensor", "state_dict_ema.*")
    config = mlp_config().replace('table = "', 'table = "state_dict_ema.module.')
    assert "select it with --tensor 'state_dict_ema.*'" in refused(checkpoint, config=config)
    assert_scores(checkpoint, average, "--tensor", "state_dict_ema.*", config=config)
    run("convert", checkpoint, tmp_path / "1", "--format", "fp32", "--tensor", "state_dict_ema.users")
    rows = cpu_tbe.Model.load(tmp_path / "1").tbe.tables["users"].to_float()
    np.testing.assert_array_equal(rows, average.module.users.weight.detach())
    data = write_csv(tmp_path / "rows.csv", {"users": COLUMNS["user"]})
    assert json.loads(run("report", tmp_path / "1", checkpoint, data, "--json"))["drift"]["max"] == 0


REPARAMETRIZED = {
    "weight_norm": nn.utils.weight_norm,
    "weight_norm by column": functools.partial(nn.utils.weight_norm, dim=1),
    "parametrized weight_norm": parametrizations.weight_norm,
    "parametrized weight_norm of the whole": functools.partial(parametrizations.weight_norm, dim=None),
    "spectral_norm": nn.utils.spectral_norm,
    "parametrized spectral_norm": parametrizations.spectral_norm,
    "pruned": lambda module: prune.l1_unstructured(module, "weight", 0.3),
    "pruned weight_norm": lambda module: prune.l1_unstructured(nn.utils.weight_norm(module), "weight_v", 0.1),
}


@pytest.mark.parametrize("kind", REPARAMETRIZED)
def test_weights_that_are_saved_in_parts(tmp_path, model, kind):
    for module in (model.users, model.net[0]):
        REPARAMETRIZED[kind](module)
    prune.l1_unstructured(model.net[0], "bias", 0.5)
    checkpoint = torch_saved(tmp_path, trained(model).state_dict())
    live = to_tbe(model.users, "fp32").tables["table_0"].to_float()  # before a call brings `weight` up to date
    model(*BATCH)  # with two hooks, PyTorch itself is one call behind
    assert_scores(checkpoint, model)
    np.testing.assert_allclose(live, model.users(torch.arange(11)).detach(), atol=1e-6)


@pytest.mark.parametrize(
    "add", [parametrizations.orthogonal, lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh())]
)
@pytest.mark.parametrize("name", ["users", "net.0"])
def test_any_other_parametrization_is_refused_with_a_step_that_works(tmp_path, model, add, name):
    add(model.get_submodule(name))
    assert "remove_parametrizations" in refused(torch_saved(tmp_path, model.state_dict()), config=mlp_config())
    parametrize.remove_parametrizations(model.get_submodule(name), "weight")
    assert_scores(torch_saved(tmp_path, model.state_dict()), model)
