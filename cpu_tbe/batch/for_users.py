"""For `score` with a recommender: each row of the file is one user's context."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from cpu_tbe.batch.recommending import Best, Exclusions, TopK
from cpu_tbe.datafiles.folders import find_sources
from cpu_tbe.datafiles.rows import Faults, Rows
from cpu_tbe.datafiles.sources import Source
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import BadValue, InvalidInput, shown
from cpu_tbe.inputs.columns import as_column, as_list
from cpu_tbe.model.model import Model
from cpu_tbe.recommender.config import MAX_K, RecommenderConfig, read_config
from cpu_tbe.recommender.messages import RecommendRequest
from cpu_tbe.snapshot.config import DenseConfig, InputConfig
from cpu_tbe.snapshot.root import Root, Snapshot
from cpu_tbe.system.arrays import as_count

if TYPE_CHECKING:  # other jobs start sooner without these
    from cpu_tbe.catalogue.changes import ItemChange

_USERS_AT_ONCE = 64  # share a scan


@dataclass(frozen=True)
class Users:
    """A recommender as a job pins it. Its items go to every process, so other nodes need only the snapshots."""

    config: RecommenderConfig
    snapshots: dict[str, Snapshot]
    sources: Sequence[Source]  # of the items
    top: TopK
    inputs: InputConfig  # what its models read of a context
    items: "ItemChange" = field(repr=False)

    @classmethod
    def of(cls, path: Path, top: TopK) -> "Users":
        from cpu_tbe.recommender.files import first_items
        from cpu_tbe.recommender.parts import RETRIEVE, Member

        config, features, dense = read_config(path), {}, dict[str, bool]()
        as_count(top.k, "--top", 1, MAX_K)
        snapshots = {part: Root(root).newest() for part, root in config.roots.items()}
        members = {part: Member(Model.load(x.folder, threads=1, verify=False), 0) for part, x in snapshots.items()}
        items = first_items(config, members)
        for part, (model, _) in members.items():
            output = (
                config.retrieve.query if config.retrieve and part == RETRIEVE else config.rank and config.rank.output
            )
            inputs, needs = model.definition.inputs, model.needs([output or next(iter(model.outputs), "score")])
            held = () if part == RETRIEVE else (config.catalogue.key, *items.columns)
            for name, feature in (list(inputs.features.items())[number] for number in needs.features):
                if (column := feature.column or name) not in held:
                    weights = None if feature.weights in held else feature.weights
                    features[f"{part}.{name}"] = msgspec.structs.replace(feature, column=column, weights=weights)
            for name in (name for number in needs.dense if (name := inputs.dense_columns[number]) not in held):
                dense[name] = dense.get(name, True) and bool(inputs.dense and inputs.dense.optional)
        numbers = DenseConfig(columns=list(dense), optional=all(dense.values())) if dense else None
        sources = find_sources(config.catalogue.file)
        return cls(config, snapshots, sources, top, InputConfig(features=features, dense=numbers), items)


class UserRecommender:
    def __init__(self, users: Users) -> None:
        from cpu_tbe.catalogue.filters import compile_filter
        from cpu_tbe.recommender.library import Recommender

        self._k, self._readers = users.top.k, Recommender(users.config, users.snapshots, 1, users.items).readers
        parts = self._readers.current()
        try:
            self._filter = msgspec.json.decode(users.top.filter or "{}")
        except msgspec.DecodeError as error:
            raise InvalidInput(f"--filter must be JSON, as in '{{\"in_stock\": true}}': {error}") from None
        compile_filter(self._filter, parts.catalogue)  # to refuse before the first row
        self._key_map = parts.catalogue.key_map
        self._exclusions = Exclusions(users.top.exclude, users.inputs, self._key_map)
        self.known_texts = {
            f"{part}.{name}": texts
            for part, (model, _) in parts.members.items()
            for name, texts in model.encoder.known_texts.items()
        }

    def best(self, rows: Rows, faults: Faults) -> Best:
        from cpu_tbe.recommender.reading import Recommending, choose

        columns = {name: as_list(name, as_column(name, values)) for name, values in rows.columns.items()}
        excluded, counts, readers = self._exclusions.read(rows, faults), np.zeros(rows.size, np.int64), self._readers
        ids, scores, left_out = list[Any](), list[float](), list[Any]()

        @contextlib.contextmanager
        def blaming(row: int) -> Iterator[None]:
            try:
                yield
            except InvalidInput as error:
                faults[row] = None, str(error)

        step = _USERS_AT_ONCE if readers.current().query else 1
        for start in range(0, rows.size, step):  # nothing writes to this catalogue, so it needs no lock
            works = {}
            for row in (row for row in range(start, min(start + step, rows.size)) if row not in faults):
                with blaming(row):
                    context = {name: values[row] for name, values in columns.items()}
                    request = RecommendRequest(context, self._k, self._filter or None, excluded[row])
                    (work := Recommending(readers.current(), request)).find_rows(readers.lock)
                    works[row] = work
            if works:
                choose([*works.values()])
            for row, work in works.items():
                with blaming(row):
                    if (found := work.finish()).unreadable:  # which a file has no place to name
                        raise BadValue(f"the ranker cannot score item {shown(found.unreadable[0])} for this row")
                    counts[row] = len(found.ids)
                    ids += found.ids
                    scores += found.scores
                    left_out += excluded[row] or ()
        keys = Keys.of(left_out, "--exclude").as_type(self._key_map.settings.type, "--exclude")
        unmatched = np.flatnonzero(self._key_map.find(keys) < 0)
        of_row = np.repeat(np.arange(rows.size), counts)
        ranks = np.arange(1, len(ids) + 1) - (counts.cumsum() - counts)[of_row]
        return Best(of_row, [ranks, ids, scores], len(unmatched), shown(keys[unmatched[0]]) if len(unmatched) else "")
