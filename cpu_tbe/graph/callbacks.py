"""The two things for which the native runtime calls back into Python: other row stores, and onnxruntime."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cpu_tbe.embedding.plan import Plan
from cpu_tbe.errors import BadValue
from cpu_tbe.graph.ir.foreign import Foreign
from cpu_tbe.graph.ir.values import Value
from cpu_tbe.graph.kernels.base import FAULT_BYTES, SLOT_BITS
from cpu_tbe.graph.onnx_runtime import run_part, session_of
from cpu_tbe.graph.runtime import FAULTS, JOB
from cpu_tbe.graph.weights import Weights
from cpu_tbe.kernels.driver import BAGS_PER_SEGMENT
from cpu_tbe.system.arrays import Array


@dataclass
class Job:
    """One call of the runtime. An exception cannot pass through native code, so it waits here."""

    plan: Plan
    foreign: Sequence[Value]
    weights: Weights
    threads: int
    error: BaseException | None = None
    failures: list[str] = field(default_factory=list)  # onnxruntime's; a row's fault has its number in here


def _array(address: int, shape: Sequence[int], dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _fetch(job: Job, *words: int) -> int:
    segments, count, ids, id_count, offsets, ends, weights, weight_count, out, size = words
    try:
        arrays = _array(ids, [id_count], np.int64), _array(offsets, [ends], np.int64)
        call = _array(segments, [count, 4], np.int64), BAGS_PER_SEGMENT, *arrays
        if out:
            job.plan.run(*call, _array(weights, [weight_count], np.float32), _array(out, [1, size // 4], np.float32))
        else:  # it has been made already
            job.plan.tuner.notice(*call, size)
    except BaseException as error:
        job.error = error
    return job.error is not None


def _arguments(table: int, frame: int) -> Iterator[int]:
    while True:
        word, table = _word(table), table + 8
        yield _word(frame + 8 * (word & (1 << SLOT_BITS) - 1)) + (word >> SLOT_BITS)


def _run_foreign(job: Job, arguments: Iterator[int], faults: int) -> None:
    value, rows, problem = job.foreign[next(arguments)], next(arguments), next(arguments)
    assert isinstance(value.op, Foreign)
    part, arrays = value.op.part, []
    for dtype in (*(arg.dtype for arg in value.args), *(port.dtype for port in part.results)):
        address, is_apart, shape = next(arguments), next(arguments), [next(arguments) for _ in range(next(arguments))]
        arrays.append(_array(address, [rows if is_apart else 1, *shape], dtype))
    session, feeds = session_of(part, job.weights, job.threads), len(value.args)
    try:
        run_part(part, session, arrays[:feeds], arrays[feeds:])
    except BadValue:
        for row in range(rows):  # to find those at fault
            own = [x[row % len(x)][None] if x.ndim > 1 else x[row % len(x) :][:1] for x in arrays]
            try:
                run_part(part, session, own[:feeds], own[feeds:])
            except BadValue as error:
                if not (fault := _array(faults + FAULT_BYTES * row, [2], np.int64))[0]:
                    job.failures.append(str(error))
                    fault[:] = problem, job.failures.index(str(error))


def _foreign(table: int, frame: int) -> int:
    job: Job = ctypes.cast(_word(frame + 8 * JOB), ctypes.py_object).value
    try:
        if not job.error:
            _run_foreign(job, _arguments(table, frame), _word(frame + 8 * FAULTS))
    except BaseException as error:
        job.error = error
    return 0


_WORD = ctypes.c_int64
_FUNCTIONS = ctypes.CFUNCTYPE(_WORD, ctypes.py_object, *[_WORD] * 10)(_fetch), ctypes.CFUNCTYPE(*[_WORD] * 3)(_foreign)
FETCH_CALLBACK, FOREIGN_CALLBACK = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in _FUNCTIONS)
