"""FBGEMM's CPU modules over the same rows as ours, in each way that they can be called. Needs FBGEMM."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

import fbgemm_gpu
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import IntNBitTableBatchedEmbeddingBagsCodegen

from cpu_tbe.bench.timing import Contender
from cpu_tbe.embedding.table import Table
from cpu_tbe.system.arrays import Array
from cpu_tbe.system.memory import allocate

FORMATS = ("fp32", "fp16", "fp8", "int8", "int4", "int2")


def supports(format: str, dim: int) -> bool:
    return format in FORMATS and dim % {"int4": 2, "int2": 4}.get(format, 1) == 0


def as_tensors(*arrays: Array) -> list[torch.Tensor]:
    return [torch.from_numpy(array) for array in arrays]


def inference_module(tables: Sequence[Table], **options: object) -> torch.nn.Module:
    """Holds a copy of the tables' rows. Output is fp32 and bounds checks are off, unless `options` differ."""
    specs = [(t.name, t.stored_rows, t.dim, SparseType(t.format), EmbeddingLocation.HOST) for t in tables]
    options = {"output_dtype": SparseType.FP32, "bounds_check_mode": BoundsCheckMode.NONE, **options}
    module = IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", **options)
    module.initialize_weights()
    for table, (rows, _) in zip(tables, module.split_embedding_weights(split_scale_shifts=False), strict=True):
        rows[:, : table.data.shape[1]] = torch.from_numpy(table.data)
    return module


def on_huge_pages(module: torch.nn.Module) -> torch.nn.Module:
    """A twin whose rows are in the kind of memory that ours are in."""
    twin = copy.copy(module)
    twin._buffers = dict(module._buffers)
    twin.weights_host = torch.from_numpy(allocate(module.weights_host.numel())).copy_(module.weights_host)
    return twin


def bare_operator(module: torch.nn.Module) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The lookup without the module's Python wrapper."""
    operator = torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function.default
    m = module
    before = (m.weights_host, m.weights_uvm, m.weights_placements, m.weights_offsets, m.weights_tys, m.D_offsets)
    sizes = (m.total_D, m.max_int2_D, m.max_int4_D, m.max_int8_D, m.max_float16_D, m.max_float32_D)
    fp8 = (m.max_float8_D, m.fp8_exponent_bits, m.fp8_exponent_bias)
    after = (int(m.pooling_mode), None, m.output_dtype, None, None, m.row_alignment, *fp8)
    return lambda ids, offsets: operator(*before, *sizes, ids, offsets, *after)


def lookup_contenders(tables: Sequence[Table], callers: int) -> dict[str, Contender]:
    """Every "peer" entry has its bounds checks off; the fastest is the one that we compare with."""
    module = inference_module(tables)
    huge = on_huge_pages(module)
    default = copy.copy(module)
    default.bounds_check_mode = int(BoundsCheckMode.WARNING)
    calls = {
        "peer operator": bare_operator(module),
        "peer operator, huge pages": bare_operator(huge),
        "peer TorchScript, huge pages": torch.jit.script(huge).forward,
        "peer module": module,
        "peer module, TorchScript": torch.jit.script(module).forward,
        "default module": default,
    }
    contenders = {name: Contender(call, as_tensors) for name, call in calls.items()}
    if callers > 1:
        contenders["concurrent operator"] = Contender(bare_operator(module), as_tensors, callers)
        contenders["concurrent operator, huge pages"] = Contender(bare_operator(huge), as_tensors, callers)
    return contenders


def training_module(tables: Sequence[Table], **options: object) -> torch.nn.Module:
    """Holds the tables' values, as fp32 where ours are and as fp16 otherwise."""
    module = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.dim, EmbeddingLocation.HOST, training.ComputeDevice.CPU) for table in tables],
        weights_precision=SparseType.FP32 if tables[0].format == "fp32" else SparseType.FP16,
        bounds_check_mode=BoundsCheckMode.NONE,
        device="cpu",
        **options,
    )
    for table, rows in zip(tables, module.split_embedding_weights(), strict=True):
        rows.copy_(torch.from_numpy(table.to_float()))
    return module


def variable_contender(tables: Sequence[Table], per_rank: list[list[int]], threads: int, tolerance: float) -> Contender:
    torch.set_num_threads(threads)
    module = training_module(tables)
    call = torch.no_grad()(lambda ids, offsets: module(ids, offsets, batch_size_per_feature_per_rank=per_rank))
    return Contender(call, lambda *arrays: [tensor.long() for tensor in as_tensors(*arrays)], tolerance=tolerance)


def update_contenders(module: torch.nn.Module, tables: Sequence[Table], values: Array) -> dict[str, Contender]:
    """Quantize `values`, an equal share for each table, and scatter them to the given ids. Nothing is checked."""
    # The wheel ships this operator, but does not load it.
    torch.ops.load_library(Path(fbgemm_gpu.__file__).with_name("fbgemm_gpu_embedding_inplace_ops.so"))
    ops, m, floats, codec = torch.ops.fbgemm, module, torch.from_numpy(values), tables[0].codec
    target = (m.weights_host, m.weights_uvm, m.weights_placements, m.weights_offsets, m.weights_tys, m.D_offsets)
    owners = torch.arange(len(tables), dtype=torch.int32).repeat_interleave(len(values) // len(tables))
    starts = torch.arange(len(values) + 1) * codec.row_bytes

    def as_torchrec_does() -> list[torch.Tensor]:
        rows = ops.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(floats, codec.format.bits)
        return [rows[:, -4:], rows[:, :-4]]

    def as_its_converter_does() -> list[torch.Tensor]:
        rows = ops.FloatToFused8BitRowwiseQuantized(floats)
        return [rows[:, -8:].view(torch.float32).half().view(torch.uint8), rows[:, :-8]]

    def contender(quantize: Callable[[], list[torch.Tensor]]) -> Contender:
        def update(ids: torch.Tensor) -> None:  # both quantizers put the header last, and the module wants it first
            ops.emb_inplace_update(*target, torch.cat(quantize(), dim=1).ravel(), owners, ids, starts, m.row_alignment)

        return Contender(update, as_tensors)

    torch.set_num_threads(1)
    others = {"peer converter": contender(as_its_converter_does)} if codec.format.bits == 8 else {}
    return {"peer": contender(as_torchrec_does), **others}
