"""The weights spec beside TorchRec's, which shards on the meta device here."""

import numpy as np
import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import sharding_plan
from torchrec.distributed.fused_params import FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS
from torchrec.distributed.quant_embeddingbag import QuantEmbeddingBagCollectionSharder
from torchrec.distributed.quant_state import sharded_tbes_weights_spec
from torchrec.distributed.types import ShardingPlan
from torchrec.inference.modules import quantize_inference_model, shard_quant_model

import cpu_tbe
from tests.backends.sharding.models import split

SHAPES = {"a": (11, 64), "b": (5, 64)}
QUANT = {"compute_kernel": "quant"}


def torchrec_spec(how, shards, dtype):
    model = torch.nn.Module()
    configs = [EmbeddingBagConfig(rows, dim, name, feature_names=[name]) for name, (rows, dim) in SHAPES.items()]
    model.ebc = EmbeddingBagCollection(configs)
    # Planned on the float module: on the quantized one, this helper would split a row's padded bytes, not its values.
    plan = sharding_plan.construct_module_sharding_plan(model.ebc, how, None, shards, shards, "cuda")
    model = quantize_inference_model(model, quantization_dtype=dtype)
    sharder = QuantEmbeddingBagCollectionSharder(fused_params={FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS: True})
    model, _ = shard_quant_model(model, shards, sharders=[sharder], sharding_plan=ShardingPlan({"ebc": plan}))
    fields = "fqn", "shard_offsets", "shard_sizes", "sharding_type"
    return {
        key: {name: getattr(spec, name) for name in fields} for key, spec in sharded_tbes_weights_spec(model).items()
    }


@pytest.mark.parametrize(("format", "dtype"), [("int8", torch.qint8), ("int4", torch.quint4x2)])
@pytest.mark.parametrize(("by", "shards"), [(None, 1), ("table", 2), ("row", 2), ("row", 4), ("column", 2)])
def test_keys_and_entries_are_torchrecs(tmp_path, format, dtype, by, shards):
    tables = [cpu_tbe.Table.from_float(name, np.ones(shape), format) for name, shape in SHAPES.items()]
    cpu_tbe.Model.from_tbe(cpu_tbe.TBE(tables)).save(tmp_path / "m")
    ours = cpu_tbe.weights_spec(split(tmp_path / "m", tmp_path / "s", by, shards) if by else tmp_path / "m")
    how = {name: sharding_plan.table_wise(rank=number % shards, **QUANT) for number, name in enumerate(SHAPES)}
    if by == "row":
        how = dict.fromkeys(SHAPES, sharding_plan.row_wise(**QUANT))
    elif by == "column":
        how = dict.fromkeys(SHAPES, sharding_plan.column_wise(ranks=list(range(shards)), **QUANT))
    assert {key: vars(spec) for key, spec in ours.items()} == torchrec_spec(how, shards, dtype)
