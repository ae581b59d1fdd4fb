"""The client's methods that read a recommender."""

import datetime
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from cpu_tbe.client import wire
from cpu_tbe.client.errors import ServerError
from cpu_tbe.client.reads import Reads
from cpu_tbe.client.transport import Transport
from cpu_tbe.embedding.keys import Keys
from cpu_tbe.errors import InvalidInput
from cpu_tbe.recommender.messages import Recommendations, RecommenderInfo

Result = TypeVar("Result")
_DEEPEST = 64


class Recommending(Reads):
    """A server's models and recommenders have different names, so a client finds out which it has."""

    def __init__(self, http: Transport, name: str, version: int | None, label: str | None) -> None:
        super().__init__(http, name, version, label)
        self._recommender_path = f"/v1/recommenders/{quote(name, safe='')}"
        self._key: str | None = None  # the catalogue's column, once it is known to be a recommender

    def recommend(
        self,
        context: Mapping[str, Any] | None = None,
        k: int = 10,
        *,
        filter: Mapping[str, Any] | None = None,
        exclude: Collection[int | str] | None = None,
        exclude_columns: Sequence[str] | None = None,
        fields: Sequence[str] | None = None,
        explain: bool = False,
        candidates: Collection[int | str] | None = None,
        like: int | str | None = None,
        rank: bool = True,
    ) -> Recommendations:
        """As `Recommender.recommend`."""
        given: dict[str, Any] = {"context": context, "exclude_columns": exclude_columns, "fields": fields, "like": like}
        for what, keys in (("exclude", exclude), ("candidates", candidates)):
            if keys is not None:
                given[what] = Keys.of(list(keys) if isinstance(keys, set | frozenset) else keys, what).tolist()
        request = {"k": k, "filter": _plain(filter, 0), "explain": explain, "rank": rank} | given
        body = wire.encode_json({name: value for name, value in request.items() if value is not None})
        reply = self._http.send(f"{self._recommender_path}:recommend", body)
        return msgspec.convert({**reply, "request_id": reply.request_id}, Recommendations)

    def item(self, key: int | str) -> dict[str, Any]:
        """As `Recommender.item`."""
        spelled = quote(str(Keys.of([key], "key")[0]), safe="").replace(".", "%2E")  # or ".." would climb the path
        return dict(self._http.send(f"{self._recommender_path}/items/{spelled}"))

    def describe(self) -> RecommenderInfo:
        """As `Recommender.describe`."""
        return msgspec.convert(self._recommender_status(), RecommenderInfo)

    def status(self) -> dict[str, Any]:
        """A model's columns, outputs, tables, features and live state, or a recommender's."""
        return self._either(self._model_status, self._recommender_status)

    def _recommender_status(self) -> dict[str, Any]:
        status = self._http.send(self._recommender_path)
        self._key = status["key"]
        return status

    def is_recommender(self) -> bool:
        """Whether the client's name is that of one of the server's recommenders."""
        try:
            return bool(self._key or self._recommender_status())
        except ServerError as error:
            if error.status != 404:
                raise
            return False

    def _either(self, of_model: Callable[[], Result], of_recommender: Callable[[], Result]) -> Result:
        if self._key is None:
            try:
                return of_model()
            except ServerError as error:
                if error.code != "unknown_model" or not self.is_recommender():
                    raise
        return of_recommender()


def _plain(value: Any, depth: int) -> Any:
    """A filter with its times and its sets as JSON holds them."""
    if depth > _DEEPEST:
        raise InvalidInput("the filter is nested too deep")
    if isinstance(value, Mapping):
        return {name: _plain(each, depth + 1) for name, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset | range):
        return [_plain(each, depth + 1) for each in value]
    return value.isoformat() if isinstance(value, datetime.date) else value
