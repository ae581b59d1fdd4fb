"""Reading tables and features out of live modules. Neither FBGEMM nor TorchRec needs to be imported for that."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import numpy as np
import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from cpu_tbe.embedding.feature import Feature
from cpu_tbe.embedding.pruning import Pruning
from cpu_tbe.embedding.table import Table
from cpu_tbe.embedding.tbe import TBE
from cpu_tbe.errors import InvalidInput
from cpu_tbe.formats import format_named
from cpu_tbe.formats.base import HEADER_BYTES

_FBGEMM_POOLINGS: tuple[Any, ...] = ("sum", "mean", "none")
_FBGEMM_OUTPUTS = {0: "fp32", 1: "fp16", 5: "bf16"}
_TORCH_OUTPUTS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}
_ID_MAP = "maps ids to rows, which is not supported; remap the ids first, and pass the collection inside it"
_MANAGED = (
    "maps ids to rows, which cpu_tbe.torch.convert imports from a float collection; or remap the ids first, and pass "
    "the collection inside it"
)
_ID_WEIGHTS = "has feature processors, which are not supported; pass their weights as weights"
# By the name of a part, in TorchRec's float and quantized modules.
_UNSUPPORTED_PARTS = {
    "_managed_collision_collection": _MANAGED,
    "_managed_collision_modules": _MANAGED,
    "_itep_module": _ID_MAP,
    "feature_processor": _ID_WEIGHTS,
    "_feature_processors": _ID_WEIGHTS,
}
Embeddings: TypeAlias = torch.nn.Module | Iterable[torch.nn.Module] | Mapping[str, torch.nn.Module]


class TbeOptions(TypedDict, total=False):
    threads: int | None
    output: Literal["fp32", "fp16", "bf16"]
    on_bad_id: Literal["raise", "skip"]


@dataclass(frozen=True)
class ModuleTables:
    tables: list[Table]
    features: list[Feature]
    output: str | None  # None: one that we do not have
    keys: Sequence[str] = ()  # of a TorchRec collection: each feature's name in a KeyedJaggedTensor

    def tbe(self, options: Mapping[str, Any]) -> TBE:
        if self.output is None and "output" not in options:
            raise InvalidInput('the module\'s output is quantized; pass output="fp32", "fp16" or "bf16"')
        return TBE(self.tables, self.features, **{"output": self.output, **options})


def to_tbe(module: Embeddings, format: str | None = None, **options: Unpack[TbeOptions]) -> TBE:
    """A TBE with a copy of the module's tables, and its features, pooling, pruning and output type.

    `module` is FBGEMM's inference module, a TorchRec collection, or one or more `nn.EmbeddingBag` or `nn.Embedding`
    in a list or a dict. Float tables are quantized to `format`, int8 by default; quantized ones keep their bytes.
    `options` go to `TBE`.
    """
    return read_module(module, format).tbe(options)


def read_module(module: Embeddings, format: str | None) -> ModuleTables:
    refuse_unsupported_parts(module := _uncompiled(module))
    if hasattr(module, "embedding_inplace_update") and hasattr(module, "embedding_specs"):
        return _from_fbgemm(module, format)
    if hasattr(module, "embedding_bag_configs") or hasattr(module, "embedding_configs"):
        return _from_torchrec(module, format)
    if isinstance(module, torch.nn.EmbeddingBag | torch.nn.Embedding):
        module = [module]
    if hasattr(module, "items"):
        return _from_torch(module.items(), format)
    if isinstance(module, Iterable):
        return _from_torch(((f"table_{number}", each) for number, each in enumerate(module)), format)
    raise InvalidInput(f"cannot read embedding tables from a {type(module).__name__}")


def _uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)


def refuse_unsupported_parts(module: torch.nn.Module, but: Iterable[torch.nn.Module] = ()) -> None:
    """What comes between an id and its pooled row. Reading just the tables would give other results."""
    handled = {inner for part in but for inner in part.modules()}
    for path, part in module.named_modules() if isinstance(module, torch.nn.Module) else ():
        if part not in handled and (problem := _UNSUPPORTED_PARTS.get(path.rpartition(".")[2])):
            raise InvalidInput(f"this {type(module).__name__} {problem} (it holds {path!r})")


def _weight(name: str, module: torch.nn.Module) -> torch.Tensor:
    """The rows that the module's next call would read."""
    _refuse_other_state(name, module, r"weight(_(orig|mask|g|u|v))*|parametrizations\.weight\..*")
    # These hooks leave `weight` as it was at the last call, before the last step of training.
    for hook in sorted(module._forward_pre_hooks.values(), key=lambda hook: not isinstance(hook, BasePruningMethod)):
        if isinstance(hook, SpectralNorm):
            return hook.compute_weight(module, do_power_iteration=False).cpu()
        if isinstance(hook, BasePruningMethod | WeightNorm):
            hook(module, ())
    return module.weight.cpu()


def _refuse_other_state(name: str, module: torch.nn.Module, known: str) -> None:
    """A subclass or a hook with tensors of its own, such as an id map, computes something that we cannot see."""
    is_stock = type(module).forward.__module__.startswith(("torch.nn.modules.", "torchrec."))
    if is_stock and not module._forward_pre_hooks and not module._forward_hooks:
        return
    for key, _ in (*module.named_parameters(), *module.named_buffers()):
        if not re.fullmatch(known, key):
            raise InvalidInput(
                f"{name!r} has a forward or a hook of its own, and the tensor {key!r}, which would be left out; "
                "apply that part outside, and pass a plain module"
            )


