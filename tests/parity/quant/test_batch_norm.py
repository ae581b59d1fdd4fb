"""BatchNorm folded into the built-in heads, and what the starter config proposes, against trained modules."""

import copy
import re
import tempfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import BatchNorm1d as Norm
from torch.nn import Dropout, Linear, ReLU

import cpu_tbe
from tests.parity.quant import models
from tests.parity.quant.models import (
    COLUMNS,
    INPUTS,
    Ranker,
    mlp_config,
    scores_of,
    torch_saved,
    trained,
    update_to,
)
from tests.quant.commands import converted, refused, run


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


NETS = {
    "none": lambda: [Linear(10, 6), ReLU(), Linear(6, 6, bias=False), ReLU(), Linear(6, 1)],
    "before": lambda: [Linear(10, 6), Norm(6), ReLU(), Dropout(), Linear(6, 1)],
    "after": lambda: [Linear(10, 6), ReLU(), Norm(6), Linear(6, 1)],
    "both": lambda: [Linear(10, 6), Norm(6), ReLU(), Norm(6), Linear(6, 1)],
    "inputs": lambda: [Norm(10), Linear(10, 6), ReLU(), Linear(6, 1)],
    "score": lambda: [Linear(10, 6), ReLU(), Linear(6, 1), Norm(1)],
    "bare": lambda: [Linear(10, 6, bias=False), Norm(6, affine=False), ReLU(), Linear(6, 1)],
    "blocks": lambda: [*(nn.Sequential(Linear(n, 6), Norm(6), ReLU()) for n in (10, 6)), Linear(6, 1)],
}


def assert_scores(checkpoint, module, config=None):
    """As converted; and after more training, with the weights and statistics sent as an update and saved."""
    model, later = models.assert_scores(checkpoint, module, config=config), trained(copy.deepcopy(module), 2)
    assert np.abs(model.predict(COLUMNS) - scores_of(later)).max() > 1e-4
    update_to(model, later)
    model.save(saved := tempfile.mkdtemp(dir=checkpoint.parent) + "/saved")
    for each in (model, again := cpu_tbe.Model.load(saved)):
        np.testing.assert_allclose(each.predict(COLUMNS), scores_of(later), atol=2e-6)
    update_to(again, module)
    np.testing.assert_allclose(again.predict(COLUMNS), scores_of(module), atol=2e-6)


def test_one_statistic_can_change_alone_but_no_variance_can_be_negative(tmp_path):
    module = trained(Ranker(*NETS["before"]()))
    model = models.assert_scores(torch_saved(tmp_path, module.state_dict()), module)
    with pytest.raises(cpu_tbe.BadValue, match=r"'net\.1\.running_var' plus an eps"):
        model.update(head={"net.1.running_var": -np.ones(6)})
    with pytest.raises(cpu_tbe.InvalidInput, match="no head weight, but table 'users'"):
        model.update(head={"users.weight": module.users.weight})
    assert model.update(head={"net.1.running_mean": module.net[1].running_mean.add_(0.5)}) == 1
    np.testing.assert_allclose(model.predict(COLUMNS), scores_of(module), atol=2e-6)


def starter(checkpoint):
    run("convert", checkpoint, "--write-config", checkpoint.parent / "starter.toml")
    return (checkpoint.parent / "starter.toml").read_text()


@pytest.mark.parametrize("net", NETS)
def test_a_sequential_by_its_name_and_by_the_starters_layers(tmp_path, net):
    model = trained(Ranker(*NETS[net]()))
    checkpoint = torch_saved(tmp_path, model.state_dict())
    assert_scores(checkpoint, model)
    text = starter(checkpoint)
    assert re.findall(r"^(\S+) = \{ table", text, re.MULTILINE) == ["films", "users"]
    head = re.sub("^# ", "", text[text.index("# [head]") :], flags=re.MULTILINE)
    assert "head.hidden_activation is ''" in refused(checkpoint, config=INPUTS + head)
    head = head.replace('= ""', '= "relu"').replace("= {}", "= 1e-5")
    assert "head.inputs is empty" in refused(checkpoint, config=INPUTS + head)  # their order is never guessed
    assert_scores(checkpoint, model, config=INPUTS + head.replace("= []", '= ["dense", "user", "film"]'))


@pytest.mark.parametrize(
    ("layers", "parts"),
    [
        (lambda: [Linear(10, 6), nn.LayerNorm(6), ReLU(), Linear(6, 1)], {}),
        (lambda: [Linear(10, 6), nn.PReLU(), Linear(6, 1)], {}),
        (lambda: [Linear(10, 6), Norm(6, track_running_stats=False), ReLU(), Linear(6, 1)], {}),
        (lambda: [Linear(10, 6), ReLU(), Norm(6), Dropout(), Linear(6, 1)], {}),
        (lambda: [Linear(10, 6), Linear(6, 1)], {}),
        (lambda: [Linear(4, 6), ReLU(), Linear(6, 1)], {}),
        (lambda: [Linear(10, 6), ReLU(), Linear(6, 2)], {}),
        (list, {"wide": Linear(10, 1)}),
        (list, {"wide": nn.Embedding(11, 1)}),
        (lambda: [Linear(32, 1)], {"first": Linear(10, 32, bias=False)}),
        (list, {"bn": Norm(2)}),
        (list, {"temperature": nn.Parameter(torch.tensor(2.0))}),
    ],
)
def test_the_starter_proposes_no_layers_that_leave_a_doubt(tmp_path, layers, parts):
    text = starter(torch_saved(tmp_path, Ranker(*layers(), **parts).state_dict()))
    assert "None is proposed" in text and "layers =" not in text


