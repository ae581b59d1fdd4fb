"""What a manifest says of each table."""

from typing import Literal

from cpu_tbe.formats import DEFAULT_METHOD
from cpu_tbe.snapshot.config import Settings


class PruningRecord(Settings, frozen=True, kw_only=True):
    kind: Literal["array", "hash"]
    rows: int  # before pruning


class QuantizationRecord(Settings, frozen=True, kw_only=True):
    """What conversion did to a table."""

    tensor: str | None = None  # its key in the checkpoint
    source_bytes: int
    rms_error: float
    max_error: float
    rms_value: float


class TableRecord(Settings, frozen=True, kw_only=True):
    format: str
    rows: int  # stored
    dim: int
    method: str = DEFAULT_METHOD
    pruning: PruningRecord | None = None
    quantization: QuantizationRecord | None = None
