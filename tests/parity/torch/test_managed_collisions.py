"""TorchRec's managed collisions as keyed tables, from checkpoints and from live modules, against TorchRec."""

import functools

import pytest
import torch
from torch import nn

import cpu_tbe
from tests.parity.torch.managed import IDS, ROWS, Ranker, claim, collection, columns_of, config_for, mch, mpzch, train
from tests.parity.torch.test_convert import Lambda, assert_close, live
from tests.parity.torch.test_convert_torchrec import jagged
from tests.quant.commands import converted, refused, run

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLE = columns_of(IDS[:3], single=True)


def saved(module, folder):
    torch.save(module.state_dict(), folder / "model.pt")
    return folder / "model.pt"


def filled(**options):
    module = Ranker(functools.partial(mpzch, max_probe=4, **options)).eval()
    for each in module.maps.values():
        claim(each, IDS[:12].tolist())
    return module


@pytest.mark.parametrize("steps", [[], [IDS[:9]], [IDS[:20], IDS[15:40], IDS[3:12]]], ids=["empty", "part", "evicted"])
def test_mch_from_a_checkpoint(steps, tmp_path):
    module = functools.reduce(train, steps, Ranker().eval())
    config = config_for("raw_ids = true\ncapacity = 100")
    model, columns = converted(saved(module, tmp_path), "--format", "fp32", config=config), columns_of(IDS)
    assert_close(model.predict(columns), module(jagged(columns)))
    held = module.maps["users"]._mch_sorted_raw_ids
    assert set(model.tbe.tables["users"].keys()) == {None, *held[held < 2**63 - 1].tolist()}
    assert model.tbe.tables["users"].rows == 100


def test_verify_and_report_take_raw_ids(tmp_path):
    module, columns = train(Ranker(), IDS[:9]), columns_of(IDS, single=True)
    rows = zip(*columns.values(), module(jagged(columns)).tolist(), strict=True)
    lines = [f"{user},{film},{seen},{score}" for [user], [film], [seen], score in rows]
    (data := tmp_path / "rows.csv").write_text("\n".join(["user,film,seen,score", *lines]))
    proof = "--format", "fp32", "--verify", data, "--expect", data, "--tolerance", "1e-5"
    converted(checkpoint := saved(module, tmp_path), *proof, config=config_for())
    (folder,) = tmp_path.glob("model-*")
    assert "max 0.0e+00" in run("report", folder, checkpoint, data)


def test_mch_from_a_live_module(tmp_path):
    module = train(train(Ranker(), IDS[:20]), IDS[15:30]).train()
    before = {key: x.clone() for key, x in module.state_dict().items()}
    model, columns = live(module, tmp_path, jagged(columns_of(IDS[:4]))), columns_of(IDS)
    assert module.training and all(torch.equal(x, before[key]) for key, x in module.state_dict().items())
    assert model.describe().engine == "native"
    assert_close(model.predict(columns), module.eval()(jagged(columns)))


def test_mch_sequences_from_a_live_module(tmp_path):
    def forward(self, batch):
        rows = self.sparse(batch)[0]
        query = rows["film"].values() + rows["user"].values()
        return (rows["seen"].to_padded_dense(3) @ query[..., None]).squeeze(2).square()

    module = train(Lambda(forward, sparse=collection(mch, pooled=False)), IDS[:15])
    model, columns = live(module, tmp_path, jagged(columns_of(IDS[:6]))), columns_of(IDS)
    assert_close(model.predict(columns), module(jagged(columns)))


def test_mpzch_without_a_fallback_drops_unknown_ids(tmp_path):
    module, columns = filled(disable_fallback=True), columns_of(IDS, single=True)
    config = config_for(feature_settings=', unknown = "skip"')
    from_file = converted(saved(module, tmp_path), "--format", "fp32", config=config)
    for model in (from_file, live(module, tmp_path, jagged(EXAMPLE))):
        assert 8 <= min(table.key_count for table in model.tbe.tables.values()) <= 12
        assert_close(model.predict(columns), module(jagged(columns)))


def test_mpzch_with_a_fallback_must_be_told_what_unknown_ids_read(tmp_path):
    module = filled()
    assert "features.user.unknown is missing" in refused(saved(module, tmp_path), config=config_for())
    with pytest.raises(cpu_tbe.ConfigError, match="unknown is missing"):
        live(module, tmp_path, jagged(EXAMPLE))
    config = {"features": {name: {"unknown": "error"} for name in EXAMPLE}}
    model, held = live(module, tmp_path, jagged(EXAMPLE), config=config), module.maps["users"]._hash_zch_identities
    columns = columns_of(held[held != -1].numpy())
    assert_close(model.predict(columns), module(jagged(columns)))
    with pytest.raises(cpu_tbe.BadId):
        model.predict(columns_of(IDS))


def test_what_a_checkpoint_does_not_record_is_asked_for(tmp_path):
    module = train(Ranker(), IDS[:9])
    checkpoint = saved(module, tmp_path)
    assert "raw_ids = true" in refused(checkpoint, config=config_for("").replace(', ids = "key"', ""))
    assert "raw_ids is false" in refused(checkpoint, config=config_for("raw_ids = false"))
    assert "leave out ids" in refused(checkpoint, config=config_for().replace('"key"', '"hash"'))
    module.maps["users"]._output_segments_tensor[:3] = torch.tensor([0, ROWS // 2, ROWS])
    assert "each shard" in refused(saved(module, tmp_path), config=config_for())
    module.maps["users"]._mch_sorted_raw_ids[1] = IDS[0]
    assert f"holds id {IDS[0]} twice" in refused(saved(module, tmp_path), config=config_for())
    plain = nn.ModuleDict({"users": nn.Embedding(5, 4)})
    assert "no such map" in refused(saved(plain, tmp_path), config="[tables.users]\nraw_ids = true")


def test_a_live_module_that_changes_or_reads_raw_ids_is_refused(tmp_path):
    def forward(self, batch):
        return self.ranker(batch) + (batch["user"].values() > 1000)

    hashed = Ranker(functools.partial(mch, input_hash_func=lambda ids, size: ids % size))
    modules = {
        "input_hash_func": hashed,
        "inference_dispatch_div_train_world_size": filled(inference_dispatch_div_train_world_size=True),
        "use them for nothing else": Lambda(forward, ranker=train(Ranker(), IDS[:15])),
    }
    for message, module in modules.items():
        with pytest.raises(cpu_tbe.InvalidInput, match=message):
            live(module, tmp_path, jagged(EXAMPLE))
