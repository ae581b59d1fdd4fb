"""Collecting a head's tensors from a checkpoint, under the names that a snapshot uses."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cpu_tbe.errors import ConfigError, shown
from cpu_tbe.model.heads import Head
from cpu_tbe.model.heads.recipe import Fill, Fold, NormSlice, Recipe, Step, Take
from cpu_tbe.system.arrays import Array, Floats
from cpu_tbe.system.ordering import natural_order
from cpu_tbe_quant.checkpoints.checkpoint import by_plain_key, find_tensor, plain_key
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.heads.batch_norm import DEFAULT_EPS, RELU, is_norm, norm_tensors, norms_in, read_norm


class HeadWeights:
    """Layers are named by their plain keys less `.weight`."""

    def __init__(self, checkpoint: Mapping[str, StoredTensor], eps: float | Mapping[str, float] | None = None) -> None:
        self.checkpoint = by_plain_key(checkpoint)
        self.tensors: dict[str, Array] = {}
        self._steps: list[Step] = []  # that made them
        self._sources: dict[str, Array] = {}  # what those read, by plain key
        self.origins: dict[str, str] = {}  # our name -> the checkpoint's key
        self.used: set[str] = set()  # the checkpoint's keys
        self.modules: list[str] = []  # prefixes under which every tensor belongs to the head
        self.folded: dict[str, float] = {}  # each BatchNorm's eps
        self.assumed: dict[str, str] = {}  # a setting that the config lacks -> what to write there
        named = eps if isinstance(eps, Mapping) else {}
        self._usual_eps = None if isinstance(eps, Mapping) else eps
        self._eps = {self.find_norm(name, "head.batch_norm_eps"): value for name, value in named.items()}

    def find_layer(self, name: str, blame: str) -> str:
        """A linear layer or a BatchNorm, found as tables are."""
        layers = dict(self.checkpoint)
        for norm in norms_in(self.checkpoint):  # one without `affine` has no weight to find it by
            mean = self.checkpoint[f"{norm}.running_mean"]
            key, saved_as = (key.removesuffix("running_mean") + "weight" for key in (mean.key, mean.saved_as))
            layers[f"{norm}.weight"] = replace(mean, key=key, saved_as=saved_as)
        found = find_tensor(name, layers, blame)
        return next(key for key, tensor in layers.items() if tensor is found).removesuffix(".weight")

    def find_norm(self, name: str, blame: str) -> str:
        if not is_norm(layer := self.find_layer(name, blame), self.checkpoint):
            raise ConfigError(f"{blame}: {shown(layer, 200)} is no BatchNorm: it has no running_mean and running_var")
        return layer

    def layers_in(self, prefix: str) -> list[str]:
        """The linear layers and BatchNorms of a module, by number."""
        linear = [key.removesuffix(".weight") for key, tensor in self.checkpoint.items() if _is_linear(key, tensor)]
        layers = (layer for layer in (*linear, *norms_in(self.checkpoint)) if layer.startswith(prefix))
        return sorted(layers, key=natural_order)

    def run(self, step: Step) -> None:
        self._steps.append(step)
        self.tensors.update(step.run(self._sources, self.tensors))

    def with_recipe(self, head: Head, tables: Mapping[str, str]) -> Head:
        """The head as a snapshot keeps it, once all its steps have run. `tables` has their names, by key."""
        recipe = Recipe(self._steps, {plain_key(key): table for key, table in tables.items()})
        return replace(head, tensors=recipe.head_tensors(self._sources)) if self._steps else head

    def _read(self, key: str, ndim: int) -> Floats:
        self.used.add(self.checkpoint[key].key)
        values = self._sources[key] = self.checkpoint[key].floats(ndim)
        return values

    def take(self, name: str, key: str, ndim: int) -> Floats:
        if key not in self.checkpoint:
            raise CheckpointError(f"the head needs tensor {shown(key, 200)}, which the checkpoint lacks")
        values, self.origins[name] = self._read(key, ndim), self.checkpoint[key].key
        self.run(Take(name, key))
        return values

    def take_norm(self, module: str, width: int | None, place: str) -> NormSlice:
        if (eps := self._eps.get(module, self._usual_eps)) is None:
            eps = DEFAULT_EPS
            advice = f"give the eps of BatchNorm {shown(module, 200)}; PyTorch's default is 1e-5, and Keras's 1e-3"
            self.assumed.setdefault("head.batch_norm_eps", advice)
        self.folded[module] = eps
        found = len(read_norm(module, self.checkpoint, eps).scale)
        if width not in (None, found):
            raise ConfigError(f"BatchNorm {shown(module, 200)} takes {found} values, but {place} {width}")
        for part in norm_tensors(module, self.checkpoint):
            self._read(f"{module}.{part}", 1)
        return NormSlice(found, module, eps)

    def take_stack(self, stack: str, steps: Sequence[str], need_bias: bool) -> bool:
        """Linear layers, with each BatchNorm among `steps` folded into one. Returns whether a ReLU comes last."""
        waiting: list[str] = []  # norms for the next linear layer
        depth, is_open = 0, False  # open: no ReLU has followed the last linear layer yet
        for step in steps:
            if step == RELU:
                is_open = False
            elif not is_norm(step, self.checkpoint):
                self._take_linear(f"{stack}.{depth}", step, need_bias)
                self._fold_waiting(f"{stack}.{depth}", waiting)
                depth, waiting, is_open = depth + 1, [], True
            elif is_open:
                width = len(self.tensors[f"{stack}.{depth - 1}.weight"])
                self.run(Fold(f"{stack}.{depth - 1}", [self.take_norm(step, width, "the layer before it gives")], True))
            else:
                waiting.append(step)
        if waiting:
            self._add_identity(f"{stack}.{depth}", self.checkpoint[f"{waiting[0]}.running_mean"].shape[0])
            self.origins[f"{stack}.{depth}.weight"] = waiting[0]
            self._fold_waiting(f"{stack}.{depth}", waiting)
        return steps[-1] == RELU

    def fold_into_first(self, stack: str, norms: list[NormSlice]) -> None:
        """A stack that takes another number of inputs is left for `build_head` to refuse."""
        width = sum(norm.width for norm in norms)
        if f"{stack}.0.weight" not in self.tensors:
            self._add_identity(f"{stack}.0", width)
        if self.tensors[f"{stack}.0.weight"].shape[1] == width:
            self.run(Fold(f"{stack}.0", norms))

    def _take_linear(self, layer: str, module: str, need_bias: bool) -> None:
        if (tensor := self.checkpoint.get(f"{module}.weight")) and len(tensor.shape) == 1:
            raise CheckpointError(
                f"{tensor} is neither a linear layer nor a BatchNorm with running statistics; for LayerNorm, PReLU "
                'and the like, export the dense network to ONNX and use [head] kind = "onnx"'
            )
        weight = self.take(f"{layer}.weight", f"{module}.weight", 2)
        if not need_bias and f"{module}.bias" not in self.checkpoint:
            self.run(Fill(f"{layer}.bias", len(weight)))
        elif len(self.take(f"{layer}.bias", f"{module}.bias", 1)) != len(weight):
            raise CheckpointError(f"{self.checkpoint[f'{module}.bias']} does not fit its layer's {len(weight)} outputs")

    def _fold_waiting(self, layer: str, norms: list[str]) -> None:
        for module in reversed(norms):
            width = self.tensors[f"{layer}.weight"].shape[1]
            self.run(Fold(layer, [self.take_norm(module, width, "the next layer takes")]))

    def _add_identity(self, layer: str, width: int) -> None:
        self.run(Fill(f"{layer}.weight", width, identity=True))
        self.run(Fill(f"{layer}.bias", width))

    def numbered(self, template: str, step: int = 1) -> list[str]:
        """`template` with 0, step, 2 * step... for `#`, up to the highest in the checkpoint, so that a gap shows."""
        pattern = re.compile(r"(\d{1,4})".join(map(re.escape, template.rsplit("#", 1))) + r"(?:\.|\Z)")
        last = max((int(found[1]) for key in self.checkpoint if (found := pattern.match(key))), default=0)
        return [str(number).join(template.rsplit("#", 1)) for number in range(0, last + 1, step)]

    def in_their_words(self, message: str) -> str:
        """An error about our layers, with the checkpoint's keys in place of our names."""

        def key_of(quoted: re.Match[str]) -> str:
            key = self.origins.get(quoted[1]) or self.origins.get(f"{quoted[1]}.weight")
            return shown(key, 200) if key else quoted[0]

        return re.sub(r"'(\w+\.\d+(?:\.\w+)?)'", key_of, message)


def is_numbered(layers: Sequence[str], prefix: str) -> bool:
    """Whether their names tell their order: they differ only in numbers, or hold nothing else after `prefix`."""
    rests = [layer.removeprefix(prefix) for layer in layers]
    return len({re.sub(r"\d", "", rest) for rest in rests}) == 1 or all(re.fullmatch(r"[\d.]+", rest) for rest in rests)


def _is_linear(key: str, tensor: StoredTensor) -> bool:
    return key.endswith(".weight") and len(tensor.shape) == 2
