"""Which loop of a step threads divide among themselves, if it is long enough for that."""

from collections.abc import Mapping, Sequence
from typing import cast

from cpu_tbe.graph.costs import PICOSECONDS_PER_PIECE
from cpu_tbe.graph.ir.sizes import Size
from cpu_tbe.graph.lowering.places import Argument, Split, usual
from cpu_tbe.graph.team import MOST_ARGUMENTS

_ENOUGH_GRAINS = 4


def _outer_loops(names: Sequence[str], values: Mapping[str, Argument]) -> list[Split]:
    levels = [name.removeprefix("count") for name in names if name.startswith("count ")]
    return [Split(f"count{x}", {name: (values[name + x], 1) for name in names if name + x in names}) for x in levels]


def split_of(
    names: Sequence[str], values: Mapping[str, Argument], picoseconds: int, own: Sequence[Split]
) -> list[Argument]:
    """A kernel's `own` loops are preferred to its outer ones, in their order. Empty if the step stays whole."""
    if picoseconds < 2 * PICOSECONDS_PER_PIECE or len(names) > MOST_ARGUMENTS:
        return []

    def count(split: Split) -> int:
        return usual(cast(Size, values[split.counted]))

    splits = [*own, *sorted(_outer_loops(names, values), key=count, reverse=True)]
    best = max(splits, key=lambda split: min(count(split) // split.grain, _ENOUGH_GRAINS), default=None)
    if best is None:
        return []
    least = max(best.grain, -(-count(best) * PICOSECONDS_PER_PIECE // picoseconds))
    moves = [(names.index(name), stride, factor) for name, (stride, factor) in best.moves.items()]
    return [len(names), names.index(best.counted), best.grain, least, len(moves), *(x for move in moves for x in move)]
