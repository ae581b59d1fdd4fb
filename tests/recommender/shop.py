"""A small synthetic shop, and its right answers in pandas and float64 NumPy."""

import time

import numpy as np
import pandas as pd

import cpu_tbe
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import Head
from cpu_tbe.snapshot.config import DenseConfig, FeatureConfig, InputConfig

BRANDS = ["acme", "bolt", "core", "dune", "echo"]
CONFIG = """
[catalogue]
file = "items.parquet"
key = "sku"
[retrieve]
model = "towers"
count = 40
format = "fp32"
[rank]
model = "ranker"
"""


def weights(seed):
    rng = np.random.default_rng(seed)
    shapes = {"users": (20, 4), "genres": (30, 4), "brands": (5, 4), "query.0.weight": (6, 4), "item.0.weight": (6, 9)}
    shapes |= {"query.0.bias": (6,), "item.0.bias": (6,), "r_users": (20, 4), "r_tags": (50, 4)}
    shapes |= {"layers.0.weight": (1, 9), "layers.0.bias": (1,)}
    return {name: rng.standard_normal(shape, "f4") for name, shape in shapes.items()}


def towers(w, genres=30):
    features = {
        "user": FeatureConfig(table="users"),
        "genre": FeatureConfig(table="genres"),
        "brand": FeatureConfig(table="brands", ids="key", unknown="skip"),
    }
    settings = {"activation": "none", "normalize": False, "scale": 1.0}
    settings["query"] = {"inputs": ["user"], "relu_last": False}
    settings["item"] = {"inputs": ["genre", "brand", 0], "relu_last": False}
    tables = [
        cpu_tbe.Table.from_float("users", w["users"], "fp32"),
        cpu_tbe.Table.from_float("genres", w["genres"][:genres], "fp32"),
        cpu_tbe.Table.from_float("brands", w["brands"], "fp32", keys=BRANDS, capacity=10),
    ]
    head = Head("two_tower", {name: x for name, x in w.items() if name.startswith(("query.", "item."))}, settings)
    inputs = InputConfig(features=features, dense=DenseConfig(columns=["year"]))
    return cpu_tbe.Model(tables, Definition(inputs, head=head))


def ranker(w, tags=50):
    """The dot product of a user and of an item's tags and price."""
    features = {"user": FeatureConfig(table="users"), "tags": FeatureConfig(table="tags", separator="|")}
    settings = {"activation": "none", "normalize": False, "scale": 1.0}
    settings["query"] = {"inputs": ["user"], "relu_last": False}
    settings["item"] = {"inputs": ["tags", 0], "relu_last": False}
    tensors = {"item.0.weight": w["item.0.weight"][:4, :5].copy(), "item.0.bias": w["item.0.bias"][:4].copy()}
    tables = [cpu_tbe.Table.from_float(n, w[f"r_{n}"][:rows], "fp32") for n, rows in (("users", 20), ("tags", tags))]
    inputs = InputConfig(features=features, dense=DenseConfig(columns=["price"], missing=0.0))
    return cpu_tbe.Model(tables, Definition(inputs, head=Head("two_tower", tensors, settings)))


def items(count=300, seed=0, first=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "sku": [f"s{n}" for n in range(first, first + count)],
            "genre": rng.integers(30, size=count),
            "brand": rng.choice([*BRANDS, "flux"], count),
            "year": rng.normal(size=count),
            "tags": [rng.integers(50, size=n).tolist() for n in rng.integers(1, 4, size=count)],
            "price": np.where(rng.random(count) < 0.1, np.nan, rng.integers(100, 4000, size=count) / 100),
            "in_stock": rng.random(count) < 0.7,
            "added": pd.Timestamp("2026-01-01", tz="UTC") + pd.to_timedelta(rng.integers(9000, size=count), "h"),
        }
    )


def write(folder, frame=None, config=CONFIG):
    """Returns the TOML file."""
    w = weights(1)
    towers(w).save(folder / "towers" / "1")
    ranker(w).save(folder / "ranker" / "1")
    (items() if frame is None else frame).to_parquet(folder / "items.parquet")
    (folder / "shop.toml").write_text(config)
    return folder / "shop.toml"


def vectors(w, frame, brands=BRANDS):
    rows = dict(zip(brands, w["brands"], strict=True))
    of_brands = np.array([rows.get(brand, np.zeros(4)) for brand in frame.brand]).reshape(-1, 4)
    inputs = np.column_stack([w["genres"][frame.genre], of_brands, frame.year]).astype("f8")
    return inputs @ w["item.0.weight"].T + w["item.0.bias"]


def retrieved(w, frame, user, k, brands=BRANDS):
    query = w["query.0.weight"].astype("f8") @ w["users"][user] + w["query.0.bias"]
    return frame.assign(score=vectors(w, frame, brands) @ query).nlargest(k, "score")


def ranked(w, frame, user, k):
    tags = np.array([w["r_tags"][list(tags)].sum(0) for tags in frame.tags]).reshape(-1, 4)
    inputs = np.column_stack([tags, frame.price.fillna(0)]).astype("f8")
    scores = (inputs @ w["item.0.weight"][:4, :5].T + w["item.0.bias"][:4]) @ w["r_users"][user]
    return frame.assign(score=scores).nlargest(k, "score")


def recommended(w, frame, user, k, ranker_weights=None):
    return ranked(ranker_weights or w, retrieved(w, frame, user, max(k, 40)), user, k)


def assert_same(found, expected):
    assert found.ids == expected.sku.tolist()
    np.testing.assert_allclose(found.scores, expected.score, atol=1e-3)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
