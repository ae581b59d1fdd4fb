"""How often each user's held-out film is among their ten recommendations: python evaluate.py"""

import csv
import math
from statistics import mean

import cpu_tbe

with open("out/users.csv", newline="", encoding="utf-8") as file:
    users = list(csv.DictReader(file))
films = cpu_tbe.Recommender.load("films.toml")


def recommended(rank):
    return [films.recommend({"history": user["history"]}, exclude_columns=["history"], rank=rank).ids for user in users]


def saved(column):
    return [list(map(int, user[column].split("|"))) for user in users]


def report(name, lists, reference=None):
    pairs = zip((int(user["held_out"]) for user in users), lists, strict=True)
    places = [best.index(film) + 1 if film in best else 0 for film, best in pairs]
    recall, ndcg = mean(map(bool, places)), mean(1 / math.log2(place + 1) if place else 0 for place in places)
    shared = reference and mean(len({*a} & {*b}) / 10 for a, b in zip(lists, reference, strict=True))
    print(f"{name:28}{recall:9.3f}{ndcg:9.3f}" + (f"{shared:17.1%}" if reference else ""))


print(f"{'':28}recall@10  NDCG@10  PyTorch's films")
report("most popular", saved("popular"))
for name, column, rank in (("retrieval", "retrieved", False), ("with ranking", "ranked", True)):
    report(f"{name}, PyTorch", saved(column))
    report(f"{name}, cpu-tbe", recommended(rank), saved(column))
