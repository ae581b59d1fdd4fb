"""A keyed table as a Python dict, to check the native one against, and seeded updates for both."""

import copy
import itertools

import numpy as np

import cpu_tbe

DIM = 2


class Full(Exception):
    pass


class DictTable:
    """`held` maps each key to its row and its value, least recently written first."""

    def __init__(self, keys, values, capacity, evict=None, reserved=()):
        self.held = {key: (row, values[row]) for row, key in enumerate(keys) if key is not None}
        self.capacity, self.evict, self.reserved, self.evicted = capacity, evict, set(reserved), 0

    def after(self, keys, values, delete=()):
        table = copy.copy(self)
        table.held = held = {key: found for key, found in self.held.items() if key not in delete}
        written = {}
        for key, value in zip(keys, values, strict=True):
            written.pop(key, None)
            written[key] = value
        taken = self.reserved | {row for row, _ in held.values()}
        free = (row for row in range(self.capacity) if row not in taken)
        oldest = [key for key, (row, _) in held.items() if key not in written and row not in self.reserved]
        rows = itertools.chain(free, (table._evict(key) for key in (oldest if self.evict else ())))
        for key, value in written.items():
            if (row := held.pop(key)[0] if key in held else next(rows, None)) is None:
                raise Full
            held[key] = row, value
        return table

    def _evict(self, key):
        self.evicted += 1
        return self.held.pop(key)[0]

    @property
    def values(self):
        return {key: value for key, (_, value) in self.held.items()}

    @property
    def rows(self):
        return {key: row for key, (row, _) in self.held.items()}


def key_maker(key_type):
    """From a number to a key. Integers span all of int64, and texts have many lengths and long shared parts."""
    if key_type == "int64":
        return lambda n: [-1, 0, -(2**63), 2**63 - 1][n] if n < 4 else (n * 0x9E3779B97F4A7C15) % 2**64 - 2**63
    return lambda n: "é" * (n % 3) + "k" * [0, 1, 5, 6, 13, 14, 30, 1000][n % 8] + str(n) + "/tail" * (n % 5 == 0)


def rows_of(values):
    return np.repeat(np.array(values, np.float32).reshape(-1, 1), DIM, axis=1)


def by_key(keys, values, delete=()):
    return {"keys": keys, "rows": rows_of(values), "delete": list(delete)}


def keyed_table(keys, values=None, name="t", format="fp32", **settings):
    values = range(1, len(keys) + 1) if values is None else values
    return cpu_tbe.Table.from_float(name, rows_of(list(values)), format, keys=keys, **settings)


def random_update(rng, make_key, pool, most, spared=()):
    """Keys with repeats, their values, and other keys to delete, some of which are absent."""
    keys = [make_key(rng.randrange(pool)) for _ in range(rng.randint(0, most))]
    delete = {make_key(rng.randrange(pool)) for _ in range(rng.choice([0, 0, 1, most]))} - {*keys, *spared}
    return keys, [rng.randrange(1, 1 << 20) for _ in keys], sorted(delete)


def contents(table):
    """{key: value}, read from the table's rows."""
    return {key: value for key, value in zip(table.keys(), table.to_float()[:, 0], strict=True) if key is not None}


def eviction_order(table):
    stored = table.key_map.stored()
    return stored.keys.take(np.argsort(stored.ranks[stored.rows])).tolist()
