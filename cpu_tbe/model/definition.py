"""Everything in a model but its tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cpu_tbe.inputs.vocabulary import Vocabulary
from cpu_tbe.model.heads import Head, imported
from cpu_tbe.snapshot.config import InputConfig
from cpu_tbe.snapshot.table_record import VectorsRecord


@dataclass(frozen=True)
class Definition:
    inputs: InputConfig
    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)  # by feature
    head: Head | None = None
    vectors: tuple[VectorsRecord, ...] = ()  # the tables that hold one of its outputs for each item

    @property
    def is_imported(self) -> bool:
        """Whether its head is a whole model's graph, which takes ids as well as pooled rows."""
        return self.head is not None and self.head.kind == imported.KIND
