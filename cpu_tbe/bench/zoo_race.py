"""Imported models: `Model.predict` on NumPy columns, beside onnxruntime and OpenVINO on the same export."""

import contextlib
import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cpu_tbe.bench import RunOptions, WrongResult
from cpu_tbe.bench.cases import Distribution
from cpu_tbe.bench.checks import require_close
from cpu_tbe.bench.memory import added_megabytes
from cpu_tbe.bench.report import Report
from cpu_tbe.bench.timing import Contender, fastest, race, versus
from cpu_tbe.bench.zoo import Columns, ZooModel, export, quietly, with_context
from cpu_tbe.bench.zoo_modern import MODERN, hstu, split_columns, split_hstu
from cpu_tbe.bench.zoo_rechub import OTHERS, SIX
from cpu_tbe.bench.zoo_untuned import UNTUNED
from cpu_tbe.errors import unknown
from cpu_tbe.graph.onnx_runtime import import_onnxruntime
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array

_SPLIT = "split"  # HSTU, which only the peers get split by hand
_SMALL = SIX | OTHERS
_MODELS = _SMALL | MODERN | UNTUNED | {_SPLIT: hstu}
_GROUPS = {"six": [*SIX], "others": [*OTHERS], "modern": [*MODERN], "untuned": [*UNTUNED]} | {x: [x] for x in _MODELS}
_LARGE_BATCH = 65_536
_FLOAT_ERROR, _ROUNDED_ERROR = 1e-4, 0.1  # of a score, against PyTorch

Peer = tuple[Callable[[Any], Array], list[str]]  # it takes {name: array}, for these names


@dataclass(frozen=True)
class Workload:
    rows: int
    requests: Sequence[tuple[int, int]]  # each one's rows and users; if none, the usual ones for each model
    distribution: Distribution
    layers: str  # "default", or a dense format
    exports: Path | None


def measure(names: Sequence[str], workload: Workload, run: RunOptions) -> Report:
    """A name is a model's or a group's."""
    if wrong := [name for name in names if name not in _GROUPS]:
        raise unknown("model", wrong[0], _GROUPS)
    report = Report(
        f"Imported models, int8 tables, {workload.layers} layers, {workload.distribution} ids, {run.threads} thread(s)"
    )
    for name in dict.fromkeys(name for group in names for name in _GROUPS[group]):
        with tempfile.TemporaryDirectory() as folder:
            report.rows += _measure_model(name, Path(folder), workload, run)
    ratios: dict[str, list[float]] = {}
    for row in filter(lambda row: "speedup" in row, report.rows):
        ratios.setdefault(row["case"].split(", ", 1)[1], []).append(row["speedup"])
    for request, each in ratios.items():
        for figure, of in ("geometric mean", statistics.geometric_mean), ("median", statistics.median), ("worst", min):
            report.summary[f"speedup for {request}, {figure}"] = of(each)
    report.notes += [
        "Candidates have one user, whom we take in `context` and a peer repeats. No user is seen twice.",
        "The speedup is over the fastest peer, file and precision that gave PyTorch's scores."
        if run.peer
        else "The peers were not run.",
    ]
    return report


def _measure_model(name: str, scratch: Path, workload: Workload, run: RunOptions) -> Iterator[dict[str, Any]]:
    source, rng = ZooModel(_MODELS[name], workload.rows, run.seed), np.random.default_rng(run.seed)
    kept, example = workload.exports or scratch, source.sample(3, 3, rng)
    files = _exports(source.module, example, kept / ("hstu" if name == _SPLIT else name))
    model, converting = _converted(files[0], scratch / "1", workload.layers, run.threads)
    used = model.definition.inputs.used_columns()  # an exporter drops the others
    usual = [(1, 1), (500, 1)] if name in _SMALL else [(1, 1), (100, 1), (64, 64)]
    if name == _SPLIT:
        files = _exports(
            split_hstu(source.module), split_columns(example | {"uhistory": np.ones((1, 9), int)}), kept / name
        )
        usual = [(100, 1), (500, 1)]
    peers = dict(_peers(files, workload.layers, run.threads)) if run.peer else {}
    # Random weights give scores that lie close together, and a wrong answer must not pass for rounding.
    allowed = min(_ROUNDED_ERROR, source.scores(source.sample(16, 16, rng)).std(0).max() / 2)

    def make_input(batch: int, users: int) -> tuple[Columns]:
        return (source.sample(batch, users, rng, workload.distribution),)

    def ours(is_shared: bool, columns: Columns) -> tuple[Columns, ...]:
        taken = {name: columns[name] for name in used}
        return with_context(taken) if is_shared else (taken,)

    def theirs(names: list[str], columns: Columns) -> list[Columns]:
        return [split_columns(columns) if name == _SPLIT else {name: columns[name] for name in names}]

    for batch, users in workload.requests or usual:
        us, (sample,) = Contender(model.predict, partial(ours, batch > users)), make_input(batch, users)
        expected = source.scores(sample)
        require_close(f"our {name}", us.result(sample).reshape(expected.shape), expected, allowed)
        others = {label: Contender(call, partial(theirs, names)) for label, (call, names) in peers.items()}
        right = {label: peer for label, peer in others.items() if _is_right(label, peer, sample, expected)}
        timings = race({"us": us} | right, partial(make_input, batch, users), run.seconds)
        request = f"{users} users" if users > 1 else f"{batch} candidates" if batch > 1 else "one row"
        row: dict[str, Any] = {
            "case": f"{name}, {request}{' by hand' * (name == _SPLIT)}",
            "engine": model.describe().engine,
        }
        row |= versus(timings, "peer") | {
            "fastest peer": min(right, key=lambda x: timings[x].p50, default="peer -")[5:]
        }
        for engine in ("onnxruntime", "OpenVINO"):
            if best := fastest(timings, f"peer {engine}"):
                row[f"over {engine}"] = best.p50 / timings["us"].p50
        if name in _SMALL and batch > users and row["engine"] == "native" and sys.platform == "linux":
            large = us.convert(*make_input(_LARGE_BATCH, 1))
            row[f"MB for {_LARGE_BATCH:,}"] = added_megabytes(partial(model.predict, *large))
        yield row | {"convert s": converting}


