"""The parts of a recommender at one moment: its catalogue, its items' vectors, and which columns each model takes."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import msgspec
import numpy as np

from cpu_tbe.catalogue.files import Hints
from cpu_tbe.catalogue.kernels import warm_catalogue
from cpu_tbe.catalogue.store import Catalogue
from cpu_tbe.catalogue.types import TIME
from cpu_tbe.embedding.scan import warm_scan
from cpu_tbe.errors import ConfigError, InvalidInput, shown
from cpu_tbe.inputs.batch import Fault
from cpu_tbe.inputs.columns import Columns
from cpu_tbe.inputs.encoder import Needs
from cpu_tbe.model.item_vectors import check_output
from cpu_tbe.model.model import Model
from cpu_tbe.recommender.config import RecommenderConfig
from cpu_tbe.recommender.messages import ModelState
from cpu_tbe.recommender.vectors import Vectors
from cpu_tbe.system.arrays import Ints

RETRIEVE, RANK = "retrieve", "rank"
_READ_AS = {"hash": "text", "vocab": "text", "key": "text", "hex": "hex", "row": "integer", "int": "integer"}


class Member(NamedTuple):
    model: Model
    snapshot: int  # its number


Members: TypeAlias = Mapping[str, Member]  # by part


class Reader:
    """One output of a model. Each of its columns comes from the catalogue if that has it, or else from `context`."""

    def __init__(self, model: Model, output: str, catalogue: Catalogue | None) -> None:
        self.model, self.output, self.outputs, self._catalogue = model, output, (output,), catalogue
        inputs, (features, dense, _) = model.definition.inputs, model.needs(self.outputs)
        names, held = list(inputs.features), catalogue.columns if catalogue else {}
        optional = {inputs.dense_columns[n]: bool(inputs.dense and inputs.dense.optional) for n in dense}
        for name in (names[number] for number in features):
            optional |= {c: optional.get(c, True) and inputs.features[name].optional for c in inputs.columns_of(name)}
        self.columns = tuple(name for name in optional if name in held)
        self.context = tuple(name for name in optional if name not in held)
        self.required = tuple(name for name in self.context if not optional[name])
        self._of_items = Needs(
            tuple(n for n in features if set(inputs.columns_of(names[n])) <= held.keys()),
            tuple(n for n in dense if inputs.dense_columns[n] in held),
        )
        if times := [name for name in self.columns if held[name].scalar == TIME]:
            raise ConfigError(f"column {times[0]!r} holds times, and a model reads numbers; store it as it was trained")
        self._descriptors = catalogue.descriptors(self.columns) if catalogue else None

    def cells(self, rows: Ints) -> Columns:
        """The caller keeps writers out."""
        assert self._catalogue and self._descriptors is not None
        return self._catalogue.cells(self.columns, self._descriptors, rows)

    def own(self, context: Mapping[str, Any]) -> dict[str, Any]:
        return {name: context[name] for name in self.context if name in context}

    def faults(self, columns: Columns) -> Sequence[Fault]:
        """Of the items whose values it cannot read, whatever the context."""
        encoder, lock = self.model.encoder, self.model.tbe.plan.lock
        batch = encoder.encode(columns, None, self._of_items, keep_faults=True)
        return (lock.read_or_refuse(encoder.with_rows, batch, True)[0] if encoder.key_maps else batch).faults

    def warm(self) -> None:
        is_alone = not self.columns and not self.model.definition.is_imported  # it then shares nothing
        self.model.warm_for(self.outputs, () if is_alone else self.context)


class Parts:
    """A change to the items is made in place. Anything else makes new parts, which take over at one instant."""

    def __init__(self, config: RecommenderConfig, catalogue: Catalogue, members: Members, vectors: Vectors | None):
        self.config, self.catalogue, self.members, self.vectors = config, catalogue, members, vectors
        self.snapshots = {part: member.snapshot for part, member in members.items()}
        self.query = self.item = self.ranker = None
        if config.retrieve and vectors:
            model = members[RETRIEVE].model
            check_output(model.outputs, model.output_types, config.retrieve.query, "items", vectors.codec.dim)
            self.query = Reader(model, config.retrieve.query, None)
            self.item = Reader(model, config.retrieve.item, catalogue)
            if self.item.required or not self.item.columns:
                lacking = next(iter(self.item.required or self.item.context), "")
                raise ConfigError(
                    f"output {self.item.output!r} reads column {shown(lacking)}, which the catalogue lacks"
                )
        if config.rank:
            model = members[RANK].model
            self.ranker = Reader(model, config.rank.output or next(iter(model.outputs), "score"), catalogue)
            if model.outputs[self.ranker.output] != 1 or model.output_types[self.ranker.output].kind != "f":
                raise ConfigError(f"output {self.ranker.output!r} is not one float; name the score in rank.output")
            if not self.ranker.columns:
                raise ConfigError(f"the ranker reads {shown(self.ranker.context, 200)}, and the catalogue has none")
        configs = [member.model.definition.inputs for member in members.values()]
        self.known_columns = {name for inputs in configs for name in (*inputs.used_columns(), *(inputs.columns or ()))}
        self.hints = hints_of(config, (member.model for member in members.values()))

    def warm(self) -> None:
        """Compile all that requests and updates will need."""
        warm_catalogue()
        self.catalogue.key_map.warm()
        for reader in filter(None, [self.query, self.ranker]):
            reader.warm()
        if self.vectors and self.query and self.config.retrieve:
            warm_scan(self.vectors.codec, self.config.retrieve.metric == "cosine", self.query.model.tbe.threads)
        self.catalogue.take(np.zeros(1, np.int64) - 1)

    def state_of(self, part: str) -> ModelState | None:
        readers = list(filter(None, [self.query, self.item] if part == RETRIEVE else [self.ranker]))
        if not readers:
            return None
        (model, snapshot), name = self.members[part], Path(self.config.roots[part]).name
        return ModelState(name, snapshot, model.revision, list(readers[0].context), list(readers[-1].columns))


def hints_of(config: RecommenderConfig, models: Iterable[Model]) -> Hints:
    flags = {
        n: list(x) if isinstance(x, tuple) else x for n, x in msgspec.structs.asdict(config.catalogue.reading).items()
    }
    if flags["separator"] == "tab":
        flags["separator"] = "\t"
    hints = Hints(dict(config.catalogue.types), {}, {}, flags)
    for inputs in (model.definition.inputs for model in models):
        hints.ids.update({name: hints.ids.get(name, "number") for name in inputs.used_columns()})
        for name, feature in inputs.features.items():
            if (read_as := _READ_AS.get(feature.ids)) and hints.ids[feature.column or name] in ("number", "integer"):
                hints.ids[feature.column or name] = read_as
            if feature.separator:
                hints.separators.update(dict.fromkeys(inputs.columns_of(name), feature.separator))
    return hints


def unreadable(faults: Sequence[Fault], keys: Any, part: str) -> InvalidInput:
    fault, model = faults[0], "retriever" if part == RETRIEVE else "ranker"
    column = f", column {fault.column!r}" if fault.column else ""
    return fault.kind(f"the {model} cannot read item {shown(keys[fault.row])}{column}: {fault.problem}")
