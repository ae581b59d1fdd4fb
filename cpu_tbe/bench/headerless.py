"""int8x and int4x beside our own int8 and int4: their speed, and their error."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from cpu_tbe import TBE, Table
from cpu_tbe.bench.cases import Case, make_batch, make_tables, pooled_in_float64
from cpu_tbe.bench.options import Run
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, race, require_close
from cpu_tbe.system.arrays import Floats

_HEADLINE = [("int8x", 64), ("int4x", 128)]
_SHAPES = [*_HEADLINE, ("int8x", 128), ("int4x", 64)]
_CACHED_ROWS, _TABLES, _BAG = 2048, 8, 20
_EPOCHS, _PAIRS_PER_STEP, _RATE = 8, 1024, 0.05


def trained_embeddings(ratings: Path, dim: int, rng: np.random.Generator) -> Floats:
    """Users' and films' vectors, trained by Adagrad to rank a film that a user rated above a random one."""
    pairs = np.loadtxt(ratings, np.int64, delimiter=",", skiprows=1, usecols=(0, 1))
    users, films = (np.unique(column, return_inverse=True)[1] for column in pairs.T)
    films += users.max() + 1
    weights = rng.normal(0, 0.01, (films.max() + 1, dim)).astype(np.float32)
    squares = np.full_like(weights, 1e-20)
    for _ in range(_EPOCHS):
        for step in np.array_split(rng.permutation(len(users)), len(users) // _PAIRS_PER_STEP + 1):
            rows = np.stack([users[step], films[step], rng.integers(films.min(), len(weights), len(step))])
            user, rated, other = weights[rows]
            pull = 1 / (1 + np.exp((user * (rated - other)).sum(axis=1, keepdims=True)))
            touched, places = np.unique(rows.ravel(), return_inverse=True)
            gradient = np.zeros((len(touched), dim), np.float32)
            np.add.at(gradient, places, (pull * np.stack([rated - other, user, -user])).reshape(-1, dim))
            squares[touched] += gradient**2
            weights[touched] += _RATE * gradient / np.sqrt(squares[touched])
    return weights


def _error_ratio(format: str, weights: Floats) -> float:
    ours, plain = (Table.from_float("t", weights, name).to_float() - weights for name in (format, format[:-1]))
    return float(np.linalg.norm(ours) / np.linalg.norm(plain))


def _nanoseconds_per_row(case: Case, run: Run) -> list[float]:
    """Without a header, and with one."""
    rng, contenders = run.rng(), {}
    for format in (case.format, case.format[:-1]):
        tables, bags = make_tables(replace(case, format=format), rng), make_batch(case, rng)
        contenders[format] = Contender(TBE(tables, threads=run.threads).lookup)
        require_close(
            format, contenders[format].result(*bags), np.hstack(pooled_in_float64(tables, *bags)), 1e-4 * _BAG
        )
    timings = race(contenders, lambda: make_batch(case, rng), run.seconds)
    return [timing.p50 / (case.tables * case.batch * case.bag) * 1e9 for timing in timings.values()]


def headerless(
    run: Run,
    rows: Annotated[int, Option(min=1, max=2**31 - 1, help="In each table.")] = 2**20,
    ratings: Annotated[Path | None, Option(exists=True, dir_okay=False, help="MovieLens's CSV, to train on.")] = None,
) -> Report:
    """int8x and int4x beside our int8 and int4: speed in and out of cache, and error."""
    notes = [
        f"{_TABLES} tables of {rows:,} rows, or {_CACHED_ROWS:,} in cache; bags of {_BAG} ids, uniform unless stated.",
        f"The error is on {'embeddings trained on ' + ratings.name if ratings else 'synthetic normal values'}.",
    ]
    report, rng = Report(f"Rows without a header, {run.threads} thread(s)", notes), run.rng()
    weights = {
        dim: trained_embeddings(ratings, dim, rng) if ratings else rng.standard_normal((10_000, dim), np.float32)
        for dim in (64, 128)
    }
    for format, dim in _SHAPES:
        ours, plain = _nanoseconds_per_row(case := Case(format, _TABLES, rows, dim, _BAG), run)
        row = {"case": f"{format} dim {dim}", "ns/row": ours, "with a header": plain, "speedup": plain / ours}
        others = {"Zipf": replace(case, distribution="zipf"), "in cache": replace(case, rows=_CACHED_ROWS)}
        for name, other in others.items():
            ours, plain = _nanoseconds_per_row(other, run)
            row[f"speedup, {name}"] = plain / ours
        report.rows.append(row | {"RMS error over min-max's": _error_ratio(format, weights[dim])})
    headline = [row["speedup"] for row in report.rows[: len(_HEADLINE)]]
    report.summary["speedup of the first two, geometric mean"] = statistics.geometric_mean(headline)
    return report
