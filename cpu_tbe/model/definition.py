"""Everything in a model but its tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cpu_tbe.model.heads import Head
from cpu_tbe.model.inputs.vocabulary import Vocabulary
from cpu_tbe.snapshot.config import InputConfig


@dataclass(frozen=True)
class Definition:
    inputs: InputConfig
    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)  # by feature
    head: Head | None = None
