"""Choosing the layers of a head that compute in integers: those that gain from it and lose little."""

import functools
from collections.abc import Mapping, Sequence

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.errors import printable
from cpu_tbe.model.heads import Head
from cpu_tbe_quant.precision.drift import MAX_DRIFT, DriftMeter

_SHARE_OF_TABLES = 0.25  # of their drift, that layers may have unasked. Together, the two are then 3% above the tables'
_FINEST_BITS = 8  # tables that have more are about as exact as int16 layers


def choose_layers(
    head: Head, meter: DriftMeter, asked: str | None, codecs: Mapping[str, RowCodec]
) -> tuple[Head, list[str]]:
    """The head with them, and notes that say which they are and why the others are not."""
    if asked == "fp32" or (not asked and all(codec.format.bits > _FINEST_BITS for codec in codecs.values())):
        return head, []
    format, meter = asked or "int16", meter if asked else meter.quicker()
    if not (wide := (model := meter.model(head)).wide_layers()):
        why = "none is wide enough to gain" if model.describe().engine == "native" else "onnxruntime runs the head"
        return head, [f"no {format} layers: {why}"] if asked else []

    @functools.cache
    def drifts(*layers: str) -> dict[str, float]:
        return meter.drifts({}, head.with_integer_layers(**{format: layers})) if layers else {}

    of_tables = {} if asked else meter.drifts(codecs, head)
    limits = {name: _SHARE_OF_TABLES * drift for name, drift in of_tables.items()}
    if limits and not any(limits.values()):
        return head, []

    def excess(layers: Sequence[str]) -> float:
        """Over the limit, for the output that is furthest past its own."""
        return max((drift - limits.get(name, MAX_DRIFT) for name, drift in drifts(*layers).items()), default=0.0)

    def drift(*layers: str) -> float:
        return max(drifts(*layers).values(), default=0.0)

    suited = wide if asked == "int8" else meter.model(head.with_integer_layers(int16=wide)).describe().int16_layers
    kept, reasons = list(suited), dict.fromkeys(wide, "its inputs are raw numbers, or its weights too uneven")
    if excess(kept) > 0:
        kept, limit = [], f"{MAX_DRIFT:.0%}" if asked else "a quarter of the tables'"
        for layer in sorted(suited, key=drift):
            tried = [layer] if excess([layer]) > 0 else [x for x in suited if x in (*kept, layer)]
            if excess(tried) > 0:
                reasons[layer] = f"the drift would be {drift(*tried):.2%}, and the limit is {limit}"
            else:
                kept = tried
    note = f"{format} layers: {', '.join(map(printable, kept)) or 'none'}; "
    note += f"on {meter.rows}, the drift is {drift(*kept):.2%} of the outputs' spread"
    note += f", beside {max(of_tables.values()):.2%} from the tables" if of_tables else ""
    others = [f"{printable(layer)} stays float: {why}" for layer, why in reasons.items() if layer not in kept]
    return head.with_integer_layers(**{format: kept}), [note, *others]
