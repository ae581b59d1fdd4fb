"""The one native call that runs a program on a batch.

Rows go through in chunks of a few megabytes. Each row has a **record**, which holds its inputs, the ids that it
computes, and the rows of tables that are fetched for it; the context has one too. For each **stage**, the context's
routine runs, then the rows', and then one lookup fetches all that the next stage reads. A **run** is rows of a chunk
that have the same lengths, and so share a frame.

Threads share each step of a chunk; or, if there are enough rows, each takes chunks of its own from start to end.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from cpu_tbe.codegen.clock import monotonic_nanoseconds
from cpu_tbe.codegen.intrinsics import (
    address,
    bits_double,
    call,
    copy_bytes,
    fetch_add,
    load_acquire,
    load_float,
    load_int64,
    store_int32,
    store_release,
)
from cpu_tbe.codegen.jit import native, readonly, writable
from cpu_tbe.codegen.parallel import on_threads
from cpu_tbe.graph.ir.lookups import NO_ROW
from cpu_tbe.graph.kernels.base import FAULT_BYTES, FLOAT, LANES, LINE
from cpu_tbe.graph.team import call_together, dismiss, follow_leader, new_board, operand_value
from cpu_tbe.kernels.driver import BAGS, BAGS_PER_SEGMENT, FEATURE, OUT_AT, OUT_BYTES, OUT_STRIDE, call_pool_bags
from cpu_tbe.kernels.resolve import ID_LIMIT, PADDING
from cpu_tbe.kernels.sequence import TORN, end_read
from cpu_tbe.kernels.threads import NANOSECONDS_PER_WORKER, Threaded
from cpu_tbe.system.arrays import Array, Bytes, Floats, Ints

# The first slots of a frame. The runtime sets those up to JOB, the weights have one, and the setup sets the rest.
SLOT_NAMES = (
    "zero", "scratch", "shared", "record", "context", "faults", "row", "count", "groups", "out", "rows", "job",
    "weights", "record_bytes", "context_bytes", "lone_bytes", "block_bytes", "shared_bytes", "board",
)  # fmt: skip
ZERO, SCRATCH, SHARED, RECORD, CONTEXT, FAULTS, ROW, COUNT, GROUPS, OUT, ROWS, JOB, SMALL_WEIGHTS = range(13)
RECORD_BYTES, CONTEXT_BYTES, LONE_BYTES, BLOCK_BYTES, SHARED_BYTES, BOARD, LENGTHS = range(13, 20)
# An instruction is one of these, a slot to set or a distance to jump, and three operands. A call's are its
# kernel, its arguments, and how far after those its split lies, if threads can divide it.
CALL, MULTIPLY_ADD, MIN, MAX, DIVIDE, MEASURE, SKIP_UNLESS_LESS, STOP = range(8)
# A program's settings. Then each stage has the starts of its routines: the context's, a row's and a block's.
SETUP, LENGTH_COUNT, BLOCK_ROWS, MOST_BLOCK_BYTES, FETCH_CALLBACK, POOL_BAGS, STAGES = range(7)
# An input is a DENSE column, or a feature whose first bag is FIRST + FIRST_PER_ROW * rows. It has SIZE values; or
# that many for each step of a LENGTH, from LOW to HIGH. It goes to AT in its record, as ELEMENT bytes each, or 0.
IS_SHARED, PROBLEM, AT, SIZE, DENSE, FIRST, FIRST_PER_ROW, LENGTH, LOW, HIGH, ELEMENT, COLUMNS = range(12)
# A fetch has the first four too. Its SIZE bags of BAG ids each start at IDS in an INPUT's values, or in its record.
STAGE, TBE_FEATURE, INPUT, IDS, BAG, SKIPS, IS_POOLED = range(4, 11)
_FIRST_ROW, _ROW_COUNT, _RECORDS = range(3)  # of a run
_NEXT_ROW, _FAILURE, _FETCHING = range(3)  # of a request's progress; the last is in nanoseconds

NATIVE, WATCHED, IN_PYTHON = range(3)  # how lookups are made; the second are native, and then shown to the tuner
HAS_FAULTS, NOT_FINITE = 1, 2  # flags
GAVE_UP = TORN - 1  # in place of a revision: a lookup was refused, or Python failed
MOST_LONE_ROWS = 3  # more than these cost less as a block, spare lanes and all
_CHUNK_BYTES, _MOST_RUNS, _SLACK = 4 << 20, 64, 4 * LINE
_NANOSECONDS_PER_ID = 10
_SHARES_PER_WORKER = 8  # enough for a worker that wakes late to be covered by the others


class _Job(NamedTuple):
    code: Ints
    settings: Ints
    inputs: Ints
    fetches: Ints
    ids: Ints
    offsets: Ints
    weights: Floats
    dense: Floats
    faults: Ints  # a line for each row, and then one for the context
    frames: Ints  # one for each run
    runs: Ints


class _Request(NamedTuple):
    plan: Ints
    out: int
    counters: int  # of the sequence lock
    sequence: int
    python_job: int
    lookups: int
    progress: Ints  # that threads share


@native(borrows=True)
def _follow(code: Ints, at: int, frame: Ints) -> None:
    while code[at, 0] != STOP:
        opcode, target = code[at, 0], code[at, 1]
        if opcode == CALL:
            if frame[BOARD] and code[at, 4]:
                call_together(frame[BOARD], code[at, 2], code[at, 3], code[at, 3] + code[at, 4], frame)
            else:
                call(code[at, 2], (code[at, 3], address(frame)))
            if frame[COUNT] == 1 and load_int64(frame[FAULTS]):
                return
        else:
            x, y = operand_value(frame, code[at, 2]), operand_value(frame, code[at, 3])
            if opcode == MULTIPLY_ADD:
                frame[target] = x * y + operand_value(frame, code[at, 4])
            elif opcode == SKIP_UNLESS_LESS:
                at += 0 if x < y else target - 1
            elif opcode == MEASURE:
                frame[target] = max(0, min(load_int64(x), y))
            else:
                frame[target] = min(x, y) if opcode == MIN else max(x, y) if opcode == MAX else x // max(y, 1)
        at += 1


@native(inline=True, borrows=True)
def _bag(job: _Job, input: int, row: int) -> int:
    first = job.inputs[input, FIRST] + job.inputs[input, FIRST_PER_ROW] * len(job.dense)
    return int(first if job.inputs[input, IS_SHARED] else first + row)


@native(inline=True, borrows=True)
def _refuse(job: _Job, row: int, problem: int, value: int) -> None:
    if not job.faults[row, 0]:
        job.faults[row, 0], job.faults[row, 1] = problem, value


@native(borrows=True)
def _measure(job: _Job, lengths: Ints) -> None:
    """Each row's lengths. The context's inputs come first, and so decide them."""
    rows, offsets = len(job.dense), job.offsets
    for at in range(len(job.inputs)):
        size, length, shared = job.inputs[at, SIZE], job.inputs[at, LENGTH], job.inputs[at, IS_SHARED]
        first = _bag(job, at, 0)
        for row in range(0 if not size or job.inputs[at, DENSE] >= 0 else 1 if shared else rows):
            count = offsets[np.uint64(first + row + 1)] - offsets[np.uint64(first + row)]
            if length < 0:
                is_right = count == size
            else:
                steps = lengths[row, length] or count // size
                is_right = count == steps * size and job.inputs[at, LOW] <= steps <= job.inputs[at, HIGH]
                for own in range(row, rows if shared else row + 1):
                    lengths[own, length] = steps
            if not is_right:
                _refuse(job, rows if shared else row, job.inputs[at, PROBLEM], count)


@native(borrows=True)
def _plan_runs(job: _Job, initial: Ints, lengths: Ints, row: int, rows: int, workers: int) -> tuple[int, int, int]:
    """Of the next chunk before `rows`: its number of runs, the bytes of its records, and the row after it."""
    count = size = taken = 0
    least = workers * max(1, job.settings[BLOCK_ROWS])
    while row < rows and count < len(job.runs) and (size < _CHUNK_BYTES or taken < workers):
        if job.faults[row, 0]:
            row += 1
            continue
        frame = job.frames[count]
        copy_bytes(address(frame), address(initial), 8 * len(frame))
        for at in range(lengths.shape[1]):
            frame[LENGTHS + at] = lengths[row, at]
        _follow(job.code, job.settings[SETUP], frame)
        room = max(0, _CHUNK_BYTES - size) // max(1, frame[RECORD_BYTES])
        most = max(room // least * least, least if frame[BLOCK_BYTES] <= job.settings[MOST_BLOCK_BYTES] else workers)
        stop = row + 1
        while stop < min(rows, row + most) and not job.faults[stop, 0]:
            is_same = True
            for at in range(lengths.shape[1]):
                is_same &= lengths[stop, at] == lengths[row, at]
            if not is_same:
                break
            stop += 1
        job.runs[count, _FIRST_ROW], job.runs[count, _ROW_COUNT], job.runs[count, _RECORDS] = row, stop - row, size
        size, taken = size + (stop - row) * frame[RECORD_BYTES], taken + stop - row
        count, is_full, row = count + 1, stop - row == most, stop
        if is_full:
            break
    return count, size, row


@native(inline=True, borrows=True)
def _share(job: _Job, table: Ints, at: int, run: int, with_context: bool) -> tuple[int, int, int, int]:
    """Of an input or a fetch in a run: its first row, how many it has, the first's record, and the step to the next."""
    frame = job.frames[run]
    if table[at, IS_SHARED]:
        return len(job.dense), int(with_context and not run), frame[CONTEXT], 0
    return job.runs[run, _FIRST_ROW], job.runs[run, _ROW_COUNT], job.runs[run, _RECORDS], frame[RECORD_BYTES]