def _exports(module: Any, example: Columns, folder: Path) -> list[Path]:
    script, dynamo = folder / "script.onnx", folder / "dynamo.onnx"
    if not script.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(RuntimeError):  # the newer exporter fails on some models
            export(module, example, dynamo, dynamo=True)
        export(module, example, script, dynamo=False)
    return [path for path in (script, dynamo) if path.exists()]


def _converted(file: Path, snapshot: Path, layers: str, threads: int) -> tuple[Model, float]:
    """And the seconds that the command took."""
    options = ["--format", "int8", *(["--dense-format", layers] if layers != "default" else [])]
    command, start = [sys.executable, "-m", "cpu_tbe", "convert", str(file), str(snapshot), *options], time.monotonic()
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise WrongResult(f"{file} did not convert: {done.stderr}")
    seconds = time.monotonic() - start
    return Model.load(snapshot, threads=threads, verify=True), seconds


def _is_right(label: str, peer: Contender, sample: Columns, expected: Array) -> bool:
    """Some exports fail at some batch sizes. A peer then races with the other."""
    try:
        error = np.abs(peer.result(sample).reshape(expected.shape) - expected).max()
    except Exception:  # the peers' errors share no base class
        return False
    return bool(error <= (_FLOAT_ERROR if " f32 " in label else _ROUNDED_ERROR))


def _peers(files: Sequence[Path], layers: str, threads: int) -> Iterator[tuple[str, Peer]]:
    ways: dict[str, Callable[[Path, int], Peer]] = {"onnxruntime f32": _onnxruntime}
    ways |= {"onnxruntime int8": _onnxruntime_int8} if layers == "int8" else {}
    if importlib.util.find_spec("openvino"):
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it reports to an outside host
        import openvino

        default = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
        ways |= {f"OpenVINO {x}": partial(_openvino, x) for x in ("f32", "f32" if layers == "fp32" else default)}
    for file in files:
        for name, way in ways.items():
            with contextlib.suppress(Exception):  # likewise, some do not load
                yield f"peer {name} {file.stem}", way(file, threads)


def _onnxruntime(file: Path, threads: int) -> Peer:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda given: session.run(None, given)[0], [declared.name for declared in session.get_inputs()]


def _onnxruntime_int8(file: Path, threads: int) -> Peer:
    import_onnxruntime()
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    if not (quantized := file.with_suffix(".int8.onnx")).exists():
        graph = onnx.load(file)
        del graph.graph.value_info[:]  # they go stale when the quantizer transposes a weight
        # A scale for each channel fails on weights of three axes. Without VNNI, 8 bits of weight saturate the sums.
        per_channel = all(len(weight.dims) < 3 for weight in graph.graph.initializer)
        with quietly():
            quantize_dynamic(graph, quantized, ["MatMul", "LSTM"], per_channel=per_channel, reduce_range=True)
    return _onnxruntime(quantized, threads)


def _openvino(precision: str, file: Path, threads: int) -> Peer:
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    compiled = openvino.Core().compile_model(str(file), "CPU", settings)
    infer = partial(compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)
    return lambda given: infer([*given.values()])[0], [declared.any_name for declared in compiled.inputs]
