import numpy as np
import pytest
import torch
from fbgemm_gpu.quantize_utils import fp32_to_hfp8_with_clamp
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode

import cpu_tbe
from cpu_tbe import TBE, Feature, Table
from cpu_tbe.bench.fbgemm import FORMATS, as_tensors, inference_module, training_module
from cpu_tbe.torch import TableBatchedEmbeddings, to_tbe
from tests.bench.commands import SHAPE, quick
from tests.formats.test_formats import hard_rows
from tests.reference import random_bags

POOLINGS = {"sum": PoolingMode.SUM, "mean": PoolingMode.MEAN, "none": PoolingMode.NONE}


def tables_of(formats, dims, rows=40):
    rng = np.random.default_rng(0)
    shapes = enumerate(zip(formats, dims, strict=True))
    return [Table.from_float(f"t{n}", rng.standard_normal((rows, dim)), format) for n, (format, dim) in shapes]


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("dim", [8, 40, 64, 136])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_quantized_bytes_are_torchrecs(bits, dim, dtype):
    values = hard_rows(dim).astype(dtype) + dtype(0)  # no negative zeros: the sign of a zero bias is not defined
    theirs = torch.ops.fbgemm.FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf(torch.from_numpy(values), bits).numpy()
    np.testing.assert_array_equal(Table.from_float("t", values, f"int{bits}").packed(), np.roll(theirs, 4, axis=1))


def test_float_formats_are_theirs():
    values = torch.from_numpy(hard_rows(16).clip(-240, 240))
    np.testing.assert_array_equal(Table.from_float("t", values, "bf16").packed(), values.bfloat16().view(torch.uint8))
    np.testing.assert_array_equal(
        Table.from_float("t", values, "fp8").packed(), fp32_to_hfp8_with_clamp(values, 4, 3, 7)
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("weighted", [False, True])
def test_lookups(format, pooling, weighted):
    rng, mapping = np.random.default_rng(1), [1, 0, 1]
    tables = tables_of([format] * 2, [100, 100 if pooling == "none" else 24])
    theirs = inference_module(tables, pooling_mode=POOLINGS[pooling], feature_table_map=mapping)
    # FBGEMM's fp8 mishandles padding, and its unpooled lookups ignore weights.
    ids, offsets = random_bags(rng, [40] * 3, [33] * 3, 25, np.int32, padding=format != "fp8")
    weights = [rng.standard_normal(len(ids), np.float32)] if weighted and pooling != "none" else []
    expected = theirs(*as_tensors(ids, offsets, *weights))
    ours = TBE(tables, [Feature(f"f{n}", f"t{table}", pooling) for n, table in enumerate(mapping)])
    np.testing.assert_allclose(ours.lookup(ids, offsets, *weights), expected, rtol=0, atol=3e-5)
    stand_in = TableBatchedEmbeddings(theirs)(*as_tensors(ids, offsets, *weights))
    np.testing.assert_array_equal(stand_in, ours.lookup(ids, offsets, *weights))


@pytest.mark.parametrize("output", [SparseType.FP16, SparseType.BF16])
def test_narrow_outputs_have_the_same_bits(output):
    theirs = inference_module(tables_of(["fp16", "fp32"], [24, 8]), output_dtype=output)
    batch = as_tensors(*random_bags(np.random.default_rng(1), [40] * 2, [200] * 2, 2, np.int32))
    assert torch.equal(TableBatchedEmbeddings(theirs)(*batch), theirs(*batch))


@pytest.mark.parametrize("as_array", [True, False])
def test_pruning(as_array):
    rng = np.random.default_rng(1)
    maps = [torch.from_numpy(np.where(rng.random(n) < 0.5, rng.integers(0, 40, n), -1)).int() for n in (300, 90)]
    options = {"index_remapping": maps, "use_array_for_index_remapping": as_array, "pooling_mode": PoolingMode.MEAN}
    theirs = inference_module(tables_of(["int8", "int4"], [24, 8]), **options)
    ours = TableBatchedEmbeddings(theirs)
    assert [(t.rows, t.pruning.kind) for t in ours.tbe.tables.values()] == [
        (n, "array" if as_array else "hash") for n in (300, 90)
    ]
    batch = as_tensors(*random_bags(rng, [300, 90], [50] * 2, dtype=np.int32, padding=False))
    torch.testing.assert_close(ours(*batch), theirs(*batch), rtol=0, atol=1e-5)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_variable_batches_match_the_training_module(pooling):
    tables, sizes = tables_of(["fp32"] * 3, [4, 8, 20]), [[2, 1, 4], [1, 3, 1], [5, 5, 2]]
    theirs = training_module(tables, pooling_mode=POOLINGS[pooling])
    batch = as_tensors(*random_bags(np.random.default_rng(1), [40] * 3, np.sum(sizes, axis=1), padding=False))
    ours = TableBatchedEmbeddings(TBE(tables, [Feature(table.name, pooling=pooling) for table in tables]))
    torch.testing.assert_close(*(module(*batch, batch_size_per_feature_per_rank=sizes) for module in (ours, theirs)))


@pytest.mark.parametrize("alignment", [1, 16])
def test_inplace_updates(alignment):
    theirs = inference_module(tables_of(["int8", "int4"], [24, 8]), row_alignment=alignment)
    ours, stored = TableBatchedEmbeddings(theirs), theirs.split_embedding_weights(split_scale_shifts=False)
    update = (
        [1, 0, 1],
        [[3, 4], [0], [4]],
        [stored[table][0][rows].clone() for table, rows in ((1, [9, 8]), (0, [7]), (1, [6]))],
    )
    batch = torch.arange(40).repeat(2).int(), torch.arange(81).int()
    before = ours(*batch)
    with pytest.raises(cpu_tbe.BadId):
        ours.embedding_inplace_update(update[0], [[3, 4], [40], [4]], update[2])
    assert torch.equal(ours(*batch), before)
    for module in (ours, theirs):
        module.embedding_inplace_update(*update)
    torch.testing.assert_close(ours(*batch), theirs(*batch))
    assert not torch.equal(ours(*batch), before)


def test_modules_that_would_be_misread_are_refused():
    tables = tables_of(["fp8"], [8])
    with pytest.raises(cpu_tbe.InvalidInput, match="4 exponent bits"):
        to_tbe(inference_module(tables, fp8_exponent_bits=5, fp8_exponent_bias=15))
    with pytest.raises(cpu_tbe.InvalidInput, match="already fp8"):
        to_tbe(inference_module(tables), "int8")


@pytest.mark.parametrize("command", ["lookup", "vbe", "update", "model"])
def test_benchmarks_run_the_peer(command):
    report = quick(command, *(["--size", "small", "--batch", "3"] if command == "model" else SHAPE), peer=True)
    assert report["summary"]["speedup, geometric mean"] == pytest.approx(report["rows"][0]["speedup"])