@native(borrows=True)
def _copy_inputs(job: _Job, runs: int, with_context: bool) -> None:
    for run in range(runs):
        for at in range(len(job.inputs)):
            element, column = job.inputs[at, ELEMENT], job.inputs[at, DENSE]
            if not element:
                continue
            first, rows, record, step = _share(job, job.inputs, at, run, with_context)
            to, bag = record + operand_value(job.frames[run], job.inputs[at, AT]), _bag(job, at, first)
            if column >= 0:
                width = FLOAT * job.dense.shape[1] if step else 0
                source = address(job.dense) + first * width + FLOAT * column
                for row in range(rows):
                    copy_bytes(to + row * step, source + row * width, FLOAT)
                continue
            for row in range(rows):
                start, stop = job.offsets[bag + row], job.offsets[bag + row + 1]
                if element == 8:
                    copy_bytes(to + row * step, address(job.ids) + 8 * start, 8 * (stop - start))
                for value in range(stop - start if element == FLOAT else 0):
                    store_int32(to + row * step + FLOAT * value, job.ids[start + value])


@native(borrows=True)
def _count_fetches(job: _Job, stage: int, runs: int, with_context: bool) -> tuple[int, int, int]:
    segments = bags = ids = 0
    for run in range(runs):
        for at in range(len(job.fetches)):
            first, rows, _, _ = _share(job, job.fetches, at, run, with_context)
            if job.fetches[at, STAGE] == stage and rows:
                size = operand_value(job.frames[run], job.fetches[at, SIZE])
                segments, bags = segments + min(size, rows), bags + size * rows
                if job.fetches[at, IS_POOLED]:
                    bag = _bag(job, job.fetches[at, INPUT], first)
                    ids += job.offsets[bag + rows] - job.offsets[bag]
                else:
                    ids += size * rows * operand_value(job.frames[run], job.fetches[at, BAG])
    return segments, bags, ids


