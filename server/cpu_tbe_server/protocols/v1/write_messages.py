"""The messages that change a model, and those of `:rows`, which finds the rows to change."""

from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType

from cpu_tbe_server.protocols.v1.messages import RawValue, Strict

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Tensor = float | list[float | list[float | list[float | list[float | list[float]]]]]  # of up to five axes


class RowsRequest(Strict):
    feature: str
    values: list[RawValue]


class RowsReply(Struct):
    table: str
    rows: list[int]
    snapshot: int
    revision: int


class Write(Strict, kw_only=True):
    if_revision: Count | None = None


class UpdateOptions(Write, kw_only=True):
    producer: str | None = None
    sequence: Count | None = None
    allow_stale: bool | None = None  # accept that item vectors go stale


class TableRows(Strict):
    """`rows` has a row for each of `ids`, then one for each of `keys`."""

    ids: list[int] | None = None
    rows: list[list[float]] | None = None
    id_rule: str | None = None
    keys: list[int | str] | None = None
    delete: list[int | str] | None = None

    def parts(self) -> dict[str, object]:
        """As `Change.of` takes them."""
        given = {"ids": self.ids, "rows": self.rows, "keys": self.keys, "delete": self.delete}
        return {name: part for name, part in given.items() if part is not None}


class UpdateRequest(UpdateOptions, kw_only=True):
    tables: dict[str, TableRows] | UnsetType = UNSET
    head: dict[str, Tensor] | UnsetType = UNSET


class RefreshRequest(Write, kw_only=True):
    snapshot: Count | None = None
    discard_updates: bool = False
    replace_items: bool = False


class CanaryRequest(Write, kw_only=True):
    snapshot: Count | None = None


class PromoteRequest(Write, kw_only=True):
    discard_updates: bool = False
    replace_items: bool = False


class RollbackRequest(Write, kw_only=True):
    revision: Count
