"""Collecting a head's tensors from a checkpoint, under the names that a snapshot uses."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from cpu_tbe.arrays import Array, Floats
from cpu_tbe.errors import shown
from cpu_tbe.quant.checkpoint import StoredTensor
from cpu_tbe.quant.errors import CheckpointError


class HeadWeights:
    def __init__(self, checkpoint: Mapping[str, StoredTensor]) -> None:
        self.checkpoint = checkpoint
        self.tensors: dict[str, Array] = {}
        self.origins: dict[str, str] = {}  # our name -> the checkpoint's key

    def take(self, name: str, key: str, ndim: int) -> Floats:
        if key not in self.checkpoint:
            raise CheckpointError(f"the head needs tensor {shown(key, 200)}, which the checkpoint lacks")
        self.tensors[name], self.origins[name] = self.checkpoint[key].floats(ndim), key
        return self.tensors[name]

    def take_stack(self, stack: str, layers: Sequence[str], need_bias: bool) -> None:
        """Linear layers, each named by its key less `.weight`."""
        for number, layer in enumerate(layers):
            weight = self.take(f"{stack}.{number}.weight", f"{layer}.weight", 2)
            if need_bias or f"{layer}.bias" in self.checkpoint:
                self.take(f"{stack}.{number}.bias", f"{layer}.bias", 1)
            else:
                self.tensors[f"{stack}.{number}.bias"] = np.zeros(len(weight), np.float32)

    def numbered(self, template: str, step: int = 1) -> list[str]:
        """`template` with 0, step, 2 * step... for `#`, up to the highest in the checkpoint, so that a gap shows."""
        pattern = re.compile(r"(\d{1,4})".join(map(re.escape, template.rsplit("#", 1))) + r"(?:\.|\Z)")
        last = max((int(found[1]) for key in self.checkpoint if (found := pattern.match(key))), default=0)
        return [str(number).join(template.rsplit("#", 1)) for number in range(0, last + 1, step)]

    def refuse_others(self, *prefixes: str) -> None:
        """A tensor of the network that is not applied would make every score silently wrong."""
        for key, tensor in self.checkpoint.items():
            if key.startswith(prefixes) and key not in self.origins.values():
                raise CheckpointError(
                    f"{tensor} belongs to the head, but no built-in head has such a part; "
                    'export the dense network to ONNX and use [head] kind = "onnx"'
                )

    def in_their_words(self, message: str) -> str:
        """An error about our layers, with the checkpoint's keys in place of our names."""

        def key_of(quoted: re.Match[str]) -> str:
            key = self.origins.get(quoted[1]) or self.origins.get(f"{quoted[1]}.weight")
            return shown(key, 200) if key else quoted[0]

        return re.sub(r"'(\w+\.\d+(?:\.\w+)?)'", key_of, message)
