"""Copies of a table that an exporter folded into other tensors, such as `emb.weight[10:].T`.

An update would reach only the table. So an exact copy is read from the table instead, and any other stops its updates.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cpu_tbe.system.arrays import Array
from cpu_tbe_quant.checkpoints.stored_tensor import StoredTensor
from cpu_tbe_quant.onnx_import.source import MADE_UP_NAME, NewNodes, Source, reads

_LEAST_DIM, _RUN = 3, 6  # a shorter row is parallel to others by chance, so a run down its column stands for it
_PROBES, _SPARE_ROWS, _MOST_SKIPPED = 3, 8, 2
_LARGEST_MADE = 1 << 29  # bytes of a table that is loaded to see whether it is a copy of another
_ROUNDING = {"float16": 2e-3, "bfloat16": 2e-2}  # relative; a millionth otherwise
_Side = tuple[str, bool]  # a tensor, and whether it is transposed


def _directions(matrix: Array) -> Array:
    if matrix.shape[1] < _LEAST_DIM:
        matrix = sliding_window_view(np.pad(matrix[:, 0], (0, _RUN - 1), constant_values=np.nan), _RUN)
    with np.errstate(all="ignore"):
        matrix = matrix.astype(np.float64)
        return np.asarray(matrix / np.sqrt(np.einsum("ij,ij->i", matrix, matrix))[:, None])


def _probes(side: Array) -> dict[int, Array]:
    """The directions of a few of its rows."""
    directions = _directions(side)
    telling = np.flatnonzero(np.isfinite(directions).all(axis=1) & (np.ptp(directions, axis=1) > 0))
    rows = telling[np.arange(1, _PROBES + 1) * len(telling) // (_PROBES + 1)] if len(telling) else ()
    return {int(row): directions[row].copy() for row in rows}


def _parallel_rows(table: StoredTensor, probes: Mapping[_Side, Mapping[int, Array]]) -> dict[_Side, set[int]]:
    """The matrices of which several rows are multiples of the table's, and the rows at which they may start."""
    if not (places := [(key, row) for key, rows in probes.items() for row in rows]):
        return {}
    wanted, gap = np.array([probes[key][row] for key, row in places]), _ROUNDING.get(table.dtype, 1e-6)
    # Close directions are close along any axis too, which rules out nearly all rows at little cost.
    axes = _directions(np.random.default_rng(0).standard_normal((2, wanted.shape[1])))
    marks, first, starts = np.sort(np.abs(axes @ wanted.T)), 0, dict[_Side, dict[int, set[int]]]()
    for directions in map(_directions, table.blocks()):
        near = np.arange(len(directions))
        for axis, sorted_marks in zip(axes, marks, strict=True):
            along = np.abs(np.einsum("ij,j->i", directions[near], axis))
            near = near[np.append(sorted_marks, np.inf)[sorted_marks.searchsorted(along - 2 * gap)] < along + 2 * gap]
        for at, probe in np.argwhere(np.abs(directions[near] @ wanted.T) >= 1 - gap**2 / 2).tolist():
            key, own = places[probe]
            starts.setdefault(key, {}).setdefault(own, set()).add(first + int(near[at]) - own)
        first += len(directions)
    return {key: set.intersection(*x.values()) for key, x in starts.items() if 2 * len(x) > len(probes[key])}


def _is_made_from(table: StoredTensor, side: Array) -> bool:
    """Whether its rows are a linear function of most of the table's: some of their columns, scaled or projected."""
    (count, dim), taken = table.shape, table.shape[1] + _SPARE_ROWS
    if not max(count // 2, taken) < len(side) <= count:
        return False
    rows = np.linspace(0, len(side) - 1, taken).astype(np.int64)
    wanted = side[rows].astype(np.float64)
    for first in {*range(min(_MOST_SKIPPED, count - len(side)) + 1), count - len(side)}:
        given = np.c_[table.rows(rows + first).reshape(taken, dim).astype(np.float64), np.ones(taken)]
        if np.isfinite(given).all() and np.isfinite(wanted).all():
            left = wanted - given @ np.linalg.lstsq(given, wanted)[0]
            if (left.std(axis=0) < 10 * _ROUNDING.get(table.dtype, 1e-6) * wanted.std(axis=0)).any():
                return True
    return False


def _sides(source: Source, tables: Collection[str]) -> Iterator[tuple[_Side, Array]]:
    """Each other matrix or vector of floats, as it is and transposed; and each table that an exporter made."""
    for name in dict.fromkeys(name for node in source.nodes for name in reads(node)):
        is_made = name in tables and MADE_UP_NAME.fullmatch(name) and source.tensors[name].nbytes <= _LARGEST_MADE
        values = source.array(name).squeeze() if (is_made or name not in tables) and source.is_float(name) else None
        if values is not None and values.ndim in (1, 2):
            yield from (((name, False), np.atleast_2d(values)), ((name, True), np.atleast_2d(values).T))


def without_copies(source: Source, tables: Collection[str]) -> tuple[Source, dict[str, str]]:
    """The source with its exact copies read from their tables; and the name of any other copy, by its table."""
    sides, nodes, replaced, copied = dict(_sides(source, tables)), NewNodes(source), set[str](), {}
    add, probes = nodes.add, functools.cache(lambda key: _probes(sides[key]))
    for tensor in filter(source.is_float, tables):
        table = source.tensors[tensor].as_matrix()
        others = {key: side for key, side in sides.items() if key[0] != tensor}
        parallel = _parallel_rows(
            table, {key: probes(key) for key, x in others.items() if x.shape[1] == table.shape[1]}
        )
        for (name, is_transposed), starts in parallel.items():
            side = sides[name, is_transposed]
            fitting = [first for first in sorted(starts) if 0 <= first <= table.shape[0] - len(side)]
            if fitting and name not in {*replaced, *tables} and source.dtype(name) == source.dtype(tensor):
                rows = np.arange(fitting[0], fitting[0] + len(side))
                if np.array_equal(table.rows(rows).reshape(side.shape), side) and source.opsets[""] >= 10:
                    part = add("Reshape", add("Slice", tensor, rows[:1], rows[-1:] + 1), side.shape)
                    part = add("Transpose", part) if is_transposed else part
                    replaced.add(add("Reshape", part, source.tensors[name].shape, output=name))
        for key, side in others.items():
            if key[0] not in replaced and (key in parallel or _is_made_from(table, side)):
                copied[tensor] = key[0]
    tensors = {name: x for name, x in source.tensors.items() if name not in replaced}
    return replace(source, nodes=nodes + source.nodes, tensors=tensors, parameters=source.parameters - replaced), copied
