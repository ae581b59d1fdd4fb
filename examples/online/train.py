"""Replay the ratings in time order, and publish after each period: python train.py RATINGS URL"""

import csv
import sys

import torch
from model import Ratings

import cpu_tbe
from cpu_tbe.torch import Publisher

PERIODS, BATCH, UNKNOWN_SHARE = 10, 256, 0.1

path, url = sys.argv[1:]
with open(path, newline="", encoding="utf-8-sig") as file:
    ratings = sorted(csv.DictReader(file), key=lambda rating: int(rating["timestamp"]))
ids = torch.tensor([[int(rating["userId"]), int(rating["movieId"])] for rating in ratings])
stars = torch.tensor([float(rating["rating"]) for rating in ratings])

model, users, films = Ratings(), {}, {}  # each id's row, from 1 on
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def rows_of(values, rows):
    return [rows.setdefault(value, len(rows) + 1) for value in values]


with cpu_tbe.Client(url, "ratings") as client:
    publisher = Publisher(model, client, keys={"users": users, "films": films})
    publisher.publish()
    for period, targets in zip(ids.tensor_split(PERIODS), stars.tensor_split(PERIODS), strict=True):
        columns = {"user": period[:, 0].tolist(), "film": period[:, 1].tolist()}
        before = torch.tensor(client.predict(columns).predictions)

        rows = torch.tensor([rows_of(columns["user"], users), rows_of(columns["film"], films)])
        model.train()
        for batch in torch.randperm(len(period)).tensor_split(max(1, len(period) // BATCH)):
            known = torch.rand(2, len(batch)) > UNKNOWN_SHARE  # so that row 0 learns to stand for a newcomer
            optimizer.zero_grad()
            (model(*rows[:, batch] * known) - targets[batch]).square().mean().backward()
            optimizer.step()
        published = publisher.publish()

        after = torch.tensor(client.predict(columns).predictions)
        with torch.no_grad():
            expected = model.eval()(*rows)
        print(
            f"revision {published.revision}: {len(users):,} users, {len(films):,} films, {published.rows:,} rows sent; "
            f"RMSE {(before - targets).square().mean().sqrt():.3f}; "
            f"gap {(before - expected).abs().max():.4f} -> {(after - expected).abs().max():.4f}"
        )
