"""What can only be seen from a fresh process: other CPUs, threading layers, forks and stray memory accesses."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from cpu_tbe.codegen.jit import build_kernel
from cpu_tbe.codegen.target import describe_target
from cpu_tbe.formats import BY_NAME
from cpu_tbe.formats.row_passes import RowCodes, RowRanges
from cpu_tbe.graph.kernels.elementwise import Elementwise
from cpu_tbe.graph.kernels.product import Multiply
from cpu_tbe.graph.kernels.sparse import SparseLayer
from cpu_tbe.graph.lowering import assembler
from cpu_tbe.graph.network import RequestKind
from cpu_tbe.kernels.pooling import Pooling, Variant
from cpu_tbe.kernels.scatter import Scatter
from tests.graph import test_int8, test_int16
from tests.graph.graphs import of_numbers

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and mprotect")
x86_only = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86-64 CPU")


def run(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@posix_only
def test_no_kernel_touches_a_byte_outside_its_arrays():
    assert "106 tables checked" in run("-m", "tests.codegen.guard_pages")


KERNEL_CHECKS = """
import dataclasses, runpy, sys
from cpu_tbe.codegen import target
found = target.current_target()
print("isa", found.name, "half", found.has_half)
if len(sys.argv) > 1:  # LLVM splits the wide vectors for the CPU at hand
    target.current_target = lambda: dataclasses.replace(found, lanes=16, registers=32)
from tests.embedding import test_lookup
from tests.formats import test_formats
from tests.graph import test_network
test_formats.test_fp16_rounds_as_numpy_does()
for bits in (8, 4, 2):
    test_formats.test_integer_bytes_follow_the_recipe(bits, 43)
