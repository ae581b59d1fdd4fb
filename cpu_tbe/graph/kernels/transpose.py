"""Turning rows of 4-byte values into columns: to put rows in lanes, and keys across a product's vectors."""

from dataclasses import dataclass

from cpu_tbe.codegen.vectors import I64, Emitter, Value
from cpu_tbe.graph.kernels.base import FLOAT, LANES, loop_arguments, outer_loops, read_arguments, transposed


@dataclass(frozen=True)
class Transpose:
    """Each band of 16 rows becomes one vector for each column. The last row fills the lanes that are left."""

    depth: int

    def arguments(self) -> list[str]:
        return ["rows", "columns", "row", "column", "band", *loop_arguments(self.depth, ["x", "out"])]

    def emit(self, e: Emitter, table: Value, frame: Value) -> None:
        b, given = e.ir, read_arguments(e, self, table, frame)
        last, columns = e.offset(given["rows"], -1), given["columns"]
        with (
            outer_loops(e, given, self.depth, {"x": given["x"], "out": given["out"]}) as at,
            e.loop(0, given["rows"], LANES) as first,
        ):
            rows = [e.offset(at["x"], e.minimum(e.offset(first, lane), last), given["row"]) for lane in range(LANES)]
            out = e.offset(at["out"], b.udiv(first, I64(LANES)), given["band"])
            with e.loop(0, columns, 4) as column:
                vectors = list(transposed(e, [e.offset(row, column, FLOAT) for row in rows]))
                for step in reversed(range(4)):  # what lies past the last column is overwritten by it
                    place = e.minimum(e.offset(column, step), e.offset(columns, -1))
                    e.store(e.offset(out, place, given["column"]), vectors[step])
