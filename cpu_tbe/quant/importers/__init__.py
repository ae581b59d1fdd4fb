"""Opening a checkpoint. Its type is told from its contents, so its name does not matter."""

import zipfile
from pathlib import Path

from cpu_tbe.errors import shown
from cpu_tbe.quant.checkpoint import Checkpoint
from cpu_tbe.quant.errors import CheckpointError
from cpu_tbe.quant.importers.cut_archives import last_tensor
from cpu_tbe.quant.importers.numpy_files import open_npy, open_npz
from cpu_tbe.quant.importers.safetensors_files import open_index, open_safetensors, open_shards
from cpu_tbe.quant.importers.torch_distributed import open_distributed
from cpu_tbe.quant.importers.torch_files import open_state_dict
from cpu_tbe.store.snapshot import MANIFEST

_KINDS = "safetensors, .npy, .npz, a PyTorch state dict or a torch.distributed.checkpoint folder"
_ZIP, _NPY, _PICKLE, _GIT_LFS = b"PK\x03\x04", b"\x93NUMPY", b"\x80", b"version https://git-lfs"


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

    if indexes := named("*.safetensors.index.json"):
        if len(indexes) > 1:
            raise CheckpointError(f"{folder} holds {len(indexes)} checkpoints; name one, such as {indexes[0]}")
        return Checkpoint.of(open_index(indexes[0]))
    if shards := named("*.safetensors"):
        return Checkpoint.of(open_shards(shards))
    if arrays := named("*.npy"):
        return Checkpoint.of(map(open_npy, arrays))
    raise CheckpointError(f"{folder} holds no .safetensors, .npy or .distcp files; name the checkpoint's file")


def _open_file(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        start = file.read(32)
    if path.name.endswith(".index.json"):
        return Checkpoint.of(open_index(path))
    if start.startswith(_NPY):
        return Checkpoint.of([open_npy(path)])
    if start.startswith(_ZIP) and not zipfile.is_zipfile(path):
        place = f"; it gets as far as tensor {shown(last, 200)}" if (last := last_tensor(path)) else ""
        raise CheckpointError(f"{path} is cut short or damaged: the closing list of its contents is missing{place}")
    if start.startswith(_ZIP) and (arrays := open_npz(path)):
        return Checkpoint.of(arrays)
    if start[8:9] == b"{":
        return Checkpoint.of(open_shards([path]) if "-of-" in path.name else open_safetensors(path))
    if start.startswith((_ZIP, _PICKLE)):
        return open_state_dict(path)
    if start.startswith(_GIT_LFS):
        raise CheckpointError(f"{path} is a Git LFS pointer; fetch the weights with `git lfs pull`")
    raise CheckpointError(f"{path} is {'not a checkpoint' if start else 'empty'}; expected {_KINDS}")
