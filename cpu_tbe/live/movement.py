"""How far tables, rows and head weights moved between two snapshots."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from cpu_tbe.embedding.codec import row_blocks
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import shown
from cpu_tbe.kernels.hash_map import ABSENT
from cpu_tbe.system.arrays import Array, Ints

_LISTED = 5


class Move(NamedTuple):
    name: str
    distance: float  # Euclidean, from the old values to the new
    length: float  # of the old values


def furthest(moves: Iterable[Move]) -> list[Move]:
    return sorted((move for move in moves if move.distance), key=lambda move: -move.distance)[:_LISTED]


def _squares(old: Array, new: Array) -> Array:
    """Each row's squared distance, and its squared length before. The infinities of a mask count as zeros."""
    old, new = (np.where(np.isfinite(values), values, 0).astype(np.float64) for values in (old, new))
    return np.asarray(np.square([new - old, old]).sum(axis=2))


def weight_move(name: str, old: Array, new: Array) -> Move:
    return Move(name, *np.sqrt(_squares(old.reshape(1, -1), new.reshape(1, -1))).ravel().tolist())


def table_moves(old: Table, new: Table, ids: Ints, stored: Ints, keys: Keys | None) -> tuple[Move, list[Move]]:
    """Of the changed rows together, and of the furthest. `stored` has the new table's rows for `ids`, then `keys`."""
    earlier = np.concatenate([stored[: len(ids)], old.key_map.find(keys)]) if keys and old.key_map else stored
    known, total, moves = np.flatnonzero(earlier != ABSENT), np.zeros(2), list[Move]()  # a new key has not moved
    for places in (known[block] for block in row_blocks(len(known), new.dim)):
        sides = (old, earlier[places]), (new, stored[places])
        squares = _squares(*(side.codec.format.decode(side.store.read(side, rows), new.dim) for side, rows in sides))
        total += squares.sum(axis=1)
        for at in np.argsort(-squares[0], kind="stable")[:_LISTED]:
            place = places[at]
            row = f"key {shown(keys[place - len(ids)])}" if keys and place >= len(ids) else f"row {ids[place]}"
            moves.append(Move(f"{new.name}, {row}", *np.sqrt(squares[:, at]).tolist()))
    return Move(new.name, *np.sqrt(total).tolist()), furthest(moves)