@native(borrows=True)
def _list_fetches(
    job: _Job,
    plan: Ints,
    stage: int,
    runs: int,
    with_context: bool,
    segments: Ints,
    ids: Ints,
    ends: Ints,
    weights: Floats,
) -> None:
    """The driver's call. A segment is one position of all the rows, or all the positions of one row."""
    segment = bags = count = 0
    for run in range(runs):
        frame = job.frames[run]
        for at in range(len(job.fetches)):
            first, rows, record, step = _share(job, job.fetches, at, run, with_context)
            if job.fetches[at, STAGE] != stage or not rows:
                continue
            fetch = job.fetches[at]
            feature, size, bag = fetch[TBE_FEATURE], operand_value(frame, fetch[SIZE]), operand_value(frame, fetch[BAG])
            source, apart, width, limit = record, step, plan[feature, OUT_BYTES], plan[feature, ID_LIMIT]
            given = _bag(job, fetch[INPUT], first) if fetch[INPUT] >= 0 else 0
            if fetch[INPUT] >= 0:
                source, apart = (
                    address(job.ids) + 8 * job.offsets[given],
                    8 * (job.offsets[given + 1] - job.offsets[given]),
                )
            source, by_row, no_row = (
                source + operand_value(frame, fetch[IDS]),
                size > rows,
                PADDING if fetch[SKIPS] else NO_ROW,
            )
            for outer in range(min(size, rows)):
                segments[segment, FEATURE], segments[segment, BAGS] = feature, max(size, rows)
                segments[segment, OUT_AT] = (
                    record + operand_value(frame, fetch[AT]) + outer * (step if by_row else width)
                )
                segments[segment, OUT_STRIDE], segment = width if by_row else step, segment + 1
                if fetch[IS_POOLED]:
                    start, total = job.offsets[given], job.offsets[given + rows] - job.offsets[given]
                    copy_bytes(address(ids) + 8 * count, source, 8 * total)
                    if len(weights):
                        copy_bytes(
                            address(weights) + FLOAT * count, address(job.weights) + FLOAT * start, FLOAT * total
                        )
                    for row in range(rows):
                        ends[np.uint64(bags + row + 1)] = count + job.offsets[np.uint64(given + row + 1)] - start
                    bags, count = bags + rows, count + total
                    continue
                start, next_bag = (source + outer * apart, 8 * bag) if by_row else (source + 8 * outer * bag, apart)
                for inner in range(max(size, rows)):
                    for term in range(bag):
                        value = load_int64(start + inner * next_bag + 8 * term)
                        if not 0 <= value < limit:
                            if value != no_row:
                                _refuse(job, first + (outer if by_row else inner), fetch[PROBLEM], value)
                            value = PADDING
                        ids[np.uint64(count + term)] = value
                    bags, count = bags + 1, count + bag
                    ends[np.uint64(bags)] = count


