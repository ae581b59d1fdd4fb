"""One recommendation: filter the catalogue, retrieve from what passes, and rank that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpu_tbe.catalogue import kernels
from cpu_tbe.catalogue.filters import Filter, compile_filter, passing
from cpu_tbe.catalogue.types import is_missing, to_python
from cpu_tbe.embedding.key_changes import first_unsplit, refuse_respelled
from cpu_tbe.embedding.keys import Keys, listed
from cpu_tbe.embedding.scan import Scan, scan_nanoseconds, scan_rows
from cpu_tbe.embedding.search import distinct_rows
from cpu_tbe.embedding.sequence_lock import SequenceLock
from cpu_tbe.errors import BadValue, InvalidInput, UnknownItem, shown, unknown
from cpu_tbe.recommender.config import MAX_K
from cpu_tbe.recommender.messages import Explanation, Recommendations, RecommendRequest
from cpu_tbe.recommender.parts import RANK, RETRIEVE, Parts, Reader
from cpu_tbe.system.arrays import Array, Floats, Ints, as_count
from cpu_tbe.system.stages import LOOKUP, PARSING, REPLY, SEARCH, mark

MAX_RANKED = 100_000
BEHIND = 0  # in the lock's spare words: how many vectors may be behind their model
_NO_ROWS: Ints = np.empty(0, np.int64)


class Catalogued(NamedTuple):
    """What readers share: the lock on the catalogue, and the parts that serve now."""

    lock: SequenceLock
    current: Callable[[], Parts]

    def recommend(self, request: RecommendRequest) -> Recommendations:
        while True:
            work = Recommending(self.current(), request)
            with self.lock.without_writers():
                if self.current() is not work.parts:  # others have taken over, so its query is of an old model
                    continue
                work.find_rows(self.lock)
                choose([work])
            return work.finish()

    def item(self, key: int | str) -> dict[str, Any]:
        with self.lock.without_writers():
            catalogue = self.current().catalogue
            columns = catalogue.take(_row_of(self.current(), key, "key"))
        return {name: to_python(values)[0] for name, values in columns.items()}

    def nanoseconds(self) -> float:
        """Roughly what a scan of all items takes."""
        parts = self.current()
        rows = parts.catalogue.key_map.end
        return scan_nanoseconds(parts.vectors.codec.dim if parts.vectors else 64, rows, rows)


def _keys(parts: Parts, given: Any, what: str) -> Keys:
    given = list(given) if isinstance(given, set | frozenset) else given
    return Keys.of(given, what).as_type(parts.catalogue.layout.key_type, what)


def _row_of(parts: Parts, key: Any, what: str) -> Ints:
    if (rows := parts.catalogue.key_map.find(_keys(parts, [key], what)))[0] < 0:
        raise UnknownItem(f"{what}: the catalogue has no item {shown(key)}")
    return rows


def _names(given: Any, what: str) -> list[str]:
    if not isinstance(given, list | tuple) or not all(isinstance(name, str) for name in given):
        raise InvalidInput(f"{what} must be a list of columns' names, not {shown(given)}")
    return list(given)


class Recommending:
    """One request. Only `find_rows` and `choose` need writers to be kept out, and `finish` follows them."""

    def __init__(self, parts: Parts, request: RecommendRequest) -> None:
        mark(PARSING)
        self.parts, self._request, self._k = parts, request, as_count(request.k, "k", 1, MAX_K)
        self._context = context = {} if request.context is None else request.context
        if not isinstance(context, dict | Mapping):
            raise InvalidInput(f"context must map column names to one value each, not {shown(context)}")
        seen = _names(request.exclude_columns or (), "exclude_columns")
        if extra := context.keys() - parts.known_columns - set(seen):
            raise unknown("column", min(extra, key=str), parts.known_columns)
        self._fields = {name: parts.catalogue.column(name) for name in _names(request.fields or (), "fields")}
        self._keep: Filter | None = None if request.filter is None else compile_filter(request.filter, parts.catalogue)
        self._excluded = [self._keys_in(name) for name in seen]
        self._excluded += [] if request.exclude is None else [_keys(parts, request.exclude, "exclude")]
        self._candidates = None if request.candidates is None else _keys(parts, request.candidates, "candidates")
        # Similar items with nobody to rank them for go by their likeness alone.
        has_nobody = (
            request.like is not None and parts.ranker and parts.ranker.required and not parts.ranker.own(context)
        )
        wants_ranker = request.rank and not has_nobody
        self._ranker = parts.ranker if wants_ranker else None
        retrieves = self._ranker is None or request.like is not None or (parts.query and self._candidates is None)
        if retrieves and not parts.query:
            raise InvalidInput("`like`, and `rank` set to false, need a recommender with [retrieve]")
        self._reply = Recommendations([], [], {}, {}, parts.snapshots.copy(), 0)
        self._scores: Floats | None = None
        self.query = self._compute_query(parts.query) if parts.query and retrieves and request.like is None else None

    def _keys_in(self, name: str) -> Keys:
        if name not in self._context:
            raise unknown("column of the context in exclude_columns:", name, self._context)
        value, what = self._context[name], f"context column {name!r}"
        if isinstance(value, str) and (separator := self.parts.hints.separators.get(name)):
            value = value.split(separator)
        values = [value] if is_missing(value) or np.isscalar(value) else listed(value, what)
        if not isinstance(values, np.ndarray) and set(map(type, values)) != {int}:
            values = [each for each in values if (each.strip() if isinstance(each, str) else not is_missing(each))]
        return _keys(self.parts, values, what)

    def _compute_query(self, reader: Reader) -> Floats:
        model = reader.model
        result = model.run(model.encode({}, reader.own(self._context), reader.outputs), reader.outputs)
        self._reply.revisions[RETRIEVE] = result.revision
        return self._as_query(result.outputs[reader.output])

    def _as_query(self, vector: Array) -> Floats:
        if self.parts.config.retrieve and self.parts.config.retrieve.metric == "cosine":
            if not (length := np.linalg.norm(vector.astype(np.float64))):
                raise BadValue("the query is all zeros, so it has no cosine with anything")
            vector = vector / length
        return np.asarray(vector, np.float32)

    def find_rows(self, lock: SequenceLock) -> None:
        """Of the keys that it names."""
        mark(SEARCH)
        self._reply.revisions["catalogue"], self._reply.stale_vectors = lock.revision, lock.spare[BEHIND]
        excluded = [self._find(keys, "exclude") for keys in self._excluded]
        if self._request.like is not None:
            excluded.append(row := _row_of(self.parts, self._request.like, "like"))
            self.query = self._vector_of(row)
        self.left_out = distinct_rows(np.concatenate(excluded)) if excluded else _NO_ROWS
        self.given = self._given_rows(self.left_out)

    @property
    def count(self) -> int:
        """How many to retrieve."""
        settings = self.parts.config.retrieve
        return max(self._k, settings.count) if self._ranker and settings else self._k

    def take(self, rows: Ints, scores: Floats | None) -> None:
        """Copy what will be needed of these candidates."""
        if len(rows) > MAX_RANKED:
            raise InvalidInput(f"{len(rows):,} items would be ranked, and the limit is {MAX_RANKED:,}; filter more out")
        catalogue, vectors, self._scores = self.parts.catalogue, self.parts.vectors, scores
        if scores is not None and self.given is not None and vectors:
            lacking = self.given[~kernels.has_bits(vectors.held, self.given)]
            self._reply.unreadable = list(catalogue.key_map.keys_at(lacking).tolist())
        names = catalogue.key, *self._fields, *(self._ranker.columns if self._ranker and self._request.explain else ())
        self._numbers = {name: catalogue.columns[name].values[rows] for name in names}
        self._cells = self._ranker.cells(rows) if self._ranker else None

    def _find(self, keys: Keys, what: str) -> Ints:
        rows = self.parts.catalogue.key_map.find(keys)
        if keys.text is not None and (absent := np.flatnonzero(rows < 0)).size:
            refuse_respelled(self.parts.catalogue.key_map, keys.take(absent), what)
            if len(keys) == 1 and (key := first_unsplit(self.parts.catalogue.key_map, keys)):
                raise BadValue(f"{what}: {shown(key)} is no key, but its parts are; give them as a list")
        return rows

    def _given_rows(self, left_out: Ints) -> Ints | None:
        """Of the request's own candidates that pass, each once, in its order."""
        if self._candidates is None:
            return None
        rows = self.parts.catalogue.key_map.find(self._candidates)
        self._reply.unknown = list(dict.fromkeys(self._candidates.take(np.flatnonzero(rows < 0)).tolist()))
        rows = rows[(rows >= 0) & ~np.isin(rows, left_out)] if len(left_out) else rows[rows >= 0]
        rows = rows[np.sort(np.unique(rows, return_index=True)[1])]
        return passing(self._keep, rows) if self._keep else rows

    def passing_bits(self, held: Array) -> Array:
        bits = held[: self.parts.catalogue.words]
        if self._keep:
            self._keep(bits := bits.copy(), None)
        return bits

    def _vector_of(self, row: Ints) -> Floats:
        vectors = self.parts.vectors
        assert vectors
        if not kernels.has_bits(vectors.held, row)[0]:
            raise BadValue(f"like: item {shown(self._request.like)} has no vector, as its model can no longer read it")
        self._reply.revisions[RETRIEVE] = self.parts.members[RETRIEVE].model.revision
        return self._as_query(vectors.codec.format.decode(vectors.rows[row], vectors.codec.dim))

    def finish(self) -> Recommendations:
        reply, ranker, key = self._reply, self._ranker, self.parts.catalogue.key
        best: Any = slice(self._k)
        scores = self._scores
        if ranker:
            best, scores = self._rank(ranker)
        assert scores is not None
        mark(REPLY)
        reply.ids, reply.scores = self._values(key, best), scores[best].tolist()
        reply.fields = {name: self._values(name, best) for name in self._fields}
        if self._request.explain:
            reply.explain = Explanation(None if self._scores is None else self._scores[best].tolist())
            if ranker:
                reply.explain.context = ranker.own(self._context)
                reply.explain.inputs = {name: self._values(name, best) for name in ranker.columns}
        return reply

    def _values(self, name: str, positions: Any) -> list[Any]:
        return self.parts.catalogue.columns[name].to_python(self._numbers[name][positions])

    def _rank(self, ranker: Reader) -> tuple[Ints, Array]:
        """The positions of the best, and all the scores. Of equals, the earlier candidate wins."""
        mark(PARSING)
        assert self._cells is not None
        model = ranker.model
        batch = model.encode(self._cells, ranker.own(self._context), ranker.outputs, keep_faults=True)
        result = model.run(batch, ranker.outputs, check=False, keep_faults=True)
        self._reply.revisions[RANK], scores = result.revision, result.outputs[ranker.output]
        order = np.argsort(-scores, kind="stable")
        if result.faults and (len(result.faults) == batch.size or result.faults[0].column in ranker.context):
            raise result.faults[0].error()
        if result.faults or not result.is_finite:  # one bad item must not fail every request that retrieves it
            is_bad = ~np.isfinite(scores)
            is_bad[[fault.row for fault in result.faults]] = True
            keys = self._values(self.parts.catalogue.key, np.flatnonzero(is_bad))
            if is_bad.all():
                raise BadValue(f"the score of item {shown(keys[0])} is not finite, and no other candidate's is")
            self._reply.unreadable, order = self._reply.unreadable + keys, order[~is_bad[order]]
        return order[: self._k], scores


