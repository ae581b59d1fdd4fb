"""The steps of a conversion, whatever its source: read the model, choose its formats, and write it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.errors import InvalidInput, printable, unknown
from cpu_tbe.formats import DEFAULT_METHOD, format_named
from cpu_tbe.formats.base import HEADER_BYTES
from cpu_tbe.model.files import write_snapshot
from cpu_tbe_quant.checkpoints.readers import is_onnx, open_checkpoint
from cpu_tbe_quant.config.model_config import METHODS, ModelConfig
from cpu_tbe_quant.precision.advice import headerless_advice
from cpu_tbe_quant.precision.budget import SAMPLE_ROWS, fit_budget
from cpu_tbe_quant.precision.drift import MAX_DRIFT, DriftMeter
from cpu_tbe_quant.precision.layers import choose_layers
from cpu_tbe_quant.precision.original import Original, read_original
from cpu_tbe_quant.precision.sample import read_sample
from cpu_tbe_quant.precision.widening import Formats
from cpu_tbe_quant.tables.keyed_tables import with_keys
from cpu_tbe_quant.tables.original_table import DEFAULT_FORMAT, DoesNotFit, ErrorTally, OriginalTable
from cpu_tbe_quant.terminal import progress

DENSE_FORMATS = ("fp32", "int16", "int8")


@dataclass(frozen=True)
class Options:
    format: str | None = None
    method: str = DEFAULT_METHOD
    dense_format: str | None = None  # None: int16 where it adds little to the tables' error
    budget: str | None = None
    sample: str | None = None  # a file of rows

    def __post_init__(self) -> None:
        if self.format is not None:
            format_named(self.format)
        if self.method not in METHODS:
            raise unknown("method", self.method, METHODS)
        if self.dense_format is not None and self.dense_format not in DENSE_FORMATS:
            raise unknown("dense format", self.dense_format, DENSE_FORMATS)


def read_model(
    path: Path, config: ModelConfig, tensors: Sequence[str] = (), format: str | None = None, will_verify: bool = False
) -> Original:
    """An ONNX model or a checkpoint. The last three arguments are for a checkpoint."""
    if not is_onnx(path):
        return read_original(open_checkpoint(path).select(tensors), config, format, will_verify)
    if tensors:
        raise InvalidInput(f"{path} is a whole model, which needs all its tensors; leave out --tensor")
    if config.pooling:
        raise InvalidInput(f"{path} is a whole model, whose graph says how it pools; leave out --pooling")
    from cpu_tbe_quant.onnx_import.importer import import_source
    from cpu_tbe_quant.onnx_import.source import open_source

    original = import_source(open_source(path), config)
    original.check_vocabularies(config)
    return original


def _codec(table: OriginalTable, options: Options, is_imported: bool) -> RowCodec:
    """Nobody chose an imported model's tables, so one that its format would not shrink, as at dim 1, stays exact."""
    format = format_named(options.format or DEFAULT_FORMAT)
    is_futile = is_imported and HEADER_BYTES * format.scaled + table.dim * format.bits / 8 >= 4 * table.dim
    return table.codec("fp32" if is_futile else options.format, options.method)


class Written(NamedTuple):
    """Lines for the user."""

    notes: list[str]
    precision: list[str]  # the tables that stay wider, the layers' formats, and the drift


class _Widened(Exception):
    """Discards a draft, to write it again with some table in a wider format."""


def write_model(
    original: Original,
    path: Path,
    options: Options,
    producers: Mapping[str, int | str] | None = None,
    approve: Callable[[Path], None] = lambda draft: None,
) -> Written:
    """`approve` sees the finished draft, and stops it from appearing by raising."""
    tables, definition, notes, sample = original.tables, original.definition, list(original.notes), None
    wants_integers = options.dense_format not in (None, "fp32")
    if options.budget is not None and options.format and not any(table.packed for table in tables.values()):
        raise InvalidInput("--budget chooses the formats, so leave out --format; the config can fix a table's own")
    if wants_integers and definition.head is None:
        raise InvalidInput("--dense-format applies to a head's layers, but this model has no head")
    if options.sample is not None and options.budget is None and definition.head is None:
        raise InvalidInput("--sample needs --budget, as this model has no head whose drift it could measure")
    keys, keyed_definition = with_keys(tables, definition)
    if options.sample is not None:
        sample = read_sample(options.sample, original.encoder(), tables, definition, SAMPLE_ROWS)
    if options.budget is None:
        codecs = {name: _codec(table, options, original.is_imported) for name, table in tables.items()}
    else:
        codecs, note = fit_budget(original, options.budget, options.method, sample)
        notes.append(note)
    formats, drift, layers = Formats(original, codecs), list[str](), list[str]()
    is_exact = not wants_integers and all(x.format.name == "fp32" for x in codecs.values())
    meter = DriftMeter(original, sample) if definition.head and not is_exact else None
    if definition.head and is_exact:
        drift.append("no drift from the float model: every table and layer is fp32")

    def check(draft: Path) -> None:
        """A budget has weighed its formats already, and a wider one would break it."""
        written = dict(formats.codecs)
        if options.budget is None:
            formats.keep_columns(tallies)
        if meter and formats.codecs == written:
            drift[:] = meter.describe(outputs := meter.of_snapshot(draft))
            if options.budget is None and meter.worst(outputs) > MAX_DRIFT:
                formats.limit_drift(meter)
        if formats.codecs != written:
            raise _Widened
        approve(draft)

    # Errors are tallied as the rows are written, so the usual conversion quantizes each table once.
    while True:
        if meter and definition.head:  # anew for wider tables, which leave the layers less room
            head, layers = choose_layers(definition.head, meter, options.dense_format, formats.codecs)
            keyed_definition = replace(keyed_definition, head=head)
        tallies = {name: ErrorTally(table.dim) for name, table in tables.items()}
        with progress("Converting", sum(table.rows * table.dim for table in tables.values())) as advance:
            sources = [
                replace(table.source(formats.codecs[name], tallies[name], advance), keys=keys.get(name))
                for name, table in tables.items()
            ]
            try:
                write_snapshot(path, sources, keyed_definition, producers, check)
                break
            except _Widened:
                pass
            except DoesNotFit as error:
                # An imported table may be a buffer of raw numbers. In a checkpoint, such weights suggest a fault.
                if not original.is_imported or options.budget or tables[error.table].config.format:
                    raise
                formats.widen(error.table, f"{formats.codecs[error.table].format.name} cannot hold its values")
    notes += headerless_advice(tables, formats.codecs) if options.budget is None else ()
    for eps in sorted(set(original.norms.values())):
        names = ", ".join(printable(name) for name, value in original.norms.items() if value == eps)
        notes += [f"folded BatchNorm with eps {eps:g} (head.batch_norm_eps): {names}"]
    return Written(notes, formats.notes() + layers + drift)
