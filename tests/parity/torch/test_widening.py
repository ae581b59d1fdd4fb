"""A live module whose buffer of synthetic item features would be ruined by the default format."""

import numpy as np
import pytest
import torch
from torch import nn

import cpu_tbe.torch

pytestmark = pytest.mark.filterwarnings("ignore")


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        facts = torch.rand(500, 3) * torch.tensor([20_000, 0.1, 5])  # price, click rate, rating
        for name, values in {"facts": facts, "mean": facts.mean(0), "deviation": facts.std(0)}.items():
            self.register_buffer(name, values)
        self.items, self.out = nn.Embedding(500, 8), nn.Linear(11, 1)

    def forward(self, item):
        return self.out(torch.cat([self.items(item), (self.facts[item] - self.mean) / self.deviation], 1)).sigmoid()


def test_a_buffer_of_features_stays_wider_and_the_drift_is_printed(tmp_path, capsys):
    torch.manual_seed(0)
    module, items = Ranker(), torch.arange(500)
    cpu_tbe.torch.convert(module, tmp_path / "1", (items[:3],))
    model, printed = cpu_tbe.Model.load(tmp_path / "1"), capsys.readouterr().err
    assert {name: table.format for name, table in model.tbe.tables.items()} == {"items": "int8", "facts": "fp16"}
    np.testing.assert_allclose(model.predict({"item": items.numpy()}).ravel(), module(items).detach()[:, 0], atol=3e-3)
    assert "table 'facts' stays fp16" in printed and "drift of score" in printed
