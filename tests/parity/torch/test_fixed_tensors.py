"""What an export fixes takes no updates, and a publisher notices that it has changed, even after a restart."""

import pytest
import torch
from torch import nn

import cpu_tbe
from cpu_tbe.torch import Publisher, convert
from tests.parity.torch.test_convert import assert_close
from tests.quant.commands import refusal, run
from tests.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.arange(4)
# The last step of a module, and the tensor that it fixes.
FIXED = {
    "data": (lambda m, z, _: z * m.t / m.t.data.clamp(min=0.01) ** 2, "t"),
    "float": (lambda m, z, _: z * m.t / float(m.t.exp()), "t"),
    "branch": (lambda m, z, _: z / m.t if m.t < 1 else z, "t"),
    "norm": (lambda m, z, _: z / m.out.weight.data.norm(), "out.weight"),
    "table": (lambda m, z, _: z / float(m.items.weight.abs().max()), "items.weight"),
    "integers": (lambda m, z, ids: z * m.items(m.category[ids])[:, :1], "category"),
    "unsaved": (lambda m, z, _: z - m.mean, "mean"),
}


class Scaled(nn.Module):
    def __init__(self, last):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.out, self.last = nn.Embedding(10, 4), nn.Linear(4, 1), last
        self.t, self.aux = nn.Parameter(torch.tensor(0.5)), nn.Linear(4, 1)
        self.register_buffer("category", torch.arange(10) % 3)
        self.register_buffer("mean", torch.ones(1), persistent=False)

    def forward(self, ids):
        rows = self.items(ids)
        return self.last(self, self.out(rows), ids)[:, 0], self.aux(rows).sum()  # a loss, which is left out


def move(module, key):
    (dict(module.named_parameters()) | dict(module.named_buffers()))[key].detach().add_(2)
    return module


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fixed")
    modules = {name: last for name, (last, _) in FIXED.items()} | {"free": lambda m, z, _: z * m.t / m.t.detach() ** 2}
    for name, last in modules.items():
        convert(Scaled(last), folder / name / "1", (IDS,), format="fp32")
    with serving(*(folder / name for name in modules)) as server:
        server.folder = folder
        yield server


@pytest.mark.parametrize("name", FIXED)
def test_a_new_publisher_refuses_a_fixed_tensor_that_has_changed(server, name):
    last, key = FIXED[name]
    with cpu_tbe.Client(server.url, name) as client:
        Publisher(module := move(Scaled(last), "out.bias"), client).publish()
        with pytest.raises(cpu_tbe.InvalidInput, match=f"'{key}' has changed|table 'items' takes no updates"):
            Publisher(move(Scaled(last), key), client).publish()
        assert_close(client.predict({"ids": IDS.numpy()}).predictions, module(IDS)[0])
        assert key not in client.status()["head_weights"]


def test_a_weight_that_is_only_detached_is_published(server):
    module = move(Scaled(lambda m, z, _: z * m.t / m.t.detach() ** 2), "t")
    with cpu_tbe.Client(server.url, "free") as client:
        Publisher(module, client).publish()
        assert_close(client.predict({"ids": IDS.numpy()}).predictions, module(IDS)[0])


def test_an_update_or_a_delta_cannot_move_a_fixed_weight(server, tmp_path):
    old, last = server.folder / "float/1", FIXED["float"][0]
    with pytest.raises(cpu_tbe.InvalidInput, match="fixed by the export"):
        cpu_tbe.Model.load(old).update(head={"t": 2.0})
    for key in ("t", "aux.bias"):
        convert(move(Scaled(last), key), tmp_path / key, (IDS,), format="fp32")
    assert "refresh to" in refusal("diff", old, tmp_path / "t", tmp_path / "refused")
    run("diff", old, tmp_path / "aux.bias", tmp_path / "delta")