test_lookup.test_narrow_outputs_are_the_rounded_fp32_result("int8")
test_network.check_dlrm(features=9, dim=21, hidden=[140, 144, 33], batch=13)
runpy.run_module("tests.codegen.guard_pages", run_name="__main__")
"""


@x86_only
@posix_only
@pytest.mark.parametrize(
    ("cpu", "needs", "reports"),
    [
        ("generic", "sse2", "isa sse half False"),
        ("haswell", "avx2", "isa avx2 half True"),
        ("skylake-avx512", "avx512vl", "isa avx512 half True"),
    ],
)
@pytest.mark.slow
def test_other_instruction_sets(cpu, needs, reports):
    if not llvm.get_host_cpu_features().get(needs):
        pytest.skip(f"this CPU has no {needs}")
    output = run("-c", KERNEL_CHECKS, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")
    assert reports in output
    assert "tables checked" in output


@posix_only
@pytest.mark.slow
def test_the_layout_for_avx512_on_any_cpu():
    assert "tables checked" in run("-c", KERNEL_CHECKS, "wide")


def kernels_of_a_head(target, monkeypatch, **formats):
    """All that a model of several layers is lowered to for that CPU, for a lone row and for a block."""
    nodes = [("MatMul", "x u", "a"), ("Relu", "a", "b"), ("MatMul", "b v", "c"), ("Log", "c", "d"), ("Erf", "d", "e")]
    nodes += [("Softmax", "e", "f"), ("MatMul", "f w", "y")]
    tensors = {"u": np.ones((70, 200), "f4"), "v": np.ones((200, 160), "f4"), "w": np.ones((160, 5), "f4")}
    kernels = set()
    monkeypatch.setattr(assembler, "compile_kernel", lambda kernel: kernels.add(kernel) or 0)
    for name, module in list(sys.modules.items()):
        if name.startswith("cpu_tbe.graph.") and hasattr(module, "current_target"):
            monkeypatch.setattr(module, "current_target", lambda: target)
    network = of_numbers(70, nodes, tensors, **formats).head_versions.network
    program = network._new_program(RequestKind((0,), (), (), ("y",)))  # uncached, as it must never run
    for rows in (1, 16):
        program._compile(rows, plain=False)
    return kernels


@pytest.mark.parametrize(
    ("triple", "cpu", "lanes", "instruction"),
    [("x86_64-unknown-linux-gnu", "skylake-avx512", 16, "%zmm"), ("aarch64-unknown-linux-gnu", "generic", 4, "fmla")],
)
def test_kernels_compile_for_cpus_that_we_cannot_run(triple, cpu, lanes, instruction, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = describe_target(triple, cpu, "")
    except RuntimeError:
        pytest.skip(f"this build of LLVM has no {triple}")
    assert (target.lanes, target.registers, target.has_fma, target.has_half) == (lanes, 32, True, True)
    kernels = [Pooling(format, 3 * format.block or 133, "fp16", Variant.WEIGHTED) for format in BY_NAME.values()]
    head = kernels_of_a_head(target, monkeypatch)
    assert {Multiply, Elementwise} <= set(map(type, head))
    layers = {kernel for kernel in head if isinstance(kernel, Multiply)}
    layers |= {SparseLayer(200, 160, 200 * 64, in_lanes, True, 0) for in_lanes in (False, True)}
    for kernel in (*kernels, *layers):
        assembly = target.machine().emit_assembly(build_kernel(kernel, target))
        assert instruction in assembly
        assert "call" not in assembly
        assert "\tbl\t" not in assembly

    for kernel in (*head - layers, RowRanges(143), RowCodes(143, 4), Scatter(300)):
        assembly = target.machine().emit_assembly(build_kernel(kernel, target))
        assert "call" not in assembly
        assert "\tbl\t" not in assembly


@x86_only
@pytest.mark.parametrize(
    ("format", "machine", "cpu", "features", "instruction"),
    [
        ("int8", "x86_64", "cascadelake", "+avx512vnni", "vpdpbusd.*%zmm"),
        ("int8", "x86_64", "alderlake", "+avxvnni", "vpdpbusd.*%ymm"),
        ("int16", "x86_64", "cascadelake", "+avx512vnni", "vpdpwssd.*%zmm"),
        ("int16", "x86_64", "alderlake", "+avxvnni", "vpdpwssd.*%ymm"),
        ("int16", "x86_64", "skylake-avx512", "", "vpmaddwd.*%zmm"),
        ("int16", "aarch64", "generic", "", "sm(ull|lal)"),
    ],
)
def test_integer_layers_use_each_cpus_own_instruction(format, machine, cpu, features, instruction, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = describe_target(f"{machine}-unknown-linux-gnu", cpu, features)
    head = kernels_of_a_head(target, monkeypatch, **{format: ["u", "v"]})
    kernels = [kernel for kernel in head if getattr(kernel, "format", None) == format]
    assert sum(isinstance(kernel, Multiply) for kernel in kernels) >= 2
    for kernel in kernels:
        assembly = target.machine().emit_assembly(build_kernel(kernel, target))
        assert not isinstance(kernel, Multiply) or re.search(instruction, assembly)
        assert "call" not in assembly and "\tbl\t" not in assembly


@x86_only
@pytest.mark.slow
@pytest.mark.parametrize("tests", [test_int8, test_int16])
def test_integer_layers_get_the_same_integers_on_a_generic_cpu(tests, tmp_path):
    code = f"import sys, numpy; from {tests.__name__} import results; numpy.save(sys.argv[1], results(429, 70)[-1])"
    run("-c", code, tmp_path / "generic.npy", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
    here = tests.results(429, 70)[-1]
    # Only the floats round otherwise, for want of fused multiply-adds. One code more would be at least 10 times as far.
    assert (abs(np.load(tmp_path / "generic.npy") - here).max(axis=1) < 1e-6 * abs(here).max(axis=1)).all()


THREADS_AND_FORK = """
import os, threading, time, numba, numpy as np, cpu_tbe
tbe = cpu_tbe.TBE([cpu_tbe.Table.from_float("t", np.ones((1000, 64)))], threads=2)
ids, offsets, right = np.arange(200_000) % 1000, np.arange(0, 200_001, 10), []

