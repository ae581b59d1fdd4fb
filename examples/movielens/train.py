"""Train two towers on MovieLens: python train.py MOVIES_CSV RATINGS_CSV. Writes to the folder `out`."""

import csv
import random
import sys
from pathlib import Path

import torch
from data import read_films, read_histories
from torch import nn

DIM, STEPS, USERS_PER_STEP, SHARPNESS = 32, 200, 64, 12


def pool(table, bags):
    offsets = torch.tensor([0, *map(len, bags[:-1])]).cumsum(0)
    return table(torch.tensor([row for bag in bags for row in bag], dtype=torch.int64), offsets)


class TwoTowers(nn.Module):
    def __init__(self, genres_of_films, genre_count):
        super().__init__()
        self.genres_of_films = genres_of_films
        self.movies = nn.EmbeddingBag(len(genres_of_films), DIM, mode="mean")
        self.genres = nn.EmbeddingBag(genre_count, DIM, mode="mean")
        self.user_tower = nn.Sequential(nn.Linear(DIM, 64), nn.ReLU(), nn.Linear(64, DIM))
        self.film_tower = nn.Sequential(nn.Linear(2 * DIM, DIM))
        for table in (self.movies, self.genres):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, histories):
        """The cosine of each user with every film."""
        users = self.user_tower(pool(self.movies, histories))
        films = self.film_tower(torch.cat([self.movies.weight, pool(self.genres, self.genres_of_films)], 1))
        return nn.functional.normalize(users) @ nn.functional.normalize(films).T


torch.manual_seed(0)
random.seed(0)
films, histories = read_films(sys.argv[1]), list(read_histories(sys.argv[2]).values())
genres = sorted({genre for film in films for genre in film["genres"].split("|")})
row_of = {film["movieId"]: row for row, film in enumerate(films)}
watched = [[row_of[movie] for movie in history] for history in histories]
model = TwoTowers([[genres.index(genre) for genre in film["genres"].split("|")] for film in films], len(genres))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for _ in range(STEPS):  # from half of a user's films, predict some of the others
    shuffled = [random.sample(seen, len(seen)) for seen in random.choices(watched, k=USERS_PER_STEP)]
    odds = (SHARPNESS * model([seen[: len(seen) // 2] for seen in shuffled])).log_softmax(1)
    loss = -odds.gather(1, torch.tensor([random.choices(seen[len(seen) // 2 :], k=10) for seen in shuffled])).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

(out := Path("out")).mkdir(exist_ok=True)
torch.save(model.state_dict(), out / "model.pt")
(out / "movies.txt").write_text("\n".join(row_of), encoding="utf-8")
(out / "genres.txt").write_text("\n".join(genres), encoding="utf-8")
with (out / "check.csv").open("w", newline="", encoding="utf-8") as file:  # PyTorch's own scores, for --verify
    writer = csv.writer(file)
    writer.writerow(["history", "movieId", "genres", "score"])
    for history, scores in zip(histories[:1000], model(watched[:1000]).detach(), strict=True):
        film = random.choice(films)
        writer.writerow(["|".join(history), film["movieId"], film["genres"], scores[row_of[film["movieId"]]].item()])
print(f"{len(histories):,} users, {len(films):,} films, longest history {max(map(len, histories)):,}; wrote {out}")
