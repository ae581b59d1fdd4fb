"""Two ordinary PyTorch modules. Row 0 of every table is padding, and a history is padded on the left."""

import torch
from torch import nn

DIM, HISTORY = 48, 20


class FilmTower(nn.Module):
    def __init__(self, films, genres):
        super().__init__()
        self.films, self.genres = nn.Embedding(films, DIM, padding_idx=0), nn.Embedding(genres, DIM, padding_idx=0)
        for table in (self.films, self.genres):
            nn.init.normal_(table.weight[1:], std=0.05)

    def forward(self, film, genres):
        return self.films(film) + self.genres(genres).sum(-2) / (genres != 0).sum(-1, keepdim=True).clamp(min=1)


class Retriever(nn.Module):
    """A small SASRec. The dot product of `query` and `item` says how likely a film is to come next."""

    def __init__(self, films, genres):
        super().__init__()
        self.tower, self.positions = FilmTower(films, genres), nn.Parameter(torch.zeros(HISTORY, DIM))
        self.layer = nn.TransformerEncoderLayer(DIM, 1, 2 * DIM, dropout=0, batch_first=True)
        self.register_buffer("future", torch.ones(HISTORY, HISTORY, dtype=torch.bool).triu(1))

    def queries(self, history):
        """One after each film of the history."""
        return self.layer(self.tower.films(history) + self.positions, self.future)

    def forward(self, history, film, genres):
        return {"query": self.queries(history)[:, -1], "item": self.tower(film, genres)}


class Ranker(nn.Module):
    """It compares the film with each one of the history, which no single query can do."""

    def __init__(self, films, genres):
        super().__init__()
        self.tower = FilmTower(films, genres)
        self.mlp = nn.Sequential(nn.Linear(HISTORY + 1, 32), nn.ReLU(), nn.Linear(32, 1))

    def scores(self, history, film, genres, ratings):
        """Of several films for each history."""
        likeness = self.tower(film, genres) @ self.tower.films(history).mT
        return likeness.mean(2) + self.mlp(torch.cat([likeness, ratings.log1p()[:, :, None]], 2))[:, :, 0]

    def forward(self, history, film, genres, ratings):
        return self.scores(history, film[:, None], genres[:, None], ratings[:, None])[:, 0]