def _from_torch(named: Iterable[tuple[str, torch.nn.Module]], format: str | None) -> ModuleTables:
    tables, features = [], []
    for name, module in named:
        refuse_unsupported_parts(module := _uncompiled(module))
        if not isinstance(module, torch.nn.EmbeddingBag | torch.nn.Embedding):
            raise InvalidInput(f"{name!r} is a {type(module).__name__}, not an nn.EmbeddingBag or nn.Embedding")
        pooling: Any = getattr(module, "mode", "none")
        if module.max_norm is not None or pooling == "max":
            raise InvalidInput(f"{name!r}: neither max_norm nor max pooling is supported")
        pruning = None
        if module.padding_idx is not None and pooling != "none":
            if pooling == "mean":
                raise InvalidInput(
                    f"{name!r}: PyTorch leaves padding_idx out of a mean's count, and we count every id; "
                    "set padding_idx to None and leave padding out of the bags"
                )
            rows = np.arange(module.num_embeddings)
            pruning = Pruning.from_array(np.where(rows == module.padding_idx, -1, rows))
        tables.append(Table.from_float(name, _weight(name, module), format or "int8", pruning=pruning))
        features.append(Feature(name, pooling=pooling))
    return ModuleTables(tables, features, "fp32")


def _quantized_tables(module: torch.nn.Module, names: Sequence[str], format: str | None) -> list[Table]:
    if module.reverse_qparam or module.scale_bias_size_in_bytes != HEADER_BYTES:
        raise InvalidInput("only rows that start with an fp16 scale and bias are supported")
    if (module.fp8_exponent_bits, module.fp8_exponent_bias) not in ((-1, -1), (4, 7)):
        raise InvalidInput("only fp8 with 4 exponent bits and bias 7 is supported")
    tables = []
    for number, (rows, _) in enumerate(module.split_embedding_weights(split_scale_shifts=False)):
        name, (_, _, dim, kind, _) = names[number], module.embedding_specs[number]
        if format not in (None, kind.value):
            raise InvalidInput(f"table {name!r} is already {kind.value}; its bytes are kept, so it cannot be {format}")
        unpadded = rows.cpu()[:, : format_named(kind.value).row_bytes(dim)]
        tables.append(Table.from_packed(name, unpadded, dim, kind.value, pruning=_pruning(module, number)))
    return tables


def _pruning(module: torch.nn.Module, table: int) -> Pruning | None:
    if module.index_remapping_hash_table.numel():
        raise InvalidInput("a GPU module's hash pruning cannot be read; build the module on the CPU")
    if module.index_remapping_hash_table_cpu is not None:  # it lists no entries, so ask it about every id
        rows = int(module.original_rows_per_table[module.feature_table_map.index(table)])
        offsets = (torch.arange(len(module.embedding_specs) + 1) > table) * rows
        found = module.index_remapping_hash_table_cpu.lookup(torch.arange(rows).int(), offsets.int())
        return Pruning.from_array(found, kind="hash")
    if not module.index_remappings_array.numel():
        return None
    start, stop = module.index_remappings_array_offsets[table : table + 2].tolist()
    return Pruning.from_array(module.index_remappings_array[start:stop].cpu()) if stop > start else None


def _from_fbgemm(module: torch.nn.Module, format: str | None) -> ModuleTables:
    names = [spec[0] for spec in module.embedding_specs]
    if not all(names) or len(set(names)) < len(names):  # FBGEMM does not need them
        names = [f"table_{number}" for number in range(len(names))]
    uses, pooling = Counter(module.feature_table_map), _FBGEMM_POOLINGS[int(module.pooling_mode)]
    features = [
        Feature(names[table] if uses[table] == 1 else f"{names[table]}#{number}", names[table], pooling)
        for number, table in enumerate(module.feature_table_map)
    ]
    output = _FBGEMM_OUTPUTS.get(module.output_dtype)
    return ModuleTables(_quantized_tables(module, names, format), features, output)


def _from_torchrec(module: torch.nn.Module, format: str | None) -> ModuleTables:
    pooled = hasattr(module, "embedding_bag_configs")
    _refuse_other_state(type(module).__name__, module, r"(embedding_bags|embeddings|tbes)\..*")
    configs = module.embedding_bag_configs() if pooled else module.embedding_configs()
    output: str | None = "fp32"
    if hasattr(module, "_emb_modules"):  # quantized: FBGEMM modules, whose order is that of its output
        tables = []
        for inner in module._emb_modules:
            tables += _quantized_tables(inner, [spec[0] for spec in inner.embedding_specs], format)
        output = _TORCH_OUTPUTS.get(str(module.output_dtype()))
    else:
        parts = module.embedding_bags if pooled else module.embeddings
        tables = [Table.from_float(c.name, _weight(c.name, parts[c.name]), format or "int8") for c in configs]
    by_name, uses = {c.name: c for c in configs}, Counter(key for c in configs for key in c.feature_names)
    features, keys = [], []
    for table in tables:
        pooling: Any = by_name[table.name].pooling.value.lower() if pooled else "none"
        for key in by_name[table.name].feature_names:
            features.append(Feature(key if uses[key] == 1 else f"{key}@{table.name}", table.name, pooling))
            keys.append(key)
    return ModuleTables(tables, features, output, keys)