@native()
def _fetch_in_python(
    job: _Job, plan: Ints, segments: Ints, ids: Ints, ends: Ints, weights: Floats, fills: bool
) -> bool:
    """Tables on SSD or in shards fill an array of their own. Otherwise, the tuner is only told of the call."""
    places, size = np.empty((len(segments), 2), np.int64), 0
    for at in range(len(segments)):
        places[at, 0], places[at, 1] = segments[at, OUT_AT], segments[at, OUT_STRIDE]
        segments[at, OUT_AT], segments[at, OUT_STRIDE] = size, plan[segments[at, FEATURE], OUT_BYTES]
        size += segments[at, BAGS] * segments[at, OUT_STRIDE]
    rows = np.empty(size * fills, np.uint8)
    arrays = address(segments), len(segments), address(ids), len(ids), address(ends), len(ends)
    arguments = job.frames[0, JOB], *arrays, address(weights), len(weights), address(rows) * fills, size
    if call(job.settings[FETCH_CALLBACK], arguments):
        return False
    for at in range(len(segments) * fills):
        width = segments[at, OUT_STRIDE]
        for bag in range(segments[at, BAGS]):
            copy_bytes(places[at, 0] + bag * places[at, 1], address(rows) + segments[at, OUT_AT] + bag * width, width)
    return len(rows) >= 0  # the mention keeps it alive


