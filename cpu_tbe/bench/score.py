"""Scoring whole files: beside TorchRec, beside its own parts alone, on more cores, and on ten times the rows."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from typer import Option

from cpu_tbe import Model
from cpu_tbe.batch.job import Job, JobOptions
from cpu_tbe.batch.local import run_locally
from cpu_tbe.bench import SEED, has
from cpu_tbe.bench.dlrm import SHAPES, our_model, random_state, torchrec_model
from cpu_tbe.bench.lab import Lab
from cpu_tbe.bench.memory import peak_megabytes
from cpu_tbe.bench.options import Peer
from cpu_tbe.bench.report import Report, Row
from cpu_tbe.bench.timing import in_new_process, require_close, seconds_of
from cpu_tbe.errors import InvalidInput
from cpu_tbe.snapshot.root import Root
from cpu_tbe.system.arrays import Array
from cpu_tbe.system.cgroups import usable_cpus

_SHAPE = SHAPES["small"]
_COLUMNS = _SHAPE.inputs().columns or []
_SAMPLE_ROWS = 10_000
_PEER_ROWS = 100_000  # its converter holds a whole file in Python lists
_BATCH = 2048
_RATE = "rows a second"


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


# Each contender gets ready, and returns the work to time: a function of the input file.
def _job(model: Path, cores: int) -> Callable[[Path], object]:
    engine = partial(run_locally, threads=cores)
    return lambda path: Job(JobOptions(model, str(path), f"{path}.out.csv")).run(engine)


def _arrow_alone() -> Callable[[Path], object]:
    return lambda path: sum(map(len, _arrow_batches(path)))


def _model_alone(folder: Path, sample: Path) -> Callable[[Path], object]:
    model, table = Model.load(folder, threads=1, verify=True), _arrow_batches(sample).read_all().combine_chunks()

    def predict(path: Path) -> None:
        done, rows = 0, int(path.stem)
        while done < rows:
            done += len(model.predict(table.slice(done % len(table), min(4096, rows - done))))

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
    (work := ready())(small)
    return seconds_of(work, path), peak_megabytes()


def score(
    data: Annotated[Path | None, Option(help="A raw Criteo TSV to repeat; by default synthetic rows.")] = None,
    model: Annotated[Path | None, Option(help="A snapshot for Criteo's columns; by default synthetic.")] = None,
    rows: Annotated[int, Option(min=1, help="In each timed file.")] = 1_000_000,
    long_rows: Annotated[int, Option(min=0, help="In the long job, at 240 bytes of disk each.")] = 10_000_000,
    runs: Annotated[int, Option(min=1, help="Of each case; the fastest counts.")] = 3,
    peer: Peer = True,
) -> Report:
    """Files to scores, beside TorchRec, Arrow's readers and the model alone."""
    lines, origin = (_lines_of(data), f"rows of {data.name}") if data else (_synthetic_lines(), "synthetic rows")
    note = (
        "Each run is a process of its own, timed after a small first file. Ours is the whole job: loading the model, "
        "AUC and a synced CSV included. Every score it wrote was checked against Model.predict."
    )
    title = f"Files to scores: {origin}, repeated; {'the given' if model else 'a synthetic small'} DLRM"
    report, cores, best = Report(title, [note], plotted=_RATE), min(2, usable_cpus()), dict[object, Row]()
    with Lab() as lab:
        model = Root(model).newest().folder if model else lab.save("model", our_model(_SHAPE))

        def file(count: int, suffix: str) -> Path:
            """Named for its number of rows."""
            if not (path := lab.folder / f"{count}{suffix}").exists():
                if suffix == ".parquet":
                    pq.write_table(_arrow_batches(file(count, ".tsv")).read_all(), path, row_group_size=1 << 17)
                else:
                    with path.open("wb") as text:
                        text.writelines(itertools.islice(itertools.cycle(lines), count))
            return path

        def case(name: str, count: int, suffix: str, cores: int, ready: Any, *arguments: Any) -> Row:
            """The figures of its fastest run so far."""
            files = file(len(lines), suffix), file(count, suffix)
            seconds, peak = in_new_process(_timed, partial(ready, *arguments), *files, cores=cores)
            if ready is _job:
                found = np.asarray(pa.csv.read_csv(f"{files[1]}.out.csv")["score"], np.float32)
                require_close(name, found, np.resize(expected, count), 0)
            row = best.setdefault((name, cores, count), {"case": name, "cores": cores, "rows": count})
            if seconds < row.get("seconds", np.inf):
                row |= {"seconds": seconds, _RATE: count / seconds, "peak MB": peak}
            return row

        expected = Model.load(model).predict(_arrow_batches(sample := file(len(lines), ".tsv")).read_all())
        summary, ours = report.summary, {}
        for _ in range(runs):  # in turns, so that a drifting machine affects all alike
            alone = case("model alone, from Arrow columns", rows, ".tsv", 1, _model_alone, model, sample)[_RATE]
            for kind, suffix in (("TSV", ".tsv"), ("Parquet", ".parquet")):
                ours[kind] = one = case(f"{kind} to scores", rows, suffix, 1, _job, model, 1)[_RATE]
                if cores > 1:
                    two = case(f"{kind} to scores", rows, suffix, cores, _job, model, cores)[_RATE]
                    summary[f"{kind}, two cores against one"] = two / one
                reading = case(f"Arrow alone reads {kind}", rows, suffix, 1, _arrow_alone)[_RATE]
                summary[f"{kind}, against the slower of Arrow and the model"] = one / min(reading, alone)
            if peer and has("torchrec"):
                name = "TorchRec's converter and synthetic int8 model, writing no scores"
                theirs = case(name, min(rows, _PEER_ROWS), ".tsv", 1, _torchrec)[_RATE]
                summary["TSV on one core, against TorchRec"] = ours["TSV"] / theirs
        if long_rows:
            short, long = (case("TSV, one run", n, ".tsv", cores, _job, model, cores) for n in (rows, long_rows))
            for figure in ("seconds", "peak MB"):
                summary[f"{figure}, {long_rows:,} rows against {rows:,}"] = long[figure] / short[figure]
    report.rows = list(best.values())
    return report
