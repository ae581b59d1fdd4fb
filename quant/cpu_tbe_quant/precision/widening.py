"""Keeping a wider format for a table that the one for all tables would ruin.

A row's values share one scale, so a column of click rates beside one of prices is lost, however small the error looks
for the table as a whole. Each column is therefore judged against its own spread, over every row. Drift is the check.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import shown
from cpu_tbe.formats import format_named
from cpu_tbe_quant.precision.drift import MAX_DRIFT, DriftMeter
from cpu_tbe_quant.precision.original import Original
from cpu_tbe_quant.tables.original_table import DoesNotFit, ErrorTally, OriginalTable

_WIDER = ("int8", "fp16", "fp32")
_UNUSUAL = 4  # times the error that a format has on ordinary embeddings, which whoever asks for it accepts
_RARELY = 1e-4  # how often a column of few rows may have too small a spread by chance
_CONSTANT = 1e-12  # a variance over the mean square, below which only rounding is left


@functools.cache
def _usual_error(format: str, dim: int) -> float:
    rows = np.random.default_rng(0).standard_normal((1 + 4096 // dim, dim), np.float32)
    return float(np.sqrt(np.square(Table.from_float("usual", rows, format).to_float() - rows).mean()))


def why_ruined(original: Original, codec: RowCodec, tally: ErrorTally) -> str | None:
    """From the errors of a whole table. None also if the config chose its format, or if there is no wider one."""
    if original.tables[codec.table].config.format or codec.format.name == _WIDER[-1]:
        return None
    mean_square, error = tally.squares / tally.rows, np.sqrt(tally.squared_errors / tally.rows)
    variance = mean_square - np.square(tally.sums / tally.rows)
    varies = variance > _CONSTANT * mean_square
    # A graph may compare a value or cast it, and 0.9999 is then not 1.
    if original.is_imported and (inexact := np.flatnonzero(tally.whole & varies & (error > 0))).size:
        return f"its column {inexact[0]} holds whole numbers, which {codec.format.name} would change"
    spread = np.sqrt(np.where(varies, variance, mean_square))
    shares = np.divide(error, spread, out=np.zeros_like(error), where=spread > 0)
    by_chance = _RARELY ** (-1 / max(1, tally.nonzero_rows - 1))
    allowed = _usual_error(codec.format.name, codec.dim) * max(_UNUSUAL, by_chance)
    if shares.max() > max(MAX_DRIFT, allowed):
        return f"in {codec.format.name}, its column {shares.argmax()} would be off by {shares.max():.0%} of its spread"
    return None


class Formats:
    """Each table's format, and why some are wider than was asked."""

    def __init__(self, original: Original, codecs: Mapping[str, RowCodec]) -> None:
        self._original, self.codecs, self._reasons = original, dict(codecs), dict[str, str]()

    def _wider(self, table: OriginalTable) -> Iterator[RowCodec]:
        present = self.codecs[table.name]
        return (table.codec(name, present.method) for name in _WIDER if format_named(name).bits > present.format.bits)

    def widen(self, name: str, why: str) -> None:
        """To the narrowest format that keeps every column."""
        self._reasons.setdefault(name, why)
        for codec in self._wider(table := self._original.tables[name]):
            self.codecs[name] = codec
            with contextlib.suppress(DoesNotFit):
                if not why_ruined(self._original, codec, table.measured(codec)):
                    return

    def keep_columns(self, tallies: Mapping[str, ErrorTally]) -> None:
        for name, tally in tallies.items():
            if why := why_ruined(self._original, self.codecs[name], tally):
                self.widen(name, why)

    def limit_drift(self, meter: DriftMeter) -> None:
        """Widens the table that costs most, until the rest together are within the limit."""
        tables, alone = self._original.tables, dict[RowCodec, float]()
        while free := {
            n: x for n, x in self.codecs.items() if not tables[n].config.format and any(self._wider(tables[n]))
        }:
            usual = max(_usual_error(codec.format.name, codec.dim) for codec in free.values())
            if (drift := meter.of_formats(free)) <= max(MAX_DRIFT, _UNUSUAL * usual):
                return
            alone |= {codec: meter.of_formats({name: codec}) for name, codec in free.items() if codec not in alone}
            worst = max(free.values(), key=alone.__getitem__)
            self.widen(worst.table, f"in {worst.format.name}, the outputs would drift by {drift:.0%} of their spread")

    def notes(self) -> list[str]:
        return [
            f"table {shown(name, 200)} stays {self.codecs[name].format.name}: {why}. A format for it in the config "
            "overrides this"
            for name, why in self._reasons.items()
        ]
