"""A small synthetic two-tower model with its catalogue, and its right answers in float64 NumPy."""

import numpy as np

import cpu_tbe
from cpu_tbe.batch.indexing import IndexOptions, write_index
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig

_rng = np.random.default_rng(3)
USERS, GENRES = (_rng.standard_normal((rows, 4), "f4") for rows in (20, 30))
_SHAPES = {"query.0.weight": (6, 4), "query.0.bias": (6,), "item.0.weight": (6, 5), "item.0.bias": (6,)}
HEAD = {name: _rng.standard_normal(shape, "f4") for name, shape in _SHAPES.items()}
FILMS = {"film": list(range(1000, 1060)), "genre": [n % 30 for n in range(60)], "year": [n / 8 for n in range(60)]}


def model(genres=None, scale=1.0):
    genres = genres or cpu_tbe.Table.from_float("genres", GENRES, "fp32")
    features = {
        "user": FeatureConfig(table="users"),
        "genre": FeatureConfig(table="genres", ids="key" if genres.key_type else "row"),
    }
    settings = {"activation": "none", "normalize": False, "scale": scale}
    settings |= {
        "query": {"inputs": ["user"], "relu_last": False},
        "item": {"inputs": ["genre", 0], "relu_last": False},
    }
    tables = [cpu_tbe.Table.from_float("users", USERS, "fp32"), genres]
    inputs = InputConfig(features=features, dense=DenseConfig(columns=["year"]))
    return cpu_tbe.Model(tables, Definition(inputs, head=Head("two_tower", HEAD, settings)))


def csv_of(columns):
    return "".join(",".join(map(str, row)) + "\n" for row in [columns, *zip(*columns.values(), strict=True)])


def indexed(folder, target, films=FILMS, towers=None):
    """The model, with `films` in a table of that name."""
    (towers or model()).save(folder / "towers")
    (folder / "films.csv").write_text(csv_of(films))
    write_index(folder / "towers", str(folder / "films.csv"), target, IndexOptions("item", "film", "films", "fp32"))
    return target


def best(user, k, exclude=(), films=FILMS):
    """Keys and scores."""
    query = HEAD["query.0.weight"].astype("f8") @ USERS[user] + HEAD["query.0.bias"]
    items = np.column_stack([GENRES[films["genre"]], films["year"]]) @ HEAD["item.0.weight"].T + HEAD["item.0.bias"]
    scores = items @ query
    order = [row for row in np.argsort(-scores) if films["film"][row] not in exclude][:k]
    return [films["film"][row] for row in order], scores[order]


def assert_best(ids, scores, user, k, exclude=(), films=FILMS):
    expected = best(user, k, exclude, films)
    assert list(ids) == expected[0]
    np.testing.assert_allclose(scores, expected[1], atol=1e-4)
