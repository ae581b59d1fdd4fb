"""Which id rule a client's row numbers were made under, so that a server can refuse them once it has changed."""

import time
from collections.abc import Mapping
from typing import Any

from cpu_tbe.client.transport import Transport
from cpu_tbe.client.wire import decode_json

_ASK_SECONDS = 2.0
_PAUSE_SECONDS = 30.0  # after a server that did not answer: publishing must not depend on it


class KnownIdRules:
    def __init__(self, http: Transport, path: str) -> None:
        self._http, self._path = http, path
        self._served: tuple[int, Mapping[str, str]] = (-1, {})  # a snapshot's number, and its rules
        self._translated: dict[str, str] = {}  # the rule under which `rows_for` last gave each table's rows
        self._next_try = 0.0

    def remember(self, reply: Mapping[str, Any]) -> bool:
        """Remember the rule behind a reply to `:rows`. False if its snapshot is no longer being served."""
        if self._served[0] != reply["snapshot"] or reply["table"] not in self._served[1]:
            self._learn(self._http.send(self._path).content)
        snapshot, rules = self._served
        if snapshot == reply["snapshot"] and reply["table"] in rules:
            self._translated[reply["table"]] = rules[reply["table"]]
        return bool(snapshot == reply["snapshot"])

    def for_update(self, ask_server: bool) -> dict[str, str]:
        """An update that goes straight to a server is under its rule. One for a stream must say which that was."""
        if not ask_server:
            return dict(self._translated)
        if time.monotonic() >= self._next_try:
            if reply := self._http.get_once(self._path, _ASK_SECONDS):
                self._learn(reply.content)
            else:
                self._next_try = time.monotonic() + _PAUSE_SECONDS
        return {**self._served[1], **self._translated}

    def forget_served(self) -> None:
        """After a refusal: a snapshot may have been replaced under its number."""
        self._served = (-1, {})

    def _learn(self, status: bytes) -> None:
        fields = decode_json(status)
        self._served = fields["snapshot"], fields.get("id_rules", {})
