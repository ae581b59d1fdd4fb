"""Small ranking models, really trained on synthetic rows, and their configs."""

import numpy as np
import torch
from torch import nn

from tests.quant.commands import converted

_RANDOM = torch.Generator().manual_seed(0)
DENSE = torch.randn(48, 2, generator=_RANDOM) * 3 + 2
USERS, FILMS = torch.randint(11, (2, 48), generator=_RANDOM)
BATCH = DENSE, USERS, FILMS
COLUMNS = {"x": DENSE[:, 0].tolist(), "y": DENSE[:, 1].tolist(), "user": USERS.tolist(), "film": FILMS.tolist()}
INPUTS = '[dense]\ncolumns = ["x", "y"]\n[features]\nuser = { table = "users" }\nfilm = { table = "films" }\n'


def mlp_config(layers='"net"', more="", eps="1e-5", inputs='["dense", "user", "film"]'):
    head = f'[head]\nkind = "mlp"\nactivation = "sigmoid"\nhidden_activation = "relu"\nbatch_norm_eps = {eps}\n'
    return f"{INPUTS}{head}inputs = {inputs}\nlayers = {layers}\n{more}"


class Ranker(nn.Module):
    """`net` takes 10 values: the dense columns, the user and the film."""

    def __init__(self, *layers, **parts):
        super().__init__()
        self.users, self.films = nn.Embedding(11, 4), nn.Embedding(11, 4)
        self.net = nn.Sequential(*(layers or (nn.Linear(10, 6), nn.ReLU(), nn.Linear(6, 1))))
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, dense, users, films):
        return self.net(torch.cat([dense, self.users(users), self.films(films)], 1))


def trained(module, steps=8):
    optimizer = torch.optim.SGD(module.train().parameters(), 0.2)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(module(*BATCH).flatten(), (USERS > FILMS).float()).backward()
        optimizer.step()
    return module.eval()


def scores_of(module):
    scores = module(*BATCH).detach().sigmoid().flatten().numpy()
    assert scores.std() > 1e-3  # a saturated or constant score would prove nothing
    return scores


def torch_saved(folder, content, **options):
    torch.save(content, folder / "model.pt", **options)
    return folder / "model.pt"


def update_to(model, module):
    """Every table and head weight, by its key in the state dict."""
    state = module.state_dict()
    tables = {name: (range(len(x := state[key])), x.reshape(len(x), -1)) for key, name in model.source_tables.items()}
    model.update(tables, head={key: state[key] for key in model.head_weights})


def assert_scores(checkpoint, module, *flags, config=None):
    model = converted(checkpoint, "--format", "fp32", *flags, config=config or mlp_config())
    np.testing.assert_allclose(model.predict(COLUMNS), scores_of(module), atol=2e-6)
    return model