def choose(works: Sequence[Recommending]) -> None:
    """Give each its candidates. Several share one scan, and must differ only in their contexts and exclusions."""
    first, catalogue = works[0], works[0].parts.catalogue
    vectors, settings, reader = first.parts.vectors, first.parts.config.retrieve, first.parts.query
    if first.query is None or not (vectors and settings and reader):
        for work in works:
            if work.given is None:
                kernels.set_bits(bits := work.passing_bits(catalogue.held).copy(), work.left_out, 0)
            work.take(kernels.rows_of(bits) if work.given is None else work.given, None)
        return
    bits, allowed = (
        (first.passing_bits(vectors.held), None) if first.given is None else (vectors.held, np.sort(first.given))
    )
    queries = np.concatenate([work.query for work in works if work.query is not None])
    lists = [work.left_out for work in works], [allowed] * len(works)
    key_map, cosine = catalogue.key_map, settings.metric == "cosine"
    scan = Scan(queries, first.count, cosine, key_map.end, *lists, bits.view(np.uint8), key_map.descriptor)
    best = scan_rows(vectors.codec, vectors.rows, scan, reader.model.tbe.threads)
    mark(LOOKUP)
    for work, rows, scores in zip(works, *best, strict=True):
        found = len(rows) if rows[-1] >= 0 else np.count_nonzero(rows >= 0)
        work.take(rows[:found], scores[:found])
