"""MovieLens's two CSV files."""

import csv
from collections import defaultdict


def read_films(path):
    """Each has a movieId, a title, and genres joined by |."""
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_histories(path):
    """{userId: the movieIds that they rated}"""
    histories = defaultdict(list)
    with open(path, newline="", encoding="utf-8-sig") as file:
        for rating in csv.DictReader(file):
            histories[rating["userId"]].append(rating["movieId"])
    return dict(histories)
