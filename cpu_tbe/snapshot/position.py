"""A position in a stream of updates, as snapshots and logs record it."""

from typing import NamedTuple

STREAM = "stream"  # the producer under whose name a snapshot records the last entry that it includes


class Position(NamedTuple):
    """The last entry that some weights include. The token is empty where it is not known."""

    number: int
    token: str = ""

    @classmethod
    def parse(cls, text: str) -> "Position":
        number, _, token = text.partition(":")
        return cls(int(number), token)

    def __str__(self) -> str:
        return f"{self.number}:{self.token}"
