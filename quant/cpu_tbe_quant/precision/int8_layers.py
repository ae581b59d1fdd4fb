"""Choosing the layers of a head that compute in 8-bit integers: those that gain from it and lose little."""

from collections.abc import Sequence
from dataclasses import replace

from cpu_tbe.errors import printable
from cpu_tbe.model.heads import Head
from cpu_tbe.model.model import Model
from cpu_tbe_quant.precision.drift import MAX_DRIFT, generated_sample, relative_drift
from cpu_tbe_quant.precision.original import Original
from cpu_tbe_quant.precision.sample import Sample, take_excerpts
from cpu_tbe_quant.terminal import progress


def _listed(layers: Sequence[str]) -> str:
    return ", ".join(map(printable, layers))


def choose_int8_layers(original: Original, given: Sample | None) -> tuple[Head, list[str]]:
    """The head with them, and notes that say which they are and why the others are not."""
    head = original.definition.head
    assert head is not None
    sample = given or generated_sample(original)
    with progress("Choosing int8 layers", sum(t.rows * t.dim for t in original.tables.values())) as advance:
        tables = [excerpt.table() for excerpt in take_excerpts(original.tables, sample, advance).values()]
    exact = Model(tables, original.definition)
    if not (candidates := exact.layers_for_int8()):
        is_native = exact.describe().engine == "native"
        return head, [f"no int8 layers: {'none is wide enough to gain' if is_native else 'onnxruntime runs the head'}"]
    expected = sample.results(exact, check=False)

    def drift(layers: Sequence[str]) -> float:
        found = sample.results(Model(tables, replace(original.definition, head=head.with_int8(layers))), check=False)
        return max(relative_drift(values, found[name]) for name, values in expected.items())

    kept, total, refused = candidates, drift(candidates), {}
    if total > MAX_DRIFT:
        alone, kept, total = {layer: drift([layer]) for layer in candidates}, [], 0.0
        for layer in sorted(candidates, key=alone.__getitem__):
            together = drift([*kept, layer]) if kept and alone[layer] <= MAX_DRIFT else alone[layer]
            if together <= MAX_DRIFT:
                kept, total = [*kept, layer], together
            else:
                refused[layer] = together
    kept = [layer for layer in candidates if layer in kept]
    rows = f"{sample.size:,} {'rows' if given else 'generated rows'}"
    notes = [f"int8 layers: {_listed(kept) or 'none'}; on {rows}, the drift is {total:.2%} of the outputs' spread"]
    notes += [
        f"{printable(layer)} stays float: the drift would be {value:.2%}, and the limit is {MAX_DRIFT:.0%}"
        for layer, value in refused.items()
    ]
    return head.with_int8(kept), notes
