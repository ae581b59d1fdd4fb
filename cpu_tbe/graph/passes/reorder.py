"""With few queries, attention applies its layers to the queries and not to the keys and values."""

from collections.abc import Sequence

from cpu_tbe.graph.ir.values import Value


def reorder(roots: Sequence[Value]) -> list[Value]:
    return list(roots)
