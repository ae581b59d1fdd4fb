"""Tensors that a conversion would leave out, though the model's results may depend on them."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from cpu_tbe.errors import ConfigError, shown, unknown
from cpu_tbe.model.heads import Head
from cpu_tbe_quant.checkpoints.checkpoint import Checkpoint, is_named, plain_key
from cpu_tbe_quant.checkpoints.stored_tensor import FLOAT_TYPES, StoredTensor
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.heads.onnx_weights import GraphWeights

Doubts = list[tuple[StoredTensor, str]]  # each with why it may matter, as the rest of a sentence about it

_ID_MAP = "belongs to a map from ids to rows, which convert does not import; without it, ids would read other ids' rows"
_MANAGED = (
    "belongs to a map from ids to rows, of TorchRec's managed collisions. To import that as the table's keys, put "
    'raw_ids = true under [tables."*"], or under that table: it says what a checkpoint does not record, that the map '
    "has neither an input_hash_func nor inference_dispatch_div_train_world_size"
)
_ID_WEIGHTS = "holds learnt weights for the ids in a bag, which convert does not apply"
_ADAPTER = "is a LoRA adapter that changes a table's rows; merge it into the table before saving"
_TO_ONNX = 'export the dense network to ONNX and use [head] kind = "onnx"'

# What frameworks put between an id and its pooled row. Where a key names an owner or a table, it concerns only those.
_LOOKUP_PARTS = {
    r"(?P<owner>.*?)_managed_collision_collection\._managed_collision_modules\.(?P<table>[^.]+)\..*": _MANAGED,
    r"(?P<owner>.*?)_itep_module\.(?P<table>.+)_itp_address_lookup": _ID_MAP,
    r"(?P<owner>.*?)tbes\.\d+\.index_remapping(s_array|_hash_table)": _ID_MAP,
    r"(.*\.)?(_mch_(sorted_raw_ids|remapped_ids_mapping)|_hash_zch_identities|compressed_indices_mapping)": _ID_MAP,
    r"(?P<owner>.*?)(_feature_processors\..*|v_W_l\.\d+)": _ID_WEIGHTS,
    r"(.*\.)?position_weights?(\.(?!weight\Z)[^.]+)?": _ID_WEIGHTS,
    r"(?P<owner>.*?)lora_(embedding_)?[AB](\..*)?": _ADAPTER,
}
# What people call such parts when they write them themselves.
_NAMED_ID_MAP = re.compile(
    r"remap|mapping|lookup|(id|ind\w+|row|hash)_?map|(id|key)s?_?(to|2)_?(row|idx|index|slot)|-keys\Z"
)
_NAMED_ID_WEIGHTS = re.compile(r"(?<![a-z])(id|per_sample|position(al)?)_weights?(?![a-z])")

# Words in the keys of what only training needs.
_TRAINING = re.compile(
    r"(?<![a-z])(optim|optimizers?|schedulers?|rng|random_states?|criterion|(log)?loss(es)?|metrics?|auc|auroc|accuracy"
    r"|shadow_params|exp_avg|momentum(_buffer|\d)|class_weights?|state\.\d+)(?![a-z])"
)
_TRAINING_SCALAR = re.compile(r"epoch|(global_)?step|lr|decay|initted|pos_weight|(best|train|val|valid|test)_\w+")
_COPY = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow|teacher|best)(?![a-z])", re.IGNORECASE)


def lookup_doubts(checkpoint: Checkpoint, tables: Collection[StoredTensor]) -> Doubts:
    """Id maps and id weights. They matter with or without a head, and whether or not `--tensor` selects them."""
    doubts, names = [], {plain_key(table.key) for table in tables}
    for key, tensor in (checkpoint.tensors | checkpoint.unselected).items():
        why = _lookup_part(plain_key(key), tensor, names, is_selected=key in checkpoint.tensors)
        if why and tensor.nbytes and not (why == _ID_WEIGHTS and _is_all_ones(tensor)):
            doubts.append((tensor, why))
    # A map comes before its counters.
    return sorted(doubts, key=lambda doubt: -doubt[0].nbytes * (doubt[1] in (_ID_MAP, _MANAGED)))


def _lookup_part(key: str, tensor: StoredTensor, tables: set[str], is_selected: bool) -> str | None:
    for pattern, why in _LOOKUP_PARTS.items():
        if found := re.fullmatch(pattern, key):
            owner, name = found.groupdict().get("owner", ""), found.groupdict().get("table")
            affected = [table for table in tables if table.startswith(owner) and name in (None, *table.split("."))]
            return why if affected else None
    if not is_selected or key in tables or "tbes" in key.split("."):
        return None
    if tensor.dtype in FLOAT_TYPES:
        return _ID_WEIGHTS if _NAMED_ID_WEIGHTS.search(key) else None
    return _ID_MAP if _NAMED_ID_MAP.search(key) and np.prod(tensor.shape) > 1 else None


def head_doubts(checkpoint: Checkpoint, used: set[str], head: Head, modules: Sequence[str]) -> tuple[Doubts, set[str]]:
    """What could lie on the path to the score, and the keys that an ONNX head holds."""
    everything = checkpoint.tensors | checkpoint.unselected
    rest = {key: tensor for key, tensor in everything.items() if key not in used and not _is_bookkeeping(tensor)}
    graph = GraphWeights(head.tensors["graph"].tobytes()) if head.kind == "onnx" else None
    in_graph = graph.find(rest) if graph else set()
    used = used | in_graph
    separate = used | set(_averages(everything, used)) | set(_aliases(everything, used))
    holders = {plain_key(key).rsplit(".", up)[0] + "." for key in used for up in (1, 2) if key.count(".") >= up}
    doubts = []
    for key, tensor in rest.items():
        plain, is_statistic = plain_key(key), key.endswith((".running_mean", ".running_var"))
        if key in separate:
            continue
        if graph and graph.has_other_values_for(tensor):
            why = "disagrees with the ONNX head, which has other values in its place; export the head again"
        elif key in checkpoint.unselected:  # left out on purpose, unless it is a piece of what was kept
            is_piece = _module(plain) + "." in holders or (is_statistic and _module(_module(plain)) + "." in holders)
            if graph or not (is_piece and len(tensor.shape) < 2):
                continue
            why = "belongs with the head's layers, but --tensor leaves it out"
        elif graph:
            why = "is in neither a feature's table nor the ONNX head; export all that follows the pooling"
        elif f"{_module(key)}.running_mean" in everything:
            why = "belongs to a BatchNorm that the head does not apply; name it in the head's layers or input_norms"
        elif plain.startswith(tuple(modules)):
            why = f"belongs to the head, but no built-in head has such a part; {_TO_ONNX}"
        else:
            why = f"could be part of the score, but no feature or layer uses it; name it in the config, or {_TO_ONNX}"
        doubts.append((tensor, why))
    return sorted(doubts, key=lambda doubt: (not doubt[1].startswith("disagrees"), doubt[0].position)), in_graph


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _is_bookkeeping(tensor: StoredTensor) -> bool:
    """Optimizer state, counters, metrics, the loss, and what TorchRec keeps for itself."""
    parts, size = tensor.key.split("."), np.prod(tensor.shape)
    if not size or "tbes" in parts or parts[-1] == "triu_indices":
        return True
    if parts[-1] == "weight" and len(tensor.shape) == 2:  # a layer or a table, whatever it is called
        return False
    if size == 1 and (tensor.dtype not in FLOAT_TYPES or _TRAINING_SCALAR.fullmatch(parts[-1])):
        return True
    if re.search(r"position_weight|v_W_l\.", tensor.key):
        return _is_all_ones(tensor)
    return bool(_TRAINING.search(tensor.key))


def _is_all_ones(tensor: StoredTensor) -> bool:
    return tensor.dtype in FLOAT_TYPES and all((block == 1).all() for block in tensor.blocks())


def _averages(tensors: Mapping[str, StoredTensor], used: set[str]) -> Iterator[str]:
    """The keys of a second copy of the model. An ensemble looks the same, so one of the two must be named as a copy."""
    plain, names = {plain_key(key) for key in tensors}, [plain_key(key) for key in used]
    levels = map(set, zip(*(name.split(".")[:-1] for name in names), strict=False))
    root = "".join(f"{level.pop()}." for level in itertools.takewhile(lambda level: len(level) == 1, levels))
    rests = [name.removeprefix(root) for name in names]
    for other in {name.removesuffix(rests[0]) for name in plain if f".{name}".endswith(f".{rests[0]}")}:
        differing = set(other.split(".")) ^ set(root.split("."))
        if any(map(_COPY.search, differing)) and all(other + rest in plain for rest in rests):
            copies = {other + name.removeprefix(root) for name in plain if name.startswith(root)}
            yield from (key for key in tensors if plain_key(key) in copies)


def _aliases(tensors: Mapping[str, StoredTensor], used: set[str]) -> Iterator[str]:
    """The keys of modules that are used ones under a second name, as a shared table is."""
    modules: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in tensors.items():
        if not _is_bookkeeping(tensor):
            module, part = (_module(key), key.rpartition(".")[2]) if "." in key else (key, "weight")
            modules.setdefault(module, {})[part] = tensor
    known = [parts for parts in modules.values() if all(tensor.key in used for tensor in parts.values())]
    for parts in modules.values():
        twins = (twin for twin in known if twin is not parts and twin.keys() == parts.keys())
        if not any(tensor.key in used for tensor in parts.values()) and any(_same(parts, twin) for twin in twins):
            yield from (tensor.key for tensor in parts.values())


def _same(one: Mapping[str, StoredTensor], other: Mapping[str, StoredTensor]) -> bool:
    """Constant values prove nothing, as untrained modules start alike."""
    varies = False
    for part, tensor in one.items():
        if (tensor.shape, tensor.dtype) != (other[part].shape, other[part].dtype):
            return False
        for block, twin in zip(tensor.blocks(), other[part].blocks(), strict=False):
            if not np.array_equal(block, twin):
                return False
            varies = varies or block.min() != block.max()
    return varies


def ignored_keys(checkpoint: Checkpoint, patterns: Sequence[str]) -> set[str]:
    keys = [*checkpoint.tensors, *checkpoint.unselected, *checkpoint.outside]
    for pattern in patterns:
        if not any(is_named(key, [pattern]) for key in keys):
            raise ConfigError(f"ignore: {unknown('tensor', pattern, keys)}")
    return {key for key in keys if is_named(key, patterns)}


def describe_doubts(doubts: Doubts) -> str:
    (tensor, why), others = doubts[0], list(dict.fromkeys(tensor.key for tensor, _ in doubts))[1:]
    listed = ", ".join(shown(key, 200) for key in others[:8]) + (f" and {len(others) - 8:,} more" if others[8:] else "")
    return f"{tensor} {why}" + (f". Also left out: {listed}" if others else "")


def doubts_error(doubts: Doubts, has_head: bool) -> CheckpointError:
    key = doubts[0][0].key
    return CheckpointError(
        f"{describe_doubts(doubts)}. If the results are right without, put ignore = [{shown(key, 400)}] at the top of "
        f"a --config (a module's name or a glob covers several){', or prove it with --verify' if has_head else ''}"
    )
