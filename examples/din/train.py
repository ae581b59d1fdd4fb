"""Train a DIN on MovieLens and export it: python train.py MOVIES_CSV RATINGS_CSV. Writes to the folder `out`."""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import torch
from torch import nn

DIM, HISTORY, GENRES, EPOCHS, BATCH = 16, 50, 10, 2, 256
PADDING = "(none)"  # the vocabularies' entry for row 0


class DIN(nn.Module):
    """Will this user like this film? It attends to the films that they liked before."""

    def __init__(self, users, films, genres):
        super().__init__()
        self.users = nn.Embedding(users, DIM)
        self.films = nn.Embedding(films, DIM, padding_idx=0)
        self.genres = nn.Embedding(genres, DIM, padding_idx=0)
        self.attention = nn.Sequential(nn.Linear(4 * DIM, 36), nn.PReLU(), nn.Linear(36, 1))
        self.mlp = nn.Sequential(
            nn.Linear(4 * DIM, 200), nn.BatchNorm1d(200), nn.ReLU(), nn.Linear(200, 80), nn.ReLU(), nn.Linear(80, 1)
        )
        for table in (self.users, self.films, self.genres):
            nn.init.normal_(table.weight[1:], std=0.05)

    def forward(self, user, history, film, genres):
        seen, candidate = self.films(history), self.films(film)
        beside = candidate[:, None].expand_as(seen)
        weights = self.attention(torch.cat([seen, beside, seen - beside, seen * beside], 2))
        interest = (weights.masked_fill(history[:, :, None] == 0, -1e9).softmax(1) * seen).sum(1)
        kind = self.genres(genres).sum(1) / (genres != 0).sum(1, keepdim=True).clamp(min=1)
        return self.mlp(torch.cat([self.users(user), interest, candidate, kind], 1)).sigmoid()[:, 0]


def read(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


genres_of = {film["movieId"]: film["genres"].split("|") for film in read(sys.argv[1])}
liked, samples = defaultdict(list), []
for rating in sorted(read(sys.argv[2]), key=lambda rating: int(rating["timestamp"])):
    user, film, likes = rating["userId"], rating["movieId"], float(rating["rating"]) >= 4
    samples.append((user, liked[user][-HISTORY:], film, genres_of[film], likes))
    liked[user] += [film] * likes

vocabularies = {"users": liked, "films": genres_of, "genres": sorted(set().union(*genres_of.values()))}
rows = {name: {value: row for row, value in enumerate([PADDING, *values])} for name, values in vocabularies.items()}


def padded(table, values, length):
    return [0] * (length - len(values)) + [rows[table][value] for value in values]


encoded = [
    (
        rows["users"][user],
        padded("films", history, HISTORY),
        rows["films"][film],
        padded("genres", genres, GENRES),
        likes,
    )
    for user, history, film, genres, likes in samples
]
*columns, labels = map(torch.tensor, zip(*encoded, strict=True))
torch.manual_seed(0)
held_out, training = torch.randperm(len(samples)).tensor_split([len(samples) // 10])
model = DIN(*map(len, rows.values()))
optimizer = torch.optim.Adam(model.parameters(), lr=0.002)
for _ in range(EPOCHS):
    for batch in training[torch.randperm(len(training))].tensor_split(len(training) // BATCH):
        loss = nn.functional.binary_cross_entropy(model(*(column[batch] for column in columns)), labels[batch].float())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

(out := Path("out")).mkdir(exist_ok=True)
example, shapes = tuple(column[:4] for column in columns), [{0: "batch"}] * len(columns)
torch.onnx.export(model.eval(), example, out / "din.onnx", dynamic_shapes=shapes, output_names=["like"], verbose=False)
for name, entries in rows.items():
    (out / f"{name}.txt").write_text("\n".join(entries), encoding="utf-8")
with (out / "holdout.csv").open("w", newline="", encoding="utf-8") as file:  # raw rows, and PyTorch's score for each
    writer = csv.writer(file)
    writer.writerow(["userId", "history", "movieId", "genres", "label", "like"])
    for at, score in zip(held_out, model(*(column[held_out] for column in columns)).tolist(), strict=True):
        user, history, film, genres, likes = samples[at]
        writer.writerow([user, "|".join(history), film, "|".join(genres), int(likes), score])
print(f"trained on {len(training):,} ratings; wrote {out}")
