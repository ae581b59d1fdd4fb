"""Opening a checkpoint. Its type is told from its contents, so its name does not matter."""

import re
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from cpu_tbe.errors import shown
from cpu_tbe.snapshot.folder import MANIFEST
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint
from cpu_tbe_quant.checkpoints.readers.numpy_files import open_npy, open_npz
from cpu_tbe_quant.checkpoints.readers.safetensors_files import open_index, open_safetensors, open_shards
from cpu_tbe_quant.checkpoints.readers.torch_archives import Members
from cpu_tbe_quant.checkpoints.readers.torch_distributed import open_distributed
from cpu_tbe_quant.checkpoints.readers.torch_export import is_exported, open_exported
from cpu_tbe_quant.checkpoints.readers.torch_files import open_state_dict
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.errors import CheckpointError

_KINDS = "safetensors, .npy, .npz, a PyTorch state dict or a torch.distributed.checkpoint folder"
_ZIP, _NPY, _PICKLE = b"PK\x03\x04", b"\x93NUMPY", b"\x80"
_FROM_TENSORFLOW = "export the whole model to ONNX, or save its tables with numpy.savez"
_FROM_GENSIM = "save its `vectors` with numpy.save, and list its `index_to_key` in a vocabulary"
# Kinds of file that we do not read, by how they start.
_OTHERS = {
    rb"version https://git-lfs": "a Git LFS pointer; fetch the weights with `git lfs pull`",
    rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": "compressed, or a tar archive; unpack it first",
    rb"\x89HDF": f"an HDF5 file, as Keras writes; {_FROM_TENSORFLOW}",
    rb"PAR1": "Parquet; save its rows with numpy.save, and list any ids in a file of `keys`",
    rb"\d+ \d+\r?\n": f"in word2vec's format; {_FROM_GENSIM}",
    rb"(?=\x80).*gensim\.models": f"a pickle of gensim's; {_FROM_GENSIM}",
}


def is_onnx(path: Path) -> bool:
    """By its first two fields, of which the first is the format's version."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    return bool(re.match(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", start)) and start[7:9] != b"\0{"


def open_checkpoint(path: Path) -> Checkpoint:
    """Reads names and shapes; the tensors' contents are read when they are used."""
    try:
        checkpoint = _open_folder(path) if path.is_dir() else _open_file(path)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or path}: {error.strerror or error}") from None
    except zipfile.BadZipFile as error:
        raise CheckpointError(f"{path} is damaged: {error}") from None
    if not checkpoint.tensors:
        raise CheckpointError(f"{path} holds no tensors")
    return checkpoint


def _open_folder(folder: Path) -> Checkpoint:
    if (folder / MANIFEST).exists() and (folder / "weights.safetensors").exists():
        raise CheckpointError(f"{folder} is a converted model; give the checkpoint that it was made from")
    if (folder / ".metadata").exists() or any(folder.glob("*.distcp")):
        return open_distributed(folder)

    def named(pattern: str) -> list[Path]:
        return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))

    if indexes := named("*.safetensors.index.json") or named("*.bin.index.json"):
        if len(indexes) > 1:
            raise CheckpointError(f"{folder} holds {len(indexes)} checkpoints; name one, such as {indexes[0]}")
        return Checkpoint.of(open_index(indexes[0], _open_shard))
    if shards := named("*.safetensors"):
        return Checkpoint.of(open_shards(shards))
    if arrays := named("*.npy"):
        return Checkpoint.of(map(open_npy, arrays))
    if named("saved_model.pb") or named("*.data-*-of-*"):
        raise CheckpointError(f"{folder} was saved by TensorFlow; {_FROM_TENSORFLOW}")
    raise CheckpointError(f"{folder} holds no .safetensors, .npy or .distcp files; name the checkpoint's file")


def _open_file(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        start = file.read(512)
    if path.name.endswith(".index.json"):
        return Checkpoint.of(open_index(path, _open_shard))
    if start.startswith(_NPY):
        return Checkpoint.of([open_npy(path)])
    if start.startswith(_ZIP):
        return _open_zip(path)
    if start[8:9] == b"{":
        return Checkpoint.of(open_shards([path]) if "-of-" in path.name else open_safetensors(path))
    for pattern, kind in _OTHERS.items():
        if re.match(pattern, start, re.DOTALL):
            raise CheckpointError(f"{path} is {kind}")
    if start.startswith(_PICKLE):
        return open_state_dict(path, None)
    raise CheckpointError(f"{path} is {'not a checkpoint' if start else 'empty'}; expected {_KINDS}")


def _open_zip(path: Path) -> Checkpoint:
    if not zipfile.is_zipfile(path):
        raise CheckpointError(
            f"{path} is cut short or damaged: after its {path.stat().st_size:,} bytes, "
            "the closing list of its contents is missing"
        )
    if arrays := open_npz(path):
        return Checkpoint.of(arrays)
    members = Members(path)
    if "data.pkl" in members.infos:
        return open_state_dict(path, members)
    if is_exported(members):
        return open_exported(path, members)
    if ".data/extern_modules" in members.infos:
        raise CheckpointError(f"{path} is a torch.package, whose code would have to run; save model.state_dict()")
    if "model.weights.h5" in members.names:
        raise CheckpointError(f"{path} is a Keras model; {_FROM_TENSORFLOW}")
    if "[Content_Types].xml" in members.names:
        raise CheckpointError(f"{path} is a workbook or a document; expected {_KINDS}")
    raise CheckpointError(f"{path} is a zip of {shown(members.names)}; unpack it, and give {_KINDS}")


def _open_shard(path: Path) -> Iterable[StoredTensor]:
    if zipfile.is_zipfile(path) and path.suffix != ".safetensors":
        return (replace(tensor, position=0) for tensor in _open_zip(path).tensors.values())
    return open_safetensors(path)
