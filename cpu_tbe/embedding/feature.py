"""A feature: which table its ids come from, and how a bag of them is pooled."""

from dataclasses import dataclass
from typing import Literal

from cpu_tbe.errors import check_name, unknown

POOLINGS = ("sum", "mean", "none")


@dataclass(frozen=True)
class Feature:
    """One input of a TBE, which reads `table`, by default the table of its own name.

    `pooling` is "sum", "mean" or "none". A mean divides by the bag's length, padding included, and not by its weights.
    "none" gives one output row for each id, for sequence models.
    """

    name: str
    table: str = ""
    pooling: Literal["sum", "mean", "none"] = "sum"

    def __post_init__(self) -> None:
        check_name("feature", self.name)
        object.__setattr__(self, "table", check_name("table", self.table or self.name))
        if self.pooling not in POOLINGS:
            raise unknown(f"pooling for feature {self.name!r}:", self.pooling, POOLINGS)
