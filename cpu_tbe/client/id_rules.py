"""Which id rule a client's row numbers were made under, so that a server can refuse them once it has changed."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

from cpu_tbe.client.transport import Transport


class _OfThread(threading.local):
    """One thread's call of `rows_for` must not vouch for older rows that another thread still holds."""

    def __init__(self) -> None:
        self.rules: dict[str, str] = {}
        self.unsent: set[str] = set()  # tables whose rows it has looked up since it last updated them


class KnownIdRules:
    def __init__(self, http: Transport, path: str) -> None:
        self._http, self._path = http, path
        self._served: tuple[int, Mapping[str, str]] = (-1, {})  # a snapshot's number, and its rules
        self._translated: dict[str, str] = {}  # the rule under which `rows_for` last gave each table's rows
        self._thread = _OfThread()

    def remember(self, reply: Mapping[str, Any]) -> bool:
        """Remember the rule behind a reply to `:rows`. False if its snapshot is no longer being served."""
        table, thread = reply["table"], self._thread
        if self._served[0] != reply["snapshot"] or table not in self._served[1]:
            status = self._http.send(self._path)
            self._served = status["snapshot"], status["id_rules"]
        snapshot, rules = self._served
        if snapshot == reply["snapshot"] and table in rules:
            self._translated[table] = rules[table]
            if table not in thread.unsent:  # the next update may hold the rows of an earlier call too
                thread.rules[table] = rules[table]
                thread.unsent.add(table)
        return bool(snapshot == reply["snapshot"])

    def for_update(self, tables: Iterable[str]) -> dict[str, str]:
        self._thread.unsent.difference_update(tables)
        return self._translated | self._thread.rules

    def forget_served(self) -> None:
        """After a refusal: a snapshot may have been replaced under its number."""
        self._served = (-1, {})
