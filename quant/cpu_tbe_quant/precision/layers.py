"""Choosing the layers of a head that compute in integers: those that gain from it and lose little."""

import bisect
import functools
from collections.abc import Mapping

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
    format, quick = asked or "int16", meter.quicker()
    meter = meter if asked else quick
    if not (wide := (model := meter.model(head)).wide_layers()):
        why = "none is wide enough to gain" if model.describe().engine == "native" else "onnxruntime runs the head"
        return head, [f"no {format} layers: {why}"] if asked else []

    @functools.cache
    def drifts(meter: DriftMeter, layers: tuple[str, ...]) -> dict[str, float]:
        return meter.drifts({}, head.with_integer_layers(**{format: layers})) if layers else {}

    of_tables = {} if asked else meter.drifts(codecs, head)
    limits = {name: _SHARE_OF_TABLES * drift for name, drift in of_tables.items()}
    if limits and not any(limits.values()):
        return head, []

    def excess(meter: DriftMeter, layers: tuple[str, ...]) -> float:
        """Over the limit, for the output that is furthest past its own."""
        return max((x - limits.get(name, MAX_DRIFT) for name, x in drifts(meter, layers).items()), default=0.0)

    def drift(meter: DriftMeter, layers: tuple[str, ...]) -> str:
        return f"{max(drifts(meter, layers).values(), default=0.0):.2%}"

    suited = wide if asked == "int8" else meter.model(head.with_integer_layers(int16=wide)).describe().int16_layers
    kept, reasons = tuple(suited), dict.fromkeys(wide, "its inputs are raw numbers, or its weights too uneven")
    if excess(meter, kept) > 0:  # so keep as many as will fit, from the one that costs least
        ranked = sorted(suited, key=lambda layer: excess(quick, (layer,)))
        choices = [tuple(x for x in suited if x in ranked[:count]) for count in range(len(ranked))]
        kept = choices[bisect.bisect(choices, False, lo=1, key=lambda layers: excess(meter, layers) > 0) - 1]
        limit = f"{MAX_DRIFT:.0%}" if asked else "a quarter of the tables'"
        reasons |= {x: f"its drift alone is {drift(quick, (x,))}, and the limit for all is {limit}" for x in suited}
    note = f"{format} layers: {', '.join(map(printable, kept)) or 'none'}; "
    note += f"on {meter.rows}, the drift is {drift(meter, kept)} of the outputs' spread"
    note += f", beside {max(of_tables.values()):.2%} from the tables" if of_tables else ""
    others = [f"{printable(layer)} stays float: {why}" for layer, why in reasons.items() if layer not in kept]
    return head.with_integer_layers(**{format: kept}), [note, *others]
