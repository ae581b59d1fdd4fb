"""The client's search, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from cpu_tbe.client import wire
from cpu_tbe.client.reads import Reads, raw_columns, version_of
from cpu_tbe.embedding.keys import IdLists, Keys, id_lists
from cpu_tbe.errors import BadValue, InvalidInput
from cpu_tbe.inputs.columns import Columns, Context
from cpu_tbe.system.arrays import Array, Floats, as_floats


@dataclass(frozen=True)
class Matches:
    """Each array is [queries, k], as from `TBE.search`."""

    ids: Array
    scores: Floats
    snapshot: int
    revision: int
    position: int | None = None  # in its stream, if the server is a replica
    stale: bool = False  # likewise; `status` says whether the vectors are
    unmatched: int = 0  # how many keys of the filters the table does not hold
    unmatched_keys: Sequence[int | str] = ()  # the first of those


class Searches(Reads):
    def search(
        self,
        table: str,
        columns: Columns | None = None,
        context: Context | None = None,
        *,
        output: str | None = None,
        vectors: ArrayLike | None = None,
        k: int = 100,
        metric: Literal["dot", "cosine"] = "dot",
        exclude: IdLists | None = None,
        allow: IdLists | None = None,
    ) -> Matches:
        """As `Model.search`."""
        if (columns is None) == (vectors is None) or (columns is None and (context or output)):
            raise InvalidInput("give either `vectors`, or raw columns with the `output` to search by")
        options: dict[str, Any] = {"table": table, "k": k, "metric": metric}
        for what, lists in (("exclude", exclude), ("allow", allow)):
            if lists is not None:
                options[what] = [
                    None if ids is None else Keys.of(ids, f"{what}[{query}]").tolist()
                    for query, ids in enumerate(id_lists(lists, what))
                ]
        if vectors is None:
            reply = self._read_raw("search", raw_columns(columns, context), options | {"output": output})
        else:
            queries = as_floats(vectors, "vectors", 2)
            if (bad := np.flatnonzero(~np.isfinite(queries).all(axis=1))).size:
                raise BadValue(f"query {bad[0]} holds NaN or infinity")
            reply = self._read("search", wire.encode_request(options | {"vectors": queries.tolist()}))
        shape = len(reply["ids"]), k
        ids = np.full(shape, None if self._has_text_keys(table, reply["ids"]) else -1)
        scores = np.full(shape, -np.inf, np.float32)
        for query, (some, their_scores) in enumerate(zip(reply["ids"], reply["scores"], strict=True)):
            ids[query, : len(some)], scores[query, : len(some)] = some, their_scores
        return Matches(ids, scores, *version_of(reply), reply.get("unmatched", 0), reply.get("unmatched_keys", ()))

    def _has_text_keys(self, table: str, found: Sequence[Sequence[int | str]]) -> bool:
        if some := next(filter(None, found), None):
            return isinstance(some[0], str)
        return bool(self.status()["tables"].get(table, {}).get("keys", {}).get("type") == "text")
