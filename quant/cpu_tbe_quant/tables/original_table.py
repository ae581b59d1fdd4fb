"""A checkpoint's tables: finding them, and quantizing them a block at a time while measuring the error."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.errors import BadValue, shown
from cpu_tbe.formats import DEFAULT_METHOD, format_named
from cpu_tbe.model.files import TableSource
from cpu_tbe.snapshot.table_record import QuantizationRecord
from cpu_tbe.system.arrays import Array, Bytes, Floats, Ints
from cpu_tbe_quant.checkpoints.stored_tensor import FLOAT_TYPES, StoredTensor
from cpu_tbe_quant.config.model_config import TableConfig
from cpu_tbe_quant.errors import CheckpointError
from cpu_tbe_quant.tables.packed import PackedRows, describe_packed

DEFAULT_FORMAT = "int8"
Advance = Callable[[int], None]  # told of each further number of values that are done


class DoesNotFit(BadValue):
    """A finite row that its table's format cannot hold."""

    table: str


class ErrorTally:
    """How far stored values are from the original ones. The arrays have an entry for each column."""

    def __init__(self, dim: int) -> None:
        self.rows, self.nonzero_rows, self.max_error = 0, 0, 0.0
        self.squared_errors, self.sums, self.squares = np.zeros((3, dim))
        self.whole = np.ones(dim, bool)  # only whole numbers so far

    @property
    def squared_error(self) -> float:
        return float(self.squared_errors.sum())

    def add(self, original: Array, stored: Array) -> None:
        original = original.astype(np.float64)
        errors = stored - original
        self.rows += len(original)
        self.nonzero_rows += int(original.any(axis=1).sum())
        self.squared_errors += np.einsum("ij,ij->j", errors, errors)
        self.sums += np.einsum("ij->j", original)
        self.squares += np.einsum("ij,ij->j", original, original)
        self.whole[self.whole] = (np.rint(wholes := original[:, self.whole]) == wholes).all(axis=0)
        self.max_error = max(self.max_error, float(errors.max()), float(-errors.min()))


@dataclass(frozen=True)
class OriginalTable:
    name: str
    tensor: StoredTensor
    config: TableConfig
    packed: PackedRows | None = None

    @property
    def rows(self) -> int:
        return self.tensor.shape[0]

    @property
    def dim(self) -> int:
        return self.packed.codec.dim if self.packed else self.tensor.shape[1]

    @property
    def tensors(self) -> list[StoredTensor]:
        return [self.tensor, *(self.packed.header if self.packed else ())]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def codec(self, format: str | None, method: str) -> RowCodec:
        """The table's config comes first, and its present format last. One with no range to search just rounds."""
        present = self.packed.codec.format.name if self.packed else DEFAULT_FORMAT
        format, method = self.config.format or format or present, self.config.method or method
        applies = method in format_named(format).encoders
        return RowCodec(self.name, self.dim, format, method if applies else DEFAULT_METHOD)

    def record(self, tally: ErrorTally) -> QuantizationRecord:
        return QuantizationRecord(
            tensor=self.tensor.saved_as if self.tensor.is_outside else self.tensor.key,
            source_bytes=self.nbytes,
            rms_error=math.sqrt(tally.squared_error / (tally.rows * self.dim)),
            max_error=tally.max_error,
            rms_value=math.sqrt(tally.squares.sum() / (tally.rows * self.dim)),
        )

    def source(self, codec: RowCodec, tally: ErrorTally, advance: Advance) -> TableSource:
        def blocks() -> Iterator[Bytes]:
            for block in self.encoded(codec, tally):
                yield block
                advance(len(block) * codec.dim)

        return TableSource(codec, self.rows, blocks(), quantization=lambda: self.record(tally))

    def rows_at(self, ids: Ints) -> Floats:
        """Of a table of floats, checked to be finite."""
        with np.errstate(over="ignore"):
            rows = self.tensor.rows(ids).reshape(len(ids), self.dim).astype(np.float32)
        RowCodec(self.name, self.dim, "fp32").encode(rows, np.empty_like(rows).view(np.uint8), ids.item)
        return rows

    def keeps(self, codec: RowCodec) -> bool:
        """Whether the rows already have that format, so that their codes stay as they are."""
        return self.packed is not None and self.packed.codec.format == codec.format

    def floats(self, advance: Advance) -> Iterator[Floats]:
        """Blocks of values, checked to be finite."""
        for block in self.encoded(RowCodec(self.name, self.dim, "fp32")):
            yield block.view(np.float32)
            advance(len(block) * self.dim)

    def measured(self, codec: RowCodec, advance: Advance = lambda values: None) -> ErrorTally:
        """The errors of all its rows in that format. Raises BadValue if it cannot hold one."""
        tally = ErrorTally(self.dim)
        for block in self.encoded(codec, tally):
            advance(len(block) * self.dim)
        return tally

    def encoded(self, codec: RowCodec, tally: ErrorTally | None = None) -> Iterator[Bytes]:
        """Blocks of rows in `codec`'s format."""
        blocks = self.packed.blocks() if self.packed else ((values, None) for values in self.tensor.blocks())
        start = 0
        try:
            for values, packed in blocks:
                if packed is None or not self.keeps(codec):
                    packed = np.empty((len(values), codec.row_bytes), np.uint8)
                    self._encode(codec, values, packed, start)
                if tally:
                    tally.add(values, codec.format.decode(packed, codec.dim))
                start += len(values)
                yield packed
        except BadValue as error:
            error.args = (f"{self.tensor}, {error}",)
            raise

    def _encode(self, codec: RowCodec, values: Array, packed: Bytes, start: int) -> None:
        try:
            codec.encode(values, packed, start.__add__)
        except BadValue as error:
            if not np.abs(values).max() <= np.finfo(np.float32).max:  # no format holds these
                raise
            refusal = DoesNotFit(f'{error}. Put format = "fp32" under [tables."{self.name}"] in a --config')
            refusal.table = self.name
            raise refusal from None


def why_not_a_table(tensor: StoredTensor, tensors: Mapping[str, StoredTensor]) -> str | None:
    if "tbes" in tensor.key.split(".")[:-2]:
        return "TorchRec's bookkeeping"
    if len(tensor.shape) != 2 or min(tensor.shape) < 1:
        return f"its shape is {list(tensor.shape)}, not [rows, dim]"
    if tensor.dtype not in (*FLOAT_TYPES, "uint8"):
        return f"its type is {tensor.dtype}"
    if tensor.key.endswith(("_qscale", "_qbias")) and tensor.key.rpartition("_")[0] in tensors:
        return "the scale or bias of another tensor"
    bias = tensors.get(tensor.key.removesuffix("weight") + "bias")
    return "a linear layer" if bias and bias.shape == tensor.shape[:1] else None


def open_table(
    name: str,
    tensor: StoredTensor,
    tensors: Mapping[str, StoredTensor],
    config: TableConfig,
    head_dim: int | None = None,
    asked_format: str | None = None,
) -> OriginalTable:
    if problem := why_not_a_table(tensor, {}):
        raise CheckpointError(f"{tensor} cannot be table {shown(name)}: {problem}")
    if tensor.dtype == "uint8":
        packed = describe_packed(name, tensor, tensors, config, head_dim, asked_format)
        return OriginalTable(name, tensor, config, packed)
    for dim, source in ((config.dim, f"tables.{name}.dim is"), (head_dim, "the head takes dim")):
        if dim not in (None, tensor.shape[1]):
            raise CheckpointError(f"{tensor} has dim {tensor.shape[1]}, but {source} {dim}")
    return OriginalTable(name, tensor, config)
