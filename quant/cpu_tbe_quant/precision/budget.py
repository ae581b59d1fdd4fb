"""Choosing a format for each table, so that together they fit a size with the least harm."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.errors import BadValue, shown
from cpu_tbe.formats import BY_NAME
from cpu_tbe.system.sizes import parse_size
from cpu_tbe_quant.errors import BudgetError
from cpu_tbe_quant.precision.drift import DriftMeter
from cpu_tbe_quant.precision.original import Original
from cpu_tbe_quant.precision.sample import Sample, side_by_side
from cpu_tbe_quant.precision.widening import why_ruined
from cpu_tbe_quant.tables.original_table import Advance, OriginalTable
from cpu_tbe_quant.terminal import progress, size_text

SAMPLE_ROWS = 20_000
_MAX_FRONTIER = 20_000  # partial plans kept; up to this many, the search is exact
# Those without a header are slower in cache, and on some CPUs everywhere, so they must be asked for by name.
_FORMATS = [name for name, format in BY_NAME.items() if not format.block]

Formats = dict[str, str]  # by table
Costs = dict[str, dict[str, float]]  # by table, then by format: the mean squared error that it adds
ErrorOf = Callable[[Mapping[str, RowCodec]], float]  # the same, for some tables together; infinite if one is ruined


def fit_budget(original: Original, size: str, method: str, sample: Sample | None) -> tuple[dict[str, RowCodec], str]:
    """Also a note for the user. The size covers the tables' rows. A table whose config gives a format keeps it."""
    tables, budget = original.tables, parse_size(size, "--budget")
    codecs = {name: {f: table.codec(f, method) for f in _candidates(table)} for name, table in tables.items()}
    sizes = {name: {f: tables[name].rows * codec.row_bytes for f, codec in codecs[name].items()} for name in tables}
    _check_reachable(sizes, budget)
    values = sum(table.rows * table.dim * (1 if sample else len(codecs[name])) for name, table in tables.items())
    with progress("Choosing formats", values) as advance:
        error_of = _drift(original, sample, advance) if sample else _weight_error(original, advance)
        costs = {name: dict(_costs(tables[name], codecs[name], error_of)) for name in tables}

    def chosen(plan: Formats) -> dict[str, RowCodec]:
        return {name: codecs[name][format] for name, format in plan.items()}

    def nbytes(plan: Formats) -> int:
        return sum(sizes[name][format] for name, format in plan.items())

    singles = {format: {name: tables[name].config.format or format for name in tables} for format in _FORMATS}
    sizes = {name: {format: sizes[name][format] for format in costs[name]} for name in tables}
    _check_reachable(sizes, budget, ", leaving out those that would ruin a table or cannot hold its values")
    plans = {"mixed": cheapest_within(sizes, costs, budget)}
    plans |= {f: x for f, x in singles.items() if all(x[name] in costs[name] for name in x) and nbytes(x) <= budget}
    # Tables' drifts add up only roughly, so each plan is measured whole before one is preferred.
    errors = {key: math.sqrt(error_of(chosen(plan))) for key, plan in plans.items()}
    best = plans[min(errors, key=errors.__getitem__)]
    measure = "weight error" if not sample else "score drift" if original.definition.head else "embedding drift"
    note = f"the tables take {size_text(nbytes(best))} of {size_text(budget)}; RMS {measure} {min(errors.values()):.2e}"
    note += f" on {sample.size:,} rows" if sample else ""
    if single := min((format for format in singles if format in errors), key=errors.__getitem__, default=None):
        note += f", against {errors[single]:.2e} for the best single format that fits, {single}"
    return chosen(best), note


def _costs(table: OriginalTable, codecs: Mapping[str, RowCodec], error_of: ErrorOf) -> Iterator[tuple[str, float]]:
    for format, codec in codecs.items():
        try:
            if (error := error_of({table.name: codec})) < math.inf:
                yield format, error
        except BadValue:
            if format == "fp32" or len(codecs) == 1:  # otherwise only this format is too narrow
                table.measured(codec)  # raises the same, with the row's true number
                raise


def _candidates(table: OriginalTable) -> list[str]:
    return [table.config.format] if table.config.format else _FORMATS


def _check_reachable(sizes: Mapping[str, Mapping[str, int]], budget: int, why: str = "") -> None:
    if (least := sum(min(by_format.values()) for by_format in sizes.values())) > budget:
        raise BudgetError(
            f"the tables cannot fit {size_text(budget)}: in their smallest formats they take {least:,} bytes{why}"
        )


def cheapest_within(sizes: Mapping[str, Mapping[str, int]], costs: Costs, budget: int) -> Formats:
    """A multiple-choice knapsack. Table by table, keep the plans that no other beats on both size and cost."""
    size, cost, trail = np.zeros(1, np.int64), np.zeros(1), []
    budget = min(budget, sum(max(by_format.values()) for by_format in sizes.values()))  # within int64
    reserved = sum(min(by_format.values()) for by_format in sizes.values())
    for name, by_format in costs.items():
        reserved -= min(sizes[name].values())
        size = np.add.outer(size, [sizes[name][format] for format in by_format]).ravel()
        cost = np.add.outer(cost, list(by_format.values())).ravel()
        kept = np.lexsort((cost, size))
        kept = kept[size[kept] <= budget - reserved]
        kept = kept[np.diff(np.minimum.accumulate(cost[kept]), prepend=np.inf) < 0]
        if len(kept) > _MAX_FRONTIER:
            kept = kept[np.linspace(0, len(kept) - 1, _MAX_FRONTIER).round().astype(np.int64)]
        size, cost = size[kept], cost[kept]
        trail.append((name, list(by_format), kept))
    plan, at = {}, len(size) - 1
    for name, formats, kept in reversed(trail):
        at, option = divmod(int(kept[at]), len(formats))
        plan[name] = formats[option]
    return dict(reversed(plan.items()))


def _weight_error(original: Original, advance: Advance) -> ErrorOf:
    values = sum(table.rows * table.dim for table in original.tables.values())

    @functools.cache
    def alone(codec: RowCodec) -> float:
        tally = original.tables[codec.table].measured(codec, advance)
        return math.inf if why_ruined(original, codec, tally) else tally.squared_error / values

    return lambda codecs: sum(map(alone, codecs.values()))


def _drift(original: Original, sample: Sample, advance: Advance) -> ErrorOf:
    tables, head = original.tables, original.definition.head
    if unread := [name for name, table in tables.items() if not table.config.format and not len(sample.ids[name])]:
        raise BudgetError(
            f"no row of --sample reads table {shown(unread[0])}, so it cannot tell which format would do; add rows "
            f'that do, or put a format under [tables."{unread[0]}"] in a --config'
        )
    meter = DriftMeter(original, sample, advance)
    expected = sample.results(meter.model(head))

    def drift(codecs: Mapping[str, RowCodec]) -> float:
        rows = meter.rounded({name: codec for name, codec in codecs.items() if not tables[name].keeps(codec)})
        before, after = side_by_side(expected, sample.results(meter.model(head, rows)))
        return float(np.square(after - before, dtype=np.float64).mean())

    return drift
