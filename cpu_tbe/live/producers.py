"""Telling a retried update from a new one."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from cpu_tbe.errors import InvalidInput, shown
from cpu_tbe.live.errors import SequenceConflict

MAX_PRODUCERS = 65_536
REMEMBERED = 16_384  # of all producers' latest updates; each one's very last is remembered besides

SeenUpdate: TypeAlias = tuple[str, int, str]  # producer, sequence, hash of the content


def _json_bytes(producer: str) -> int:
    return 4 * len(producer) + 64


class Producers:
    def __init__(self, seen: Iterable[SeenUpdate] = ()) -> None:
        self._last: dict[str, tuple[int, str]] = {}
        self._earlier: OrderedDict[tuple[str, int], str] = OrderedDict()
        self.json_bytes = 0  # that `seen_updates` takes at most
        for update in seen:
            self.remember(*update)

    def remember(self, producer: str, sequence: int, content_hash: str) -> None:
        """Sequences at or below the producer's highest are ignored, so the log may be replayed over a checkpoint."""
        if last := self._last.get(producer):
            if sequence <= last[0]:
                return
            self._earlier[producer, last[0]] = last[1]
            if len(self._earlier) > REMEMBERED:
                self.json_bytes -= _json_bytes(self._earlier.popitem(last=False)[0][0])
        self._last[producer] = sequence, content_hash
        self.json_bytes += _json_bytes(producer)

    def is_duplicate(self, producer: str, sequence: int, content_hash: str) -> bool:
        """False for a new update. Raises for one that is neither new nor a retry."""
        if producer not in self._last:
            if len(self._last) >= MAX_PRODUCERS:
                raise InvalidInput(f"a model keeps track of {MAX_PRODUCERS:,} producers at most; reuse their names")
            return False
        highest, last_hash = self._last[producer]
        if sequence > highest:
            return False
        known = last_hash if sequence == highest else self._earlier.get((producer, sequence))
        if known == content_hash:
            return True
        why = "was used for other rows" if known else "is not a remembered update"
        raise SequenceConflict(
            f"producer {shown(producer)}: sequence {sequence} {why}; a new one must exceed {highest}"
        )

    def highest(self) -> dict[str, int]:
        return {producer: sequence for producer, (sequence, _) in self._last.items()}

    def seen_updates(self, included: Mapping[str, int]) -> list[SeenUpdate]:
        """The constructor's argument for a copy, in which the sequences that a snapshot `included` count as seen."""
        earlier = [(*key, content_hash) for key, content_hash in self._earlier.items()]
        last = [(producer, *update) for producer, update in self._last.items()]
        highest = self.highest()
        return earlier + last + [(name, n, "") for name, n in included.items() if n > highest.get(name, -1)]
