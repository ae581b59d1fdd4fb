"""Imported models: `Model.predict` on NumPy columns, beside onnxruntime and OpenVINO on the same export."""

import contextlib
import importlib.util
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from cpu_tbe.bench.zoo import OTHERS, SIX, ZooModel, quietly
from cpu_tbe.errors import unknown
from cpu_tbe.graph.onnx_runtime import import_onnxruntime
from cpu_tbe.model.model import Model
from cpu_tbe.system.arrays import Array

Columns = dict[str, Array]
_LARGE_BATCH = 65_536
_FLOAT_ERROR, _INT8_ERROR = 1e-4, 0.1  # of a score, against PyTorch


@dataclass(frozen=True)
class Workload:
    rows: int
    batches: Sequence[int]
    distribution: Distribution
    int8_layers: bool


def measure(names: Sequence[str], workload: Workload, run: RunOptions) -> Report:
    """A name is a model's, or "six" or "others"."""
    groups = {"six": [*SIX], "others": [*OTHERS]} | {name: [name] for name in SIX | OTHERS}
    if wrong := [name for name in names if name not in groups]:
        raise unknown("model", wrong[0], groups)
    layers = "int8" if workload.int8_layers else "float"
    report = Report(
        f"Imported models, int8 tables, {layers} layers, {workload.distribution} ids, {run.threads} thread(s)"
    )
    for name in dict.fromkeys(name for group in names for name in groups[group]):
        with tempfile.TemporaryDirectory() as folder:
            report.rows += _measure_model(name, Path(folder), workload, run)
    for batch in workload.batches:
        if ratios := [row["speedup"] for row in report.rows if row["batch"] == batch and "speedup" in row]:
            report.summary[f"speedup at batch {batch}, geometric mean"] = statistics.geometric_mean(ratios)
            report.summary[f"speedup at batch {batch}, median"] = statistics.median(ratios)
            report.summary[f"speedup at batch {batch}, worst"] = min(ratios)
    report.notes += [
        "A batch above 1 is one user and that many candidates: ours has the user in `context`; a peer's is repeated.",
        f"Peers: the fastest over both exporters' files{', float and int8' if workload.int8_layers else ''}, with "
        "every optimisation on. The speedup is over onnxruntime."
        if run.peer
        else "The peers were not run.",
    ]
    return report


def _measure_model(name: str, folder: Path, workload: Workload, run: RunOptions) -> Iterator[dict[str, Any]]:
    source, exports = ZooModel(name, workload.rows, run.seed), []
    for dynamo in (False, True):
        with contextlib.suppress(*[RuntimeError] * dynamo):  # the newer exporter fails on some models
            source.export(path := folder / f"{'dynamo' if dynamo else 'script'}.onnx", dynamo)
            exports.append(path)
    model = _converted(exports[0], folder / "1", workload.int8_layers, run.threads)
    peers = dict(_peers(exports, workload.int8_layers, run.threads)) if run.peer else {}
    rng = np.random.default_rng(run.seed)

    def make_input(batch: int) -> tuple[Columns]:
        columns = source.sample(batch, rng, workload.distribution)
        return ({name: x[:1].repeat(batch, 0) if name[0] == "u" else x for name, x in columns.items()},)

    def arguments(columns: Columns) -> tuple[Columns, Mapping[str, object] | None]:
        """An exporter drops the inputs that go unused."""
        taken = {name: columns[name] for name in model.definition.inputs.used_columns()}
        return _with_context(taken) if len(columns["i0"]) > 1 else (taken, None)

    for batch in workload.batches:
        ours, (sample,) = Contender(model.predict, arguments), make_input(batch)
        expected = source.scores(sample)
        require_close("us", ours.result(sample).reshape(expected.shape), expected, _INT8_ERROR)
        right = {name: peer for name, peer in peers.items() if _is_right(name, peer, sample, expected)}
        timings = race({"us": ours} | right, partial(make_input, batch), run.seconds)
        row = {"case": f"{name}, batch {batch}", "batch": batch, "engine": model.describe().engine}
        row |= versus(timings, "onnxruntime")
        if openvino := fastest(timings, "openvino"):
            row["over OpenVINO"] = openvino.p50 / timings["us"].p50
        if batch == workload.batches[-1] and row["engine"] == "native" and sys.platform == "linux":
            large = arguments(*make_input(_LARGE_BATCH))
            row[f"MB for {_LARGE_BATCH:,}"] = added_megabytes(partial(model.predict, *large))
        yield row


def _converted(export: Path, snapshot: Path, int8_layers: bool, threads: int) -> Model:
    options = ["--format", "int8", *(["--dense-format", "int8"] if int8_layers else [])]
    command = [sys.executable, "-m", "cpu_tbe", "convert", str(export), str(snapshot), *options]
    if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
        raise WrongResult(f"the model did not convert: {done.stderr}")
    return Model.load(snapshot, threads=threads, verify=True)


def _with_context(columns: Columns) -> tuple[Columns, Mapping[str, object]]:
    user = {name: x[0] for name, x in columns.items() if name[0] == "u"}
    return {name: x for name, x in columns.items() if name not in user}, user


def _is_right(name: str, peer: Contender, sample: Columns, expected: Array) -> bool:
    """Some exports fail at some batch sizes. A peer then races with the other."""
    try:
        error = np.abs(peer.result(sample).reshape(expected.shape) - expected).max()
    except Exception:  # the peers' errors share no base class
        return False
    return bool(error <= (_INT8_ERROR if "int8" in name else _FLOAT_ERROR))


def _peers(exports: Sequence[Path], int8_layers: bool, threads: int) -> Iterator[tuple[str, Contender]]:
    ways: dict[str, Callable[[Path, int], Contender]] = {"peer": _onnxruntime}
    ways |= {"peer int8": _onnxruntime_int8} if int8_layers else {}
    ways |= {"openvino": _openvino} if importlib.util.find_spec("openvino") else {}
    for export in exports:
        for name, way in ways.items():
            with contextlib.suppress(Exception):  # likewise, some do not load
                yield f"{name} {export.stem}", way(export, threads)


def _onnxruntime(export: Path, threads: int) -> Contender:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    session = onnxruntime.InferenceSession(export, options, providers=["CPUExecutionProvider"])
    names = [declared.name for declared in session.get_inputs()]  # an exporter drops those that go unused
    return Contender(lambda given: session.run(None, given)[0], lambda columns: [{n: columns[n] for n in names}])


def _onnxruntime_int8(export: Path, threads: int) -> Contender:
    import_onnxruntime()
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph, quantized = onnx.load(export), export.with_suffix(".int8.onnx")
    del graph.graph.value_info[:]  # they go stale when the quantizer transposes a weight
    with quietly():
        # Without VNNI, its sums saturate unless the weights keep to 7 bits.
        quantize_dynamic(graph, quantized, ["MatMul"], per_channel=True, reduce_range=True)
    return _onnxruntime(quantized, threads)


def _openvino(export: Path, threads: int) -> Contender:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or importing it reports to an outside host
    import openvino

    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = openvino.Core().compile_model(str(export), "CPU", settings)
    infer = partial(compiled.create_infer_request().infer, share_inputs=True, share_outputs=True)
    names = [declared.any_name for declared in compiled.inputs]
    return Contender(lambda given: infer(given)[0], lambda columns: [[columns[name] for name in names]])
