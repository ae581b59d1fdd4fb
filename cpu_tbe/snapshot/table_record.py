"""What a manifest says of each table."""

from typing import Annotated, Literal

from msgspec import Meta

from cpu_tbe.embedding.keys import KeyType
from cpu_tbe.embedding.stored_keys import MAX_CAPACITY, Evict, KeySettings, StoredKeys
from cpu_tbe.formats import DEFAULT_METHOD
from cpu_tbe.snapshot.config import Settings

_Count = Annotated[int, Meta(ge=0, le=MAX_CAPACITY)]


class PruningRecord(Settings, frozen=True, kw_only=True):
    kind: Literal["array", "hash"]
    rows: int  # before pruning


class KeysRecord(Settings, frozen=True, kw_only=True):
    type: KeyType
    rows: _Count  # that the files hold; the rest of the table's are spare
    count: _Count
    text_bytes: int = 0
    evict: Evict | None = None
    reserved: tuple[_Count, ...] = ()
    fallback: int | None = None

    @classmethod
    def of(cls, stored: StoredKeys) -> "KeysRecord":
        settings, text = stored.settings, stored.keys.text
        return cls(
            type=settings.type,
            rows=len(stored.ranks),
            count=len(stored.keys),
            text_bytes=0 if text is None else len(text),
            evict=settings.evict,
            reserved=settings.reserved,
            fallback=settings.fallback,
        )


class QuantizationRecord(Settings, frozen=True, kw_only=True):
    """What conversion did to a table."""

    tensor: str | None = None  # its key in the checkpoint
    source_bytes: int
    rms_error: float
    max_error: float
    rms_value: float


class TableRecord(Settings, frozen=True, kw_only=True):
    format: str
    rows: int  # stored; of a keyed table, its capacity
    dim: int
    method: str = DEFAULT_METHOD
    pruning: PruningRecord | None = None
    keys: KeysRecord | None = None
    quantization: QuantizationRecord | None = None

    def __post_init__(self) -> None:
        if self.keys and (self.pruning or not max(1, self.keys.rows) <= self.rows <= MAX_CAPACITY):
            raise ValueError("a keyed table has no pruning, and a capacity for its rows")

    @property
    def saved_rows(self) -> int:
        """Those that the snapshot's files hold."""
        return self.keys.rows if self.keys else self.rows

    @property
    def key_settings(self) -> KeySettings | None:
        keys = self.keys
        return KeySettings(keys.type, self.rows, keys.evict, keys.reserved, keys.fallback) if keys else None


class VectorsRecord(Settings, frozen=True, kw_only=True):
    """What a table of item vectors was computed from."""

    table: str
    output: str
    tables: tuple[str, ...]  # that the output reads
    tables_changed: bool = False  # since
    tensors: tuple[str, ...]  # of the graph, that it reads
    digest: str  # of those, as they were
