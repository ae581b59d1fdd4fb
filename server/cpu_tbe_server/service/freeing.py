"""Freeing a large request's objects a piece at a time. Python frees a list with all that it holds under the GIL."""

import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

from cpu_tbe.errors import Error

T = TypeVar("T")
_thread = threading.local()


def free_later(piece: T) -> T:
    """Within `freeing_in_pieces`, keep it until the end, by when whatever else held its members has let go."""
    if (pieces := getattr(_thread, "pieces", None)) is not None:
        pieces.append(piece)
    return piece


def freeing_in_pieces(step: Callable[[], T]) -> T:
    pieces: list[object] = []
    _thread.pieces = pieces
    try:
        return step()
    except Error as error:
        error.__context__ = None
        traceback.clear_frames(error.__traceback__)  # they hold the objects too
        raise
    finally:
        _thread.pieces = None
        while pieces:
            pieces.pop()
