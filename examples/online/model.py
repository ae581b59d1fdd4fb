"""A model of ratings, whose tables have a row to spare for each user and film that will come."""

import torch
from torch import nn

DIM = 16


class Ratings(nn.Module):
    def __init__(self, users=1000, films=10_000):
        super().__init__()
        torch.manual_seed(0)
        self.users, self.films = nn.Embedding(users, DIM), nn.Embedding(films, DIM)
        self.mlp = nn.Sequential(nn.Linear(3 * DIM, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
        for table in (self.users, self.films):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, user, film):
        user, film = self.users(user), self.films(film)
        return 3.5 + self.mlp(torch.cat([user, film, user * film], 1)).squeeze(1)