def look():
    for _ in range(20):
        tbe.update({"t": (ids[:1000], np.ones((1000, 64)))})
        right.append((tbe.lookup(ids, offsets) == 10).all())

threads = [threading.Thread(target=look) for _ in range(4)]
for thread in threads:
    thread.start()
for _ in range(3):
    if (child := os.fork()) == 0:
        right.clear()
        look()
        os._exit(0 if all(right) else 1)
    assert os.waitpid(child, 0)[1] == 0
for thread in threads:
    thread.join()
assert len(right) == 80 and all(right) and "parallel" in tbe.explain()
assert "OMP_WAIT_POLICY" not in os.environ
print(numba.threading_layer())
"""


@posix_only
@pytest.mark.parametrize("layer", ["workqueue", "omp", "tbb"])
@pytest.mark.slow
def test_concurrent_callers_and_forks_on_every_threading_layer(layer):
    probe = [sys.executable, "-c", "import numba; numba.get_num_threads()"]
    settings = {"NUMBA_THREADING_LAYER": layer, "NUMBA_NUM_THREADS": "2"}
    settings["LD_LIBRARY_PATH"] = f"{sys.prefix}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"  # where pip puts TBB
    if subprocess.run(probe, env=os.environ | settings, capture_output=True).returncode:
        pytest.skip(f"Numba's {layer} layer is not installed")
    assert run("-c", THREADS_AND_FORK, **settings).split()[-1] == layer


@pytest.mark.slow
def test_it_works_where_no_cache_can_be_written():
    program = """
import cpu_tbe
print(cpu_tbe.Table.from_float("t", [[1.5]], "fp16").to_float())
"""
    assert run("-c", program, NUMBA_CACHE_DIR=f"{__file__}/not a folder").strip() == "[[1.5]]"


CACHED_PROGRAM = """
import logging, sys, numpy as np
sys.path.insert(0, sys.argv[1])
logging.basicConfig(level="INFO", stream=sys.stdout)
from cpu_tbe.codegen.jit import compile_kernel
import loops
out = np.zeros(1, np.int64)
print(loops.run(compile_kernel(loops.Store(3)), out), out, "numba.np.linalg" in sys.modules)
"""
LOOPS = """
from dataclasses import dataclass
import numba, numpy as np
from cpu_tbe.codegen.intrinsics import address, call
from cpu_tbe.codegen.jit import native, writable
from cpu_tbe.codegen.vectors import I64

@dataclass(frozen=True)
class Store:
    value: int
    def emit(self, e, out):
        e.store(out, I64(self.value * FACTOR))

@native(numba.int64, writable("int64"))
def run(kernel, out):
    call(kernel, (address(out),))
    return np.full(1, FACTOR)
"""


@pytest.mark.slow
def test_cached_code_serves_only_the_source_and_the_cpu_that_it_was_made_for(tmp_path):
    def run_with(factor, **environment):
        (tmp_path / "loops.py").write_text(f"{LOOPS}FACTOR = {factor}")
        environment |= {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
        *log, result = run("-c", CACHED_PROGRAM, tmp_path, **environment).splitlines()
        return result, "Compiling" in "".join(log), len(list(tmp_path.glob("cpu-tbe/*.code")))

    assert run_with(2) == ("[2] [6] True", True, 2)
    assert run_with(2) == ("[2] [6] False", False, 2)  # without so much as loading Numba's compiler
    assert run_with(5) == ("[5] [15] True", True, 4)
    assert run_with(5, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == ("[5] [15] True", True, 6)


def test_the_library_imports_neither_its_applications_nor_torch():
    program = """
import sys, cpu_tbe
assert "numba" not in sys.modules
cpu_tbe.Model
print(sorted({"cpu_tbe_server", "cpu_tbe_quant", "torch", "fastapi", "pyarrow"} & set(sys.modules)))
"""
    assert run("-c", program).strip() == "[]"