@native()
def _fetch(job: _Job, plan: Ints, stage: int, runs: int, with_context: bool, workers: int, lookups: int) -> bool:
    segment_count, bags, count = _count_fetches(job, stage, runs, with_context)
    if not bags:
        return True
    segments = np.empty((segment_count, 4), np.int64)
    ids, ends = np.empty(count, np.int64), np.empty(bags + 1, np.int64)
    weights, ends[0] = np.ones(count if len(job.weights) else 0, np.float32), 0
    _list_fetches(job, plan, stage, runs, with_context, segments, ids, ends, weights)
    if lookups != IN_PYTHON:
        base = job.frames[0, CONTEXT]
        for at in range(segment_count):
            segments[at, OUT_AT] -= base
        workers = max(1, min(workers, count * _NANOSECONDS_PER_ID // NANOSECONDS_PER_WORKER))
        arrays = ids.view(np.uint8), 8, ends.view(np.uint8), 8, weights
        if call_pool_bags(job.settings[POOL_BAGS], (workers, plan, segments, BAGS_PER_SEGMENT, *arrays, base, 0)):
            return False
    return lookups == NATIVE or _fetch_in_python(job, plan, segments, ids, ends, weights, lookups == IN_PYTHON)


@native(inline=True, borrows=True)
def _block_rows(job: _Job, run: int, workers: int) -> int:
    """How many of a run's rows go together: 1 if each runs alone."""
    rows, most = job.runs[run, _ROW_COUNT], job.settings[BLOCK_ROWS]
    if not most or rows <= MOST_LONE_ROWS or job.frames[run, BLOCK_BYTES] > job.settings[MOST_BLOCK_BYTES]:
        return 1
    blocks = -(-rows // (most * workers)) * workers
    return int(-(-rows // (blocks * LANES)) * LANES)


@native(borrows=True)
def _claim_rows(
    job: _Job, stage: int, runs: int, workers: int, cursor: Ints, frame: Ints, scratch: Bytes, board: int
) -> None:
    claimed, passed = fetch_add(address(cursor), 1), 0
    for run in range(runs):
        rows, size = job.runs[run, _ROW_COUNT], _block_rows(job, run, workers)
        copy_bytes(address(frame), address(job.frames[run]), 8 * job.frames.shape[1])
        frame[SCRATCH], frame[BOARD], done = address(scratch) + LINE - 1 & -LINE, board, 0
        while done < rows:
            left = rows - done
            count = 1 if left <= MOST_LONE_ROWS else min(size, left - (left % LANES) * (left % LANES <= MOST_LONE_ROWS))
            row = job.runs[run, _FIRST_ROW] + done
            if passed == claimed:
                frame[ROW], frame[COUNT], frame[GROUPS] = row, count, -(-count // LANES)
                frame[RECORD] = job.runs[run, _RECORDS] + done * frame[RECORD_BYTES]
                frame[FAULTS] = address(job.faults) + FAULT_BYTES * row
                _follow(job.code, job.settings[STAGES + 3 * stage + 1 + int(count > 1)], frame)
                claimed = fetch_add(address(cursor), 1)
            done, passed = done + count, passed + 1


@native(borrows=True)
def _work(job: _Job, stage: int, runs: int, cursors: Ints, frames: Ints, scratch: Bytes, board: Ints) -> None:
    """With a board, one thread leads the others through all of it. Without `runs`, it is the context's turn."""
    thread, at = fetch_add(address(cursors) + LINE, 1), address(board) if len(board) else 0
    if at and thread:
        follow_leader(board, thread)
        return
    if runs:
        _claim_rows(job, stage, runs, len(frames), cursors, frames[thread], scratch[thread], at)
    else:
        job.frames[0, BOARD] = at
        _follow(job.code, job.settings[STAGES + 3 * stage], job.frames[0])
    if at:
        dismiss(board)


@native()
def _run_routines(job: _Job, stage: int, runs: int, workers: int) -> None:
    """Threads take rows or blocks of their own, unless there are too few of those."""
    size = parts = 0
    for run in range(runs):
        rows = _block_rows(job, run, workers)
        size = max(size, job.frames[run, LONE_BYTES], job.frames[run, BLOCK_BYTES] if rows > 1 else 0)
        parts += -(-job.runs[run, _ROW_COUNT] // rows)
    is_team = workers > 1 and 2 * parts <= workers
    apart, board = 1 if is_team else workers, new_board(workers) if is_team else job.settings[:0].copy()
    frames = np.empty((apart, job.frames.shape[1] + LINE // 8), np.int64)
    scratch, cursors = np.empty((apart, size + _SLACK), np.uint8), np.zeros(LINE // 8 + 1, np.int64)
    on_threads(workers, _work, (job, stage, runs, cursors, frames, scratch, board))


@native(borrows=True)
def _flags(outputs: Ints, faults: Ints, out: Bytes) -> int:
    """Each output has its bytes for one row, and the size of its floats or 0."""
    rows, start, has_faults, is_finite = len(faults) - 1, address(out), False, True
    for row in range(rows + 1):
        has_faults |= faults[row, 0] != 0
    for at in range(len(outputs)):
        size = outputs[at, 0] * rows
        for value in range(size // FLOAT if outputs[at, 1] == FLOAT else 0):
            is_finite &= math.isfinite(load_float(start + FLOAT * value))
        for value in range(size // 8 if outputs[at, 1] == 8 else 0):
            is_finite &= math.isfinite(bits_double(load_int64(start + 8 * value)))
        start += size
    return HAS_FAULTS * has_faults + NOT_FINITE * (not is_finite)


@native()
def _run_chunk(
    job: _Job, request: _Request, runs: int, size: int, context: Bytes, of_context: int, workers: int
) -> int:
    """0, TORN or GAVE_UP. Without workers `of_context`, that is done already. No write can overtake the last stage."""
    records, with_context = np.empty(size + _SLACK, np.uint8), of_context > 0
    for run in range(runs):
        frame, rows = job.frames[run], len(job.dense)
        job.runs[run, _RECORDS] += address(records) + LINE - 1 & -LINE
        frame[SHARED] = address(context) + LINE - 1 & -LINE
        frame[CONTEXT], frame[FAULTS] = frame[SHARED] + frame[SHARED_BYTES], address(job.faults) + FAULT_BYTES * rows
        frame[COUNT], frame[OUT], frame[ROWS], frame[JOB] = 1, request.out, rows, request.python_job
    _copy_inputs(job, runs, with_context)
    for stage in range((len(job.settings) - STAGES) // 3):
        if end_read(request.counters, request.sequence) == TORN:
            return TORN
        if with_context and job.settings[STAGES + 3 * stage] >= 0:
            _run_routines(job, stage, 0, of_context)
        if job.faults[-1, 0]:
            break
        if job.settings[STAGES + 3 * stage + 1] >= 0:
            _run_routines(job, stage, runs, workers)
        start = monotonic_nanoseconds()
        if not _fetch(job, request.plan, stage, runs, with_context, workers, request.lookups):
            return GAVE_UP
        fetch_add(address(request.progress) + 8 * _FETCHING, monotonic_nanoseconds() - start)
    return min(0, len(records), len(context))  # the mention keeps them alive


@native()
def _claim_chunks(
    first: _Job, request: _Request, initial: Ints, lengths: Ints, context: Bytes, share: int, workers: int
) -> None:
    """Takes `share` rows at a time, until none is left or a chunk fails."""
    frames, runs = np.empty((len(first.runs), len(initial)), np.int64), np.empty((len(first.runs), 3), np.int64)
    job, progress, row, stop = _Job(*first[:-2], frames, runs), address(request.progress), 0, 0
    while not load_acquire(progress + 8 * _FAILURE):
        if row == stop:
            row = fetch_add(progress + 8 * _NEXT_ROW, share)
            stop = min(row + share, len(job.dense))
        if row >= stop:
            break
        count, size, row = _plan_runs(job, initial, lengths, row, stop, workers)
        failure = _run_chunk(job, request, count, size, context, 0, workers) if count else 0
        if failure:
            store_release(progress + 8 * _FAILURE, failure)


def join_tables(code: Ints, settings: Ints, inputs: Ints, fetches: Ints, outputs: Ints) -> Ints:
    """As one array, which is cheaper to pass. It starts with where each begins and its shape."""
    tables = code, settings[None], inputs, fetches, outputs
    starts = np.cumsum([3 * len(tables), *(table.size for table in tables[:-1])])
    header = [(start, *table.shape) for start, table in zip(starts, tables, strict=True)]
    return np.concatenate([np.ravel(header), *map(np.ravel, tables)])


@native(inline=True)
def _table(tables: Ints, number: int) -> Ints:
    start, rows, columns = tables[3 * number], tables[3 * number + 1], tables[3 * number + 2]
    return tables[start : start + rows * columns].reshape(rows, columns)


def _run(
    threads: int,
    context_workers: int,
    row_workers: int,
    tables: Ints,
    initial: Ints,
    ids: Ints,
    offsets: Ints,
    weights: Floats,
    dense: Floats,
    out: Bytes,
    plan: Ints,
    counters: int,
    sequence: int,
    python_job: int,
    lookups: int,
) -> tuple[int, int, int]:
    """(the revision, TORN or GAVE_UP; flags; the lookups' nanoseconds). `out` takes the outputs, then the faults."""
    code, settings, inputs, fetches = _table(tables, 0), _table(tables, 1)[0], _table(tables, 2), _table(tables, 3)
    of_context, workers = min(threads, context_workers), min(threads, row_workers)
    rows, symbols = len(dense), settings[LENGTH_COUNT]
    faults: Array = out[len(out) - FAULT_BYTES * (rows + 1) :].view(np.int64).reshape(rows + 1, 2)
    faults[:] = 0
    most, lengths = min(rows, _MOST_RUNS if symbols else 1), np.zeros((rows, symbols), np.int64)
    frames, runs = np.empty((most, len(initial)), np.int64), np.empty((most, 3), np.int64)
    job = _Job(code, settings, inputs, fetches, ids, offsets, weights, dense, faults, frames, runs)
    progress, apart, share = np.zeros(3, np.int64), 1, rows
    request = _Request(plan, address(out), counters, sequence, python_job, lookups, progress)
    _measure(job, lengths)
    revision, block = end_read(counters, sequence), max(1, settings[BLOCK_ROWS])
    count, size, row = _plan_runs(job, initial, lengths, 0, rows, workers)
    if count and revision >= 0 and not faults[rows, 0]:
        context = np.empty(frames[0, CONTEXT_BYTES] + frames[0, SHARED_BYTES] + _SLACK, np.uint8)
        if workers > 1 and rows >= 2 * workers * block and lookups != IN_PYTHON:  # the context goes first, with no row
            apart, share, workers = workers, -(-rows // (_SHARES_PER_WORKER * workers * block)) * block, 1
            count, size, row, runs[0, _ROW_COUNT] = 1, 0, 0, 0
        progress[_NEXT_ROW] = row
        progress[_FAILURE] = _run_chunk(job, request, count, size, context, of_context, workers)
        if row < rows and not faults[rows, 0]:
            on_threads(apart, _claim_chunks, (job, request, initial, lengths, context, share, workers))
    return progress[_FAILURE] or revision, _flags(_table(tables, 4), faults, out), progress[_FETCHING] // apart


_INTS = readonly("int64")
_BATCH = _INTS, _INTS, readonly("float32"), readonly("float32", 2)
run = Threaded(
    _run,
    numba.int64,
    numba.int64,
    _INTS,
    _INTS,
    *_BATCH,
    writable("uint8"),
    writable("int64", 2),
    *[numba.int64] * 4,
)
