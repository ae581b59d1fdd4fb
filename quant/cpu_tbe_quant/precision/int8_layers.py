"""Choosing the layers of a head that compute in 8-bit integers: those that gain from it and lose little."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cpu_tbe.errors import printable
from cpu_tbe.inputs.batch import Batch
from cpu_tbe.model.heads import Head
from cpu_tbe.model.model import Model
from cpu_tbe_quant.precision.original import Original
from cpu_tbe_quant.precision.rows_read import rows_read
from cpu_tbe_quant.precision.sample import Sample, take_excerpts
from cpu_tbe_quant.terminal import progress

# Of each output: its RMS drift, over its standard deviation among the rows. So much noise costs about 0.0003 of AUC.
MAX_DRIFT = 0.05
_GENERATED_ROWS = 512


def _generated(original: Original) -> Sample:
    """For a built-in head: one id in each bag, and standard normal numbers after their transform."""
    rng, inputs = np.random.default_rng(0), original.definition.inputs
    counts = [feature.rows or original.tables[feature.table].rows for feature in inputs.features.values()]
    ids = np.concatenate([rng.integers(count, size=_GENERATED_ROWS) for count in counts])
    dense = rng.standard_normal((_GENERATED_ROWS, len(inputs.dense_columns)), np.float32)
    features, columns = (tuple(range(count)) for count in (len(counts), dense.shape[1]))
    batch = Batch(_GENERATED_ROWS, features, (), ids, np.arange(len(ids) + 1), np.empty(0, np.float32), dense, columns)
    return Sample([batch], None, rows_read(original.tables, original.definition, [batch]))


def _listed(layers: Sequence[str]) -> str:
    return ", ".join(map(printable, layers))


def choose_int8_layers(original: Original, given: Sample | None) -> tuple[Head, list[str]]:
    """The head with them, and notes that say which they are and why the others are not."""
    head = original.definition.head
    assert head is not None
    sample = given or (original.generate() if original.generate else _generated(original))
    with progress("Choosing int8 layers", sum(t.rows * t.dim for t in original.tables.values())) as advance:
        tables = [excerpt.table() for excerpt in take_excerpts(original.tables, sample, advance).values()]
    exact = Model(tables, original.definition)
    if not (candidates := exact.layers_for_int8()):
        is_native = exact.describe().engine == "native"
        return head, [f"no int8 layers: {'none is wide enough to gain' if is_native else 'onnxruntime runs the head'}"]
    expected = sample.results(exact, check=False)
    finite = np.all([np.isfinite(values).all(axis=1) for values in expected.values()], axis=0)

    def drift(layers: Sequence[str]) -> float:
        """Of the output that drifts most. Rows that are all alike tell nothing, so any drift is then too much."""
        found = sample.results(Model(tables, replace(original.definition, head=head.with_int8(layers))), check=False)
        ratios = []
        for name, values in expected.items():
            wanted = values[finite].astype(np.float64)
            error, spread = (np.square(x).sum() for x in (found[name][finite] - wanted, wanted - wanted.mean(axis=0)))
            ratios.append(np.sqrt(error / spread) if spread else np.inf if error else 0.0)
        return float(np.nan_to_num(ratios, nan=np.inf, posinf=np.inf).max()) if finite.any() else np.inf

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
    rows = f"{sample.size:,} {'rows' if given else 'generated rows (--sample gives real ones)'}"
    notes = [f"int8 layers: {_listed(kept) or 'none'}; on {rows}, the drift is {total:.2%} of the outputs' spread"]
    notes += [
        f"{printable(layer)} stays float: the drift would be {value:.2%}, and the limit is {MAX_DRIFT:.0%}"
        for layer, value in refused.items()
    ]
    return head.with_int8(kept), notes
