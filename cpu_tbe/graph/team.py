"""Threads that share the steps of one routine, for work that cannot be divided by rows.

One thread leads: it follows the routine, and posts pieces of each large step on a **board**. The others watch their
own places on it. The leader takes back any piece that has not been started, so it never waits for a thread to wake.
A kernel computes each value the same way in any piece, so the bits do not depend on the number of threads.
"""

import numpy as np

from cpu_tbe.codegen.intrinsics import (
    address,
    call,
    compare_exchange,
    load_acquire,
    load_int64,
    store_int64,
    store_release,
    yield_thread,
)
from cpu_tbe.codegen.jit import native
from cpu_tbe.graph.kernels.base import SLOT_BITS
from cpu_tbe.system.arrays import Ints

MOST_ARGUMENTS = 240  # of a step that can be divided
# A split has the number of a step's arguments, which of them counts its work, the multiple that a piece must be of, and
# the least that is worth a piece. Then each move is an argument, its stride, and a factor for that. All are encoded
# as arguments are.
_ARGUMENTS, _COUNT, _GRAIN, _LEAST, _MOVES, _FIRST_MOVE = range(6)
# A board starts with the number of threads, and a table that names each slot of a frame in turn. Each thread's place
# has its state, its kernel, and its arguments as such a frame.
_THREADS, _TABLE = 0, 8
_STATE, _KERNEL, _VALUES, _PLACE = 0, 8, 64, 2048
_IDLE, _POSTED, _TAKEN, _DISMISSED = range(4)
_LOOKS_BEFORE_YIELDING = 20_000


@native()
def new_board(threads: int) -> Ints:
    board = np.zeros((threads + 1) * _PLACE // 8, np.int64)
    board[_THREADS] = threads
    for slot in range(MOST_ARGUMENTS):
        board[_TABLE // 8 + slot] = slot
    return board


@native(inline=True)
def _wait_while(place: int, state: int) -> int:
    looks, found = 0, load_acquire(place + _STATE)
    while found == state:
        if looks > _LOOKS_BEFORE_YIELDING:  # the other thread may need this core
            yield_thread()
        looks, found = looks + 1, load_acquire(place + _STATE)
    return int(found)


@native(inline=True)
def _try_piece(board: int, place: int) -> None:
    if compare_exchange(place + _STATE, _POSTED, _TAKEN):
        call(load_int64(place + _KERNEL), (board + _TABLE, place + _VALUES))
        store_release(place + _STATE, _IDLE)


@native(borrows=True)
def follow_leader(board: Ints, thread: int) -> None:
    place = address(board) + (thread + 1) * _PLACE
    while _wait_while(place, _IDLE) != _DISMISSED:
        _try_piece(address(board), place)
        _wait_while(place, _TAKEN)


@native(borrows=True)
def dismiss(board: Ints) -> None:
    for thread in range(board[_THREADS]):
        store_release(address(board) + (thread + 1) * _PLACE + _STATE, _DISMISSED)


@native(inline=True, borrows=True)
def operand_value(frame: Ints, operand: int) -> int:
    return int(frame[operand & (1 << SLOT_BITS) - 1] + (operand >> SLOT_BITS))


@native(inline=True, borrows=True)
def _argument(arguments: int, number: int, frame: Ints) -> int:
    return operand_value(frame, load_int64(arguments + 8 * number))


@native(borrows=True)
def call_together(board: int, kernel: int, arguments: int, split: int, frame: Ints) -> None:
    counted, grain = _argument(split, _COUNT, frame), _argument(split, _GRAIN, frame)
    count = stop = _argument(arguments, counted, frame)
    pieces = min(load_int64(board + _THREADS), count // _argument(split, _LEAST, frame))
    if pieces < 2:
        call(kernel, (arguments, address(frame)))
        return
    for piece in range(pieces - 1, -1, -1):
        place, grains = board + (piece + 1) * _PLACE, (count * piece // pieces + grain // 2) // grain
        for number in range(_argument(split, _ARGUMENTS, frame)):
            store_int64(place + _VALUES + 8 * number, _argument(arguments, number, frame))
        store_int64(place + _VALUES + 8 * counted, stop - grains * grain)
        for move in range(_FIRST_MOVE, _FIRST_MOVE + 3 * _argument(split, _MOVES, frame), 3):
            moved = place + _VALUES + 8 * _argument(split, move, frame)
            step = _argument(split, move + 1, frame) * _argument(split, move + 2, frame)
            store_int64(moved, load_int64(moved) + grains * step)
        store_int64(place + _KERNEL, kernel)
        store_release(place + _STATE, _POSTED)
        stop = grains * grain
    for piece in range(pieces):
        _try_piece(board, board + (piece + 1) * _PLACE)
    for piece in range(pieces):
        _wait_while(board + (piece + 1) * _PLACE, _TAKEN)
