"""The passes. Each takes the values of the outputs and gives others that are equal to them but cost less."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from cpu_tbe.graph.definition import Graph
from cpu_tbe.graph.ir.sizes import Size, Symbol
from cpu_tbe.graph.ir.values import Value
from cpu_tbe.graph.passes.bags import sum_rows_as_fetched
from cpu_tbe.graph.passes.fuse import fuse
from cpu_tbe.graph.passes.layers import choose_formats, fold_into_layers
from cpu_tbe.graph.passes.layout import lay_out
from cpu_tbe.graph.passes.missing import follow_missing
from cpu_tbe.graph.passes.need import keep_needed
from cpu_tbe.graph.passes.outweigh import check_that_masks_outweigh
from cpu_tbe.graph.passes.pairs import skip_unpicked_pairs
from cpu_tbe.graph.passes.precise import make_thresholds_precise
from cpu_tbe.graph.passes.reciprocal import multiply_by_reciprocals
from cpu_tbe.graph.passes.reorder import reorder
from cpu_tbe.graph.passes.share import share
from cpu_tbe.graph.passes.softmax import expand_softmax
from cpu_tbe.graph.passes.tile import tile

Pass: TypeAlias = Callable[[Sequence[Value]], list[Value]]


def for_every_request(graph: Graph, no_row: Collection[str]) -> dict[str, Pass]:
    """`no_row` has the features whose -1 stands for a missing value."""
    return {
        "missing": partial(follow_missing, no_row=no_row),
        "precise": make_thresholds_precise,
        "reciprocal": multiply_by_reciprocals,
        "layers": fold_into_layers,
        "formats": partial(choose_formats, graph=graph),
        "bags": sum_rows_as_fetched,
        "pairs": skip_unpicked_pairs,
    }


def for_some_outputs(plain: bool) -> dict[str, Pass]:
    """The fast plan assumes that masks hide their keys and leave each query some, and checks that.

    The `plain` one is for other rows.
    """
    return {
        "outweigh": partial(check_that_masks_outweigh, masks=not plain),
        "softmax": partial(expand_softmax, masks=not plain),
    }


def for_one_kind(
    graph: Graph, shared: Collection[str | int], lengths: Mapping[Symbol, Size], plain: bool
) -> dict[str, Pass]:
    """`shared` has the features and dense columns in `context`, and `lengths` the symbols that they change."""
    return {
        "share": partial(share, shared=shared, lengths=lengths, keep_order=graph.keep_order),
        "need": partial(keep_needed, trims=not plain),
        "reorder": reorder,
        "tile": partial(tile, trims=not plain),
        "fuse": fuse,
        "layout": lay_out,
    }


def run_passes(passes: Mapping[str, Pass], roots: Sequence[Value]) -> Iterator[tuple[str, list[Value]]]:
    """The graph after each."""
    for name, each in passes.items():
        yield name, (roots := each(roots))
