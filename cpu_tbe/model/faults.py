"""Words for why a program refused a row."""

from collections.abc import Mapping, Sequence

import numpy as np

from cpu_tbe.errors import BadId, BadValue, InvalidInput
from cpu_tbe.graph.ir.arithmetic import Check
from cpu_tbe.graph.ir.sizes import largest
from cpu_tbe.graph.lowering.code import BadRow, Given
from cpu_tbe.graph.tracing.trace import FIELD_PROBLEM, values_per_step
from cpu_tbe.inputs.batch import Batch, Fault
from cpu_tbe.model.heads.base import SCORE
from cpu_tbe.system.arrays import Array, Ints


def _values(batch: Batch, given: Given, row: int, numbers: Mapping[str, int]) -> Ints:
    offsets = batch.offsets_of(numbers[str(given.input.feature)])
    return batch.ids[offsets[0 if given.is_shared else row] : offsets[1 if given.is_shared else row + 1]]


def _wanted(
    batch: Batch, wrong: Given, count: int, row: int, given: Sequence[Given], numbers: Mapping[str, int]
) -> str:
    step, length = values_per_step(wrong.input), wrong.length
    if length is None:
        return "exactly one value" if step == 1 else f"exactly {step} values"
    if (first := next(other for other in given if other.length is length)) is not wrong:
        steps = len(_values(batch, first, row, numbers)) // values_per_step(first.input)
        return f"{steps * step}, to match {first.input.feature!r}"
    low, high = largest(length.low) * step, largest(length.high) * step
    if count > high:
        return f"at most {high:,}"
    return f"a multiple of {step}" if count >= low else "one or more" if low == 1 else f"at least {low}"


def fault_of(
    problem: object,
    value: int | str,
    batch: Batch,
    row: int,
    given: Sequence[Given],
    numbers: Mapping[str, int],
    table_rows: Mapping[str, int],
) -> Fault:
    """A `row` past the batch's last stands for its context."""
    columns: Sequence[str] = getattr(problem, "columns", ())
    own = [str(each.input.feature) for each in given if not each.is_shared]
    column, kind, text = (
        next((name for name in columns if name in own), columns[0] if columns else ""),
        BadId,
        str(value),
    )
    if isinstance(problem, Given):
        column, wanted = str(problem.input.feature), _wanted(batch, problem, int(value), row, given, numbers)
        return Fault(
            row, column, f"it has {value:,} values, and the model takes {wanted}", InvalidInput, row == batch.size
        )
    if isinstance(problem, BadRow):
        text = f"it leads to row {value} of table {problem.table!r}, outside [0, {table_rows[problem.table]})"
    elif isinstance(problem, Check) and problem.problem == FIELD_PROBLEM:
        source = next(each for each in given if each.input.feature == column)
        ids = _values(batch, source, row, numbers)
        found: Array = ids.astype(np.int32).view(np.float32) if source.input.kind == "float" else ids
        found = ids.view(np.float64) if source.input.kind == "double" else found
        limits = np.resize(source.input.limits, len(ids))
        position = int(np.argmax((limits > 0) & ~((found >= 0) & (found < limits))))
        text = f"the id at position {position} is outside [0, {limits[position]})"
    elif isinstance(problem, Check):
        others = [name for name in dict.fromkeys(columns) if name != column]
        text = problem.problem + (f" (with {', '.join(map(repr, others[:3]))})" if others else "")
    return Fault(row, column, text, kind if isinstance(problem, BadRow | Check) else BadValue, row == batch.size)


def describe_not_finite(name: str, value: Array) -> str:
    """Finite inputs and weights can still overflow on the way, or divide nothing by nothing."""
    if np.isnan(value).any():
        return (
            f"{name} is NaN: the model overflows {value.dtype} on this row, or has no result for it, as for a list of "
            "only padding"
        )
    return f"{name} overflows {value.dtype}"


def not_finite(embeddings: Mapping[str, Array], outputs: Mapping[str, Array]) -> BadValue | None:
    for named in (embeddings, outputs):
        bad = [(int(np.argwhere(~np.isfinite(x))[0, 0]), name) for name, x in named.items() if not np.isfinite(x).all()]
        if bad:
            row, name = min(bad)
            what = (
                "the pooled embedding" if named is embeddings else "the score" if name == SCORE else f"output {name!r}"
            )
            return BadValue(f"row {row}: {describe_not_finite(what, named[name][row])}")
    return None
