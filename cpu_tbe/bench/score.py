"""Scoring whole files: beside TorchRec, beside its own parts alone, on more cores, and on ten times the rows."""

import functools
import importlib.util
import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from cpu_tbe.batch.job import Job, JobOptions
from cpu_tbe.batch.local import run_locally
from cpu_tbe.bench import SEED
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.dlrm import SHAPES, our_model, random_state, torchrec_model
from cpu_tbe.bench.memory import peak_megabytes
from cpu_tbe.bench.report import Report
from cpu_tbe.errors import InvalidInput
from cpu_tbe.model.model import Model
from cpu_tbe.snapshot.root import Root
from cpu_tbe.system.arrays import Array
from cpu_tbe.system.cgroups import usable_cpus

_SHAPE = SHAPES["small"]
_COLUMNS = _SHAPE.inputs().columns or []
_SAMPLE_ROWS = 10_000
_PEER_ROWS = 100_000  # its converter holds a whole file in Python lists
_BATCH = 2048


def _synthetic_lines() -> list[bytes]:
    """Criteo's layout, with about its share of empty fields and its lengths of number."""
    rng = np.random.default_rng(SEED)
    dense = (rng.lognormal(2, 2, (_SAMPLE_ROWS, _SHAPE.dense)).astype(int)).astype(str)
    sparse = np.char.mod("%08x", rng.zipf(1.15, (_SAMPLE_ROWS, _SHAPE.sparse)) * 2654435761 % 2**32)
    dense[rng.random(dense.shape) < 0.21], sparse[rng.random(sparse.shape) < 0.11] = "", ""
    rows = np.hstack([rng.integers(0, 2, (_SAMPLE_ROWS, 1)).astype(str), dense, sparse]).tolist()
    return ["\t".join(row).encode() + b"\n" for row in rows]


def _lines_of(path: Path) -> list[bytes]:
    with path.open("rb") as file:
        lines = [line.rstrip(b"\r\n") + b"\n" for line in itertools.islice(file, _PEER_ROWS)]
    if not lines or any(line.count(b"\t") != len(_COLUMNS) - 1 for line in lines):
        raise InvalidInput(f"{path} is not in Criteo's raw layout: {len(_COLUMNS)} tab-separated fields, no header")
    return lines


def _repeated(lines: list[bytes], rows: int, path: Path) -> Path:
    with path.open("wb") as file:
        file.writelines(itertools.repeat(b"".join(lines), rows // len(lines)))
        file.writelines(lines[: rows % len(lines)])
    return path


def _arrow_batches(path: Path) -> Any:
    """Arrow's own streaming readers, on one thread, with the types declared."""
    if path.suffix == ".parquet":
        return pq.ParquetFile(path).iter_batches(8192, use_threads=False)
    types = {name: pa.string() if name in _SHAPE.tables else pa.int64() for name in _COLUMNS}
    return pa.csv.open_csv(
        path,
        pa.csv.ReadOptions(use_threads=False, column_names=_COLUMNS),
        pa.csv.ParseOptions(delimiter="\t"),
        pa.csv.ConvertOptions(column_types=types),
    )


def _as_parquet(path: Path) -> Path:
    pq.write_table(_arrow_batches(path).read_all(), path.with_suffix(".parquet"), row_group_size=1 << 17)
    return path.with_suffix(".parquet")


# Each contender gets ready, and returns the work to time: a function of the input file.
def _job(model: Path, cores: int) -> Callable[[Path], object]:
    engine = functools.partial(run_locally, threads=cores)
    return lambda path: Job(JobOptions(model, str(path), f"{path}.out.csv")).run(engine)


def _arrow_alone() -> Callable[[Path], object]:
    return lambda path: sum(map(len, _arrow_batches(path)))


def _model_alone(folder: Path, sample: Path, rows: dict[Path, int]) -> Callable[[Path], object]:
    model, table = Model.load(folder, threads=1, verify=True), _arrow_batches(sample).read_all().combine_chunks()

    def predict(path: Path) -> None:
        done = 0
        while done < rows[path]:
            done += len(model.predict(table.slice(done % len(table), min(4096, rows[path] - done))))

    return predict


def _torchrec() -> Callable[[Path], Array]:
    import torch
    from torchrec import KeyedJaggedTensor
    from torchrec.datasets.criteo import BinaryCriteoUtils

    torch.set_num_threads(1)
    model = torchrec_model(_SHAPE, random_state(_SHAPE))

    def score(path: Path) -> Array:
        names = [f"{path}.{part}.npy" for part in ("dense", "sparse", "labels")]
        BinaryCriteoUtils.tsv_to_npys(str(path), *names)
        dense, sparse, scores = torch.from_numpy(np.load(names[0])), np.load(names[1]) % _SHAPE.rows, []
        with torch.inference_mode():
            for start in range(0, len(dense), _BATCH):
                ids = torch.from_numpy(sparse[start : start + _BATCH].T.astype(np.int32).ravel())
                bags = KeyedJaggedTensor(list(_SHAPE.tables), ids, lengths=torch.ones_like(ids))
                scores.append(model(dense[start : start + _BATCH], bags).sigmoid().ravel())
        return np.asarray(torch.cat(scores))

    return score


def _timed(ready: Callable[[], Callable[[Path], object]], small: Path, path: Path) -> tuple[float, float]:
    work = ready()
    work(small)
    start = time.perf_counter()
    work(path)
    return time.perf_counter() - start, peak_megabytes()


def _pin(cores: int) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])


