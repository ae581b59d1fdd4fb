"""Choosing a format for each table, so that together they fit a size with the least harm."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from cpu_tbe.embedding.change import Updates
from cpu_tbe.embedding.codec import RowCodec
from cpu_tbe.embedding.table import Table
from cpu_tbe.errors import BadValue, shown
from cpu_tbe.formats import BY_NAME
from cpu_tbe.model.model import Model
from cpu_tbe_quant.errors import BudgetError
from cpu_tbe_quant.precision.original import Original
from cpu_tbe_quant.precision.sample import Sample, side_by_side, take_excerpts
from cpu_tbe_quant.precision.widening import why_ruined
from cpu_tbe_quant.tables.original_table import Advance, ErrorTally, OriginalTable
from cpu_tbe_quant.terminal import size_text

SAMPLE_ROWS = 20_000
_MAX_FRONTIER = 20_000  # partial plans kept; up to this many, the search is exact

Formats = dict[str, str]  # by table
Costs = dict[str, dict[str, float]]  # by table, then by format: the mean squared error that it adds


@dataclass(frozen=True)
class Choice:
    codecs: dict[str, RowCodec]
    nbytes: int
    measure: str
    error: float  # the root mean square of the measure
    single: tuple[str, float] | None  # the best single format that fits, and its error


def values_to_read(original: Original, sampled: bool) -> int:
    """What `advance` will add up to."""
    return sum(t.rows * t.dim * (1 if sampled else len(_candidates(t))) for t in original.tables.values())


def fit_budget(
    original: Original, budget: int, method: str, sample: Sample | None, advance: Advance = lambda values: None
) -> Choice:
    """The budget covers the tables' rows. A table whose config gives a format keeps it."""
    tables = original.tables
    codecs = {name: {f: table.codec(f, method) for f in _candidates(table)} for name, table in tables.items()}
    sizes = {name: {f: tables[name].rows * codec.row_bytes for f, codec in codecs[name].items()} for name in tables}
    _check_reachable(sizes, budget)
    costs, together = _drift(original, codecs, sample, advance) if sample else _weight_error(original, codecs, advance)
    measure = "weight error" if not sample else "score drift" if original.definition.head else "embedding drift"
    while True:
        choice = _choose(tables, codecs, costs, together, budget, measure)
        # A sample's rows may suit a format that refuses others.
        refused = [name for name, codec in choice.codecs.items() if sample and not _holds(tables[name], codec)]
        if not refused:
            return choice
        for name in refused:
            del costs[name][choice.codecs[name].format.name]


def _holds(table: OriginalTable, codec: RowCodec) -> bool:
    """Only the formats without headers refuse rows of ordinary size, so only they are worth a pass over the table."""
    try:
        for _ in table.encoded(codec) if codec.format.block and not table.config.format else ():
            pass
    except BadValue:
        return False
    return True


def _choose(
    tables: Mapping[str, OriginalTable],
    codecs: Mapping[str, Mapping[str, RowCodec]],
    costs: Costs,
    together: Callable[[Formats], float],
    budget: int,
    measure: str,
) -> Choice:
    sizes = {name: {f: tables[name].rows * codecs[name][f].row_bytes for f in costs[name]} for name in costs}
    _check_reachable(sizes, budget, ", leaving out those that would ruin a table or cannot hold its values")

    def nbytes(formats: Formats) -> int:
        return sum(sizes[name][format] for name, format in formats.items())

    # Tables' drifts add up only roughly, so each plan is measured whole before one is preferred.
    singles = {format: {name: tables[name].config.format or format for name in tables} for format in BY_NAME}
    errors = {
        format: together(plan)
        for format, plan in singles.items()
        if all(plan[name] in costs[name] for name in plan) and nbytes(plan) <= budget
    }
    best, single = cheapest_within(sizes, costs, budget), min(errors, key=errors.__getitem__, default=None)
    error = together(best)
    if single and errors[single] < error:
        best, error = singles[single], errors[single]
    chosen = {name: codecs[name][format] for name, format in best.items()}
    best_single = (single, math.sqrt(errors[single])) if single else None
    return Choice(chosen, nbytes(best), measure, math.sqrt(error), best_single)


def _candidates(table: OriginalTable) -> list[str]:
    suited = [name for name, format in BY_NAME.items() if format.suits(table.dim)]
    return [table.config.format] if table.config.format else suited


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


def _weight_error(
    original: Original, codecs: Mapping[str, Mapping[str, RowCodec]], advance: Advance
) -> tuple[Costs, Callable[[Formats], float]]:
    values = sum(table.rows * table.dim for table in original.tables.values())
    costs: Costs = {name: {} for name in codecs}
    for name, by_format in codecs.items():
        for format, codec in by_format.items():
            tally = ErrorTally(codec.dim)
            try:
                for block in original.tables[name].encoded(codec, tally):
                    advance(len(block) * codec.dim)
                if not why_ruined(original, codec, tally):
                    costs[name][format] = tally.squared_error / values
            except BadValue:
                if format == "fp32" or len(by_format) == 1:  # otherwise only this format is too narrow
                    raise
    return costs, lambda formats: sum(costs[name][format] for name, format in formats.items())


def _drift(
    original: Original, codecs: Mapping[str, Mapping[str, RowCodec]], sample: Sample, advance: Advance
) -> tuple[Costs, Callable[[Formats], float]]:
    if unread := [name for name, formats in codecs.items() if len(formats) > 1 and not len(sample.ids[name])]:
        raise BudgetError(
            f"no row of --sample reads table {shown(unread[0])}, so it cannot tell which format would do; add rows "
            f'that do, or put a format under [tables."{unread[0]}"] in a --config'
        )
    excerpts = take_excerpts(original.tables, sample, advance)
    exact = {name: excerpt.table() for name, excerpt in excerpts.items()}
    variants: dict[str, dict[str, Table]] = {name: {} for name in codecs}
    for name, by_format in codecs.items():
        table, excerpt = original.tables[name], excerpts[name]
        for format, codec in by_format.items():
            try:
                variants[name][format] = exact[name] if table.keeps(codec) else excerpt.table(format, codec.method)
            except BadValue:
                if len(by_format) == 1:
                    for _ in table.encoded(codec):  # raises the same, with the row's true number
                        pass

    model = Model([excerpt.table() for excerpt in excerpts.values()], original.definition)
    expected = sample.results(model)

    def rows_of(tables: Mapping[str, Table]) -> Updates:
        return {name: (sample.ids[name], table.to_float()[: len(sample.ids[name])]) for name, table in tables.items()}

    def drift(formats: Formats) -> float:
        """With the rows of these tables as those formats would give them back."""
        model.update(rows_of({name: variants[name][format] for name, format in formats.items()}))
        error = float(np.square(np.subtract(*side_by_side(expected, sample.results(model)), dtype=np.float64)).mean())
        model.update(rows_of({name: exact[name] for name in formats}))
        return error

    return {name: {format: drift({name: format}) for format in tried} for name, tried in variants.items()}, drift