def test_the_starter_orders_named_layers_by_their_shapes(tmp_path):
    model = nn.ModuleDict({"users": nn.Embedding(3, 8), "b": Linear(8, 6), "a": Linear(5, 1), "c": Linear(6, 5)})
    assert '# layers = ["b", "c", "a"]\n' in starter(torch_saved(tmp_path, model.state_dict()))


def test_a_norm_is_never_left_out_or_placed_by_a_guess(tmp_path):
    model = trained(Ranker(Linear(10, 6), ReLU(), Norm(6), Dropout(), Linear(6, 1)))
    checkpoint = torch_saved(tmp_path, model.state_dict())
    assert "'net.2.weight' (float32 [6]) belongs to a BatchNorm" in refused(
        checkpoint, config=mlp_config('["net.0", "net.4"]')
    )
    for layers in ('"net"', '["net.0", "net.2", "net.4"]'):
        assert "before or after the activation" in refused(checkpoint, config=mlp_config(layers))
    assert_scores(checkpoint, model, config=mlp_config('["net.0", "relu", "net.2", "net.4"]'))
    for layers, message in [
        ('["net.2", "net.0", "net.4"]', "BatchNorm 'net.2' takes 6 values, but the next layer takes 10"),
        ('["relu", "net.0", "net.4"]', "can only follow a linear layer"),
        ('["net.0", "net.4", "relu"]', "cannot end in"),
    ]:
        assert message in refused(checkpoint, config=mlp_config(layers))


@pytest.mark.parametrize(("first", "setting"), [(0.1, "0.1"), (1e-5, '{ "net.0" = 1e-5, "net.2" = 0.1 }')])
def test_eps(tmp_path, first, setting):
    model = trained(Ranker(Norm(10, first), Linear(10, 6), Norm(6, 0.1), ReLU(), Linear(6, 1)))
    checkpoint = torch_saved(tmp_path, model.state_dict())
    assert_scores(checkpoint, model, config=mlp_config(eps=setting))
    assert "must be finite" in refused(checkpoint, config=mlp_config(eps=-1))


class Tabular(Ranker):
    def forward(self, dense, users, films):
        return self.net(torch.cat([self.bn_film(self.films(films)), self.users(users), self.bn(dense).flip(1)], 1))


def test_norms_on_some_inputs(tmp_path):
    model = trained(Tabular(bn=Norm(2), bn_film=Norm(4, affine=False)))
    more, inputs = 'input_norms = { dense = "bn", film = "bn_film" }', ["film", "user", "dense.y", "dense.x"]
    assert_scores(
        checkpoint := torch_saved(tmp_path, model.state_dict()), model, config=mlp_config(more=more, inputs=inputs)
    )
    assert "takes 2 values, but 'user' has 4" in refused(checkpoint, config=mlp_config(more='input_norms.user = "bn"'))


class Towers(Ranker):
    def forward(self, dense, users, films):
        return (self.net(torch.cat([dense, self.users(users)], 1)) * self.bn(self.films(films))).sum(1)


@pytest.mark.parametrize(
    ("layers", "query", "film"),
    [
        (lambda: [Linear(6, 4), Norm(4)], '"net"', ', layers = ["bn"] }'),
        (lambda: [Linear(6, 4), Norm(4), ReLU()], '"net", relu_last = true', '}\ninput_norms.film = "bn"'),
        (lambda: [Linear(6, 4), ReLU(), Norm(4)], '["net.0", "relu", "net.2"]', ', layers = "bn" }'),
    ],
)
def test_towers(tmp_path, layers, query, film):
    model = trained(Towers(*layers(), bn=Norm(4)))
    head = '[head]\nkind = "two_tower"\nactivation = "sigmoid"\nhidden_activation = "relu"\nbatch_norm_eps = 1e-5\n'
    head += "normalize = false\nscale = 1\n"
    head += f'query = {{ inputs = ["dense", "user"], layers = {query} }}'
    config = f'{INPUTS}{head}\nitem = {{ inputs = ["film"]{film}'
    assert_scores(checkpoint := torch_saved(tmp_path, model.state_dict()), model, config=config)
    if '"relu"' in query:
        assert "before or after the activation" in refused(checkpoint, config=config.replace(query, '"net"'))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb_l, self.bn = nn.ModuleList(nn.Embedding(11, 4) for _ in range(2)), Norm(2)
        self.bot_l = nn.Sequential(Linear(2, 5, bias=False), Norm(5), ReLU(), Linear(5, 4), Norm(4), ReLU())
        self.top_l = nn.Sequential(Norm(7), Linear(7, 6), ReLU(), Norm(6), Linear(6, 1))

    def forward(self, dense, users, films):
        vectors = torch.stack([self.bot_l(self.bn(dense)), self.emb_l[0](users), self.emb_l[1](films)], 1)
        return self.top_l(torch.cat([vectors[:, 0], (vectors @ vectors.mT)[:, *torch.tril_indices(3, 3, -1)]], 1))


def test_a_dlrm(tmp_path):
    model, config = trained(Original()), INPUTS.replace("users", "emb_l.0").replace("films", "emb_l.1")
    checkpoint = torch_saved(tmp_path, model.state_dict())
    assert "'bn.weight'" in refused(checkpoint, config=config)
    config += '[head]\nkind = "dlrm"\ninput_norms.dense = "bn"\n'
    assert "head.batch_norm_eps is missing" in refused(checkpoint, config=config)
    ours = converted(checkpoint, "--format", "fp32", config=config + "batch_norm_eps = 1e-5")
    np.testing.assert_allclose(ours.predict(COLUMNS), scores_of(model), atol=2e-6)