def _in_new_process(cores: int, *arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _pin, (cores,)) as pool:
        return pool.submit(_timed, *arguments).result()


def measure(data: Path | None, model: Path | None, rows: int, long_rows: int, runs: int, peer: bool) -> Report:
    lines = _lines_of(data) if data else _synthetic_lines()
    origin = f"rows of {data.name}" if data else "synthetic rows"
    report = Report(f"Files to scores: {origin}, repeated; {'the given' if model else 'a synthetic small'} DLRM")
    cores = min(2, usable_cpus())
    with tempfile.TemporaryDirectory(prefix="cpu-tbe-bench-") as name:
        folder = Path(name)
        if model is None:
            our_model(_SHAPE, random_state(_SHAPE)).save(model := folder / "model")
        model = Root(model).newest().folder
        small = _repeated(lines, len(lines), folder / "small.tsv")
        tsv = _repeated(lines, rows, folder / "rows.tsv")
        expected = Model.load(model).predict(_arrow_batches(small).read_all())
        sizes, parquet = {small: len(expected), tsv: rows}, _as_parquet(tsv)
        sizes[parquet], warm_up = rows, {".tsv": small, ".parquet": _as_parquet(small)}

        best: dict[tuple[str, int, Path], dict[str, Any]] = {}

        def case(name: str, path: Path, cores: int, ready: Any, *arguments: Any) -> dict[str, Any]:
            """The figures of its fastest run so far."""
            seconds, peak = _in_new_process(cores, functools.partial(ready, *arguments), warm_up[path.suffix], path)
            if ready is _job:
                found = np.asarray(pa.csv.read_csv(f"{path}.out.csv")["score"], np.float32)
                require_close(name, found, np.resize(expected, sizes[path]), 0)
            row = best.setdefault((name, cores, path), {"case": name, "cores": cores, "rows": sizes[path]})
            if seconds < row.get("seconds", np.inf):
                row |= {"seconds": seconds, "rows a second": sizes[path] / seconds, "peak MB": peak}
            return row

        rate, summary, ours = "rows a second", report.summary, {}
        for _ in range(runs):  # in turns, so that a drifting machine affects all alike
            alone = case("model alone, from Arrow columns", tsv, 1, _model_alone, model, small, sizes)
            for kind, path in (("TSV", tsv), ("Parquet", parquet)):
                ours[kind] = one = case(f"{kind} to scores", path, 1, _job, model, 1)
                if cores > 1:
                    two = case(f"{kind} to scores", path, cores, _job, model, cores)
                    summary[f"{kind}, two cores against one"] = two[rate] / one[rate]
                slower = min(case(f"Arrow alone reads {kind}", path, 1, _arrow_alone)[rate], alone[rate])
                summary[f"{kind}, against the slower of Arrow and the model"] = one[rate] / slower
        if peer and importlib.util.find_spec("torchrec"):
            path = _repeated(lines, min(rows, _PEER_ROWS), folder / "peer.tsv")
            sizes[path] = min(rows, _PEER_ROWS)
            for _ in range(runs):
                theirs = case("TorchRec's converter and int8 model", path, 1, _torchrec)
            summary["TSV on one core, against TorchRec"] = ours["TSV"][rate] / theirs[rate]
            report.notes.append("TorchRec runs the synthetic small DLRM, and writes no scores.")
        if long_rows:
            short = case("TSV to scores, one run", tsv, cores, _job, model, cores)
            path = _repeated(lines, long_rows, folder / "long.tsv")
            sizes[path] = long_rows
            long = case("TSV to scores, one run", path, cores, _job, model, cores)
            for figure in ("seconds", "peak MB"):
                summary[f"{figure}, {long_rows:,} rows against {rows:,}"] = long[figure] / short[figure]
    report.rows = list(best.values())
    report.notes.append(
        "Each run is a process of its own, timed after a small first file. Ours is the whole job: loading the model, "
        "AUC and a synced CSV included. Every score it wrote was checked against Model.predict."
    )
    return report
