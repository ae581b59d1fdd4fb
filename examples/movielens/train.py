"""Train and convert both models: python train.py MOVIES_CSV RATINGS_CSV. Writes to the folder `out`."""

import csv
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

import torch
from models import HISTORY, Ranker, Retriever
from torch.nn.functional import cross_entropy

import cpu_tbe.torch

GENRES, CANDIDATES, OUT = 10, 50, Path("out")


def read(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write(name, rows):
    with (OUT / name).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


# Each user's last film is held out, of training and of the films' counts too.
films, histories = read(sys.argv[1]), defaultdict(list)
for rating in sorted(read(sys.argv[2]), key=lambda rating: int(rating["timestamp"])):
    histories[rating["userId"]].append(rating["movieId"])
held_out = {user: history.pop() for user, history in histories.items()}
counts = Counter(film for history in histories.values() for film in history)
for film in films:
    year = re.search(r"\((\d{4})\)\s*$", film["title"])
    film.update(year=year and year[1], ratings=counts[film["movieId"]])

ids = ["<unknown>", *(film["movieId"] for film in films)]
names = ["<none>", *sorted({genre for film in films for genre in film["genres"].split("|")})]
row_of = {film: row for row, film in enumerate(ids)}
genres = [[], *([names.index(genre) for genre in film["genres"].split("|")] for film in films)]
genres = torch.tensor([[0] * (GENRES - len(some)) + some for some in genres])
ratings, every_film = torch.tensor([float(counts[film]) for film in ids]), torch.arange(len(ids))
watched = [torch.tensor([0] * HISTORY + [row_of[film] for film in history]) for history in histories.values()]
windows = torch.cat([rows.unfold(0, HISTORY + 1, 1)[1:] for rows in watched])  # a history, and then the next film


def retrieval_loss(model, window):
    """At every step, the next film must beat some random ones."""
    others, is_step = torch.randint(1, len(ids), (256,)), window[:, :-1] != 0
    queries, following = model.queries(window[:, :-1])[is_step], window[:, 1:][is_step]
    right = (queries * model.tower(following, genres[following])).sum(1, keepdim=True)
    logits = torch.cat([right, queries @ model.tower(others, genres[others]).T], 1)
    return cross_entropy(logits, torch.zeros_like(following))


def ranking_loss(model, window):
    """The next film must beat the others of its batch. Those are drawn by popularity, which the logarithm undoes."""
    shown = window[None, :, -1]
    logits = model.scores(window[:, :-1], shown, genres[shown], ratings[shown].expand(len(window), -1))
    return cross_entropy(logits - ratings[shown].log(), torch.arange(len(window)))


def train(model, loss_of, steps, batch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, windows[torch.randint(len(windows), (batch,))]).backward()
        optimizer.step()
        schedule.step()
    return model.eval().requires_grad_(False)


torch.manual_seed(0)
retriever = train(Retriever(len(ids), len(names)), retrieval_loss, steps=600, batch=64)
ranker = train(Ranker(len(ids), len(names)), ranking_loss, steps=800, batch=128)

# What PyTorch itself recommends, and the most popular films, for evaluate.py.
users, vectors = [], retriever.tower(every_film, genres)
for (user, history), rows in zip(histories.items(), watched, strict=True):
    recent = rows[None, -HISTORY:]
    found = (vectors @ retriever.queries(recent)[0, -1]).index_fill(0, rows, -torch.inf).topk(CANDIDATES).indices
    scores = ranker(recent.expand(CANDIDATES, -1), found, genres[found], ratings[found])
    popular = ratings.index_fill(0, rows, -1).argsort(descending=True, stable=True)
    best = {"popular": popular, "retrieved": found, "ranked": found[scores.argsort(descending=True)]}
    best = {name: "|".join(ids[row] for row in order[:10]) for name, order in best.items()}
    users.append({"userId": user, "history": "|".join(history), "held_out": held_out[user], **best})

OUT.mkdir(exist_ok=True)
write("films.csv", films)
write("users.csv", users)
(OUT / "films.txt").write_text("\n".join(ids), encoding="utf-8")
(OUT / "genres.txt").write_text("\n".join(names), encoding="utf-8")
history, film = windows[:4, :-1], windows[:4, -1]  # an example batch
cpu_tbe.torch.convert(retriever, OUT / "retriever/1", (history, film, genres[film]), config="model.toml")
cpu_tbe.torch.convert(ranker, OUT / "ranker/1", (history, film, genres[film], ratings[film]), config="model.toml")
print(f"trained on {counts.total():,} ratings of {len(users):,} users and {len(films):,} films; wrote {OUT}")
