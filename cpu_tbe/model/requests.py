"""Which of a model's columns a request needs, and so which of its head's programs serves it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from cpu_tbe.errors import InvalidInput, unknown
from cpu_tbe.graph.network import Network, RequestKind, Sources
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.inputs.encoder import Needs
from cpu_tbe.model.definition import Definition
from cpu_tbe.model.heads import HeadInputs
from cpu_tbe.model.heads.base import SCORE

_NEEDS_KEPT = 256
T = TypeVar("T")


def of_head(part: T | None) -> T:
    """Something that only a model with a head has."""
    if part is None:
        raise InvalidInput("this model has no head, so it gives no scores; use lookup for its embeddings")
    return part


def given_to_head(definition: Definition, dims: Mapping[str, int]) -> tuple[HeadInputs, Sources]:
    """What a head is built for, and where its graph's names are found. `dims` go by table."""
    inputs = definition.inputs
    pooled = {name: dims.get(config.table, 0) for name, config in inputs.features.items() if config.table}
    no_row = frozenset(name for name, config in inputs.features.items() if -1 in (config.missing, config.unknown))
    sources = Sources(tuple(inputs.features), no_row, tuple(pooled), tuple(dims) if definition.is_imported else ())
    return HeadInputs(len(inputs.dense_columns), pooled), sources


class Requests:
    """It needs no tables. `network` is None for a model that only has embeddings."""

    def __init__(self, definition: Definition, network: Network | None) -> None:
        self._inputs, self._is_imported, self._network = definition.inputs, definition.is_imported, network
        self._needs: dict[tuple[str, ...], Needs] = {}

    @property
    def network(self) -> Network:
        return of_head(self._network)

    @cached_property
    def first_output(self) -> tuple[str]:
        return (next(iter(self.network.widths)),)

    @property
    def default_outputs(self) -> tuple[str, ...]:
        return tuple(self.network.widths) if self._is_imported else (SCORE,)

    def needs(self, outputs: Sequence[str]) -> Needs:
        if (needs := self._needs.get(key := tuple(outputs))) is None:
            if len(self._needs) >= _NEEDS_KEPT:
                self._needs = {}
            needs = self._needs[key] = self._find_needs(key)
        return needs

    def _find_needs(self, outputs: tuple[str, ...]) -> Needs:
        for name in outputs:
            if name not in self.network.widths:
                raise unknown("output", name, self.network.widths)
        features, dense = list(enumerate(self._inputs.features)), range(len(self._inputs.dense_columns))
        if SCORE in outputs and not self._is_imported:  # even what its head does not read
            return Needs(tuple(range(len(features))), tuple(dense))
        read = {input.feature for input in self.network.inputs_for(outputs)}
        return Needs(tuple(n for n, name in features if name in read), tuple(n for n in dense if n in read))

    def kind(self, outputs: tuple[str, ...], context: Collection[str] = ()) -> RequestKind:
        """Of the requests that have these columns in `context`."""
        inputs, (features, dense) = self._inputs, self.needs(outputs)[:2]
        if absent := set(context).difference(inputs.used_columns()):
            raise unknown("column for --context:", min(absent), inputs.used_columns())
        shared = [~number for number in dense if inputs.dense_columns[number] in context]
        shared += [
            n for n, name in enumerate(inputs.features) if n in features and {*inputs.columns_of(name)} <= {*context}
        ]
        return RequestKind(features, tuple(sorted(shared)), dense, outputs)


def kind_of(batch: Batch, outputs: tuple[str, ...]) -> RequestKind:
    return batch.features, batch.shared, batch.dense_columns, outputs  # type: ignore[return-value]  # is much faster
